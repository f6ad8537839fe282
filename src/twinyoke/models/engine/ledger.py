"""Count the memory of caches that share their parts."""

import weakref

import numpy as np
from numpy.typing import NDArray

from twinyoke.kernels.cpu.huge_pages import aligned_zeros


class Ledger:
    """A part counts once, for as long as any cache refers to it."""

    def __init__(self) -> None:
        self.used = 0

    def zeros(self, size: int) -> NDArray[np.uint8]:
        memory = aligned_zeros(size)
        self.used += size
        weakref.finalize(memory, self._release, size)
        return memory

    def _release(self, size: int) -> None:
        self.used -= size
