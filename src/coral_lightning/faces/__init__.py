"""Finding faces and framing them. Needs the `faces` extra."""
