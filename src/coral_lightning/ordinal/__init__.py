"""Ordered labels: the scale, the cost of each mistake, and predictions. Nothing here imports torch."""
