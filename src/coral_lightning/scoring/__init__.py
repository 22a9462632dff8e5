"""Metrics and confidence intervals, computed from predictions."""
