"""The Hydra edge shared by all commands. Imports no torch, so that mistakes are reported at once."""
