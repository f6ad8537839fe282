"""Fuse matrix products with the vector work around them."""

from .api import FusionError, FusionWarning, fuse
from .explicit import pipeline
from .product_tiles import matmul_tiles
from .queue import Queue, QueueError

__all__ = ["FusionError", "FusionWarning", "Queue", "QueueError", "fuse", "matmul_tiles", "pipeline"]
