"""The model: its description, its network, and how its outputs become predictions."""
