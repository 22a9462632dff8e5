"""From overrides to settings, through Hydra. Imports no torch, so that mistakes are reported at once."""
