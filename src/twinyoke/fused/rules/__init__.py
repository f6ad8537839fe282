"""The torch functions that can be fused, as expressions. Parameters have torch's names.

Each result is rounded to its type as torch rounds it, and each formula has torch's gradient at its corners.
"""

from . import activations, arithmetic, casts, masks, products, rows  # noqa: F401
from .registry import RULES

__all__ = ["RULES"]
