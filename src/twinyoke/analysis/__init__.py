"""Read a user's program through LLVM, and predict what an accelerator would buy it, and for which parts."""

from .api import analyze

__all__ = ["analyze"]
