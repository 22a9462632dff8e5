"""The mathematics of ordered labels. No Lightning, no Hydra, no files."""
