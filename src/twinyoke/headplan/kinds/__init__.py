"""Each kind of head is one file here, and one entry in `KINDS`. `Head` says what a kind must give."""

from .full import Full
from .head import Head
from .linear import Linear
from .sparse import Sparse
from .window import Window

KINDS: dict[str, type[Head]] = {"full": Full, "window": Window, "linear": Linear, "sparse": Sparse}
"""By their names in a plan file. Any other class is refused, even a subclass of these."""

__all__ = ["KINDS", "Full", "Head", "Linear", "Sparse", "Window"]
