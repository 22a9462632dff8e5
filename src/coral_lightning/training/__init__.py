"""Fitting a network with Lightning, and the process that does it."""
