"""Give Hugging Face models a kind of attention for each head, find a good plan, and store it."""

from . import auto
from .api import apply, convert
from .reuse.api import PrefixCache
from .storage import load, save

__all__ = ["PrefixCache", "apply", "convert", "load", "save"]

auto.register()  # At import, because that is all that a converted folder's own code does.
