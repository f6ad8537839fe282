"""What the runtime asks of a place where tiles live.

A task names one of these operations. Each changes its first tile in place, and returns once it has:

    update(c, a, b, triangle)     c -= a b^H; if `triangle`, only the lower triangle of c counts
    solve(x, t, lower, unit)      x = x t^-H, for a triangle t
    factor(a, offset)             the lower triangle of a becomes L, where a = L L^H

The SVD adds those of `products.py`, and `householder.unchase`.
"""

from typing import Any, Protocol

import numpy as np

from twinyoke.arrays import Array


class Device(Protocol):
    def upload(self, tile: Array) -> Any:
        """A copy of `tile` in this device's memory."""

    def download(self, buffer: Any, tile: Array) -> None: ...

    def compute(self, op: str, tiles: list[Any], options: dict[str, Any], precision: str | None) -> None:
        """`precision` is set if products are to be taken in a lower one than the tiles'."""


class NotPositiveDefinite(np.linalg.LinAlgError):
    def __init__(self, minor: int) -> None:
        super().__init__(minor)
        self.minor = minor
