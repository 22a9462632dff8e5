"""Measurements for docs/results.md. Run each as `python -m benchmarks.NAME --help`."""
