"""The cases of speed.py, and what times them."""
