"""Attention in which each head is full, sparse, windowed or linear."""

from twinyoke.headplan.kinds import Full, Linear, Sparse, Window

from .api import attend
from .distributed.api import attend_distributed
from .learned import FeatureMap
from .module import MixedAttention

__all__ = [
    "FeatureMap",
    "Full",
    "Linear",
    "MixedAttention",
    "Sparse",
    "Window",
    "attend",
    "attend_distributed",
]
