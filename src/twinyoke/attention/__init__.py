"""Attention in which each head is full, windowed or linear."""

from .api import attend
from .heads import Full, Linear, Window
from .module import MixedAttention

__all__ = ["Full", "Linear", "MixedAttention", "Window", "attend"]
