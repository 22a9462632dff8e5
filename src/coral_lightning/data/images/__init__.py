"""Decoding image files into pixels, and caching them."""
