"""Attention in which each head is full, windowed or linear."""

from twinyoke.headplan.kinds import Full, Linear, Window

from .api import attend
from .distributed.api import attend_distributed
from .learned import FeatureMap
from .module import MixedAttention

__all__ = ["FeatureMap", "Full", "Linear", "MixedAttention", "Window", "attend", "attend_distributed"]
