"""Backbones, and the plain network that turns pixels into logits."""
