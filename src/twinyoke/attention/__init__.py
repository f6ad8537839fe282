"""Attention in which each head is full, windowed or linear."""

from .api import attend
from .heads import Full, Linear, Window

__all__ = ["Full", "Linear", "Window", "attend"]
