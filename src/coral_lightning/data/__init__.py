"""From a user's files to batches: source, table, cache, splits, augmentation."""
