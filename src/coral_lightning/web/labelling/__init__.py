"""The labelling page: the table on disk, the work in hand, and the model that learns beside it."""
