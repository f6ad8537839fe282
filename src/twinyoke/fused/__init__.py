"""Fuse matrix products with the vector work around them."""
