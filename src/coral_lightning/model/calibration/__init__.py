"""How far to trust a trained model: its refitted biases, its intervals and its flag for unfamiliar images."""
