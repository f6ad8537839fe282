"""The states of a hybrid's other layers, for a batch of sequences."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinyoke.kernels.cpu.huge_pages import aligned_zeros
from twinyoke.kernels.cpu.step.convolution import CausalConvolution
from twinyoke.kernels.cpu.step.delta import GatedDelta

from .ledger import Ledger


class StateShape(NamedTuple):
    place: int
    """The number of its block."""
    kernel: CausalConvolution | GatedDelta


class States:
    """A sequence has one array for all its layers. A chunk reads it and writes another, so an array that
    holds a state never changes: sequences can share it, and a call that fails has harmed nothing."""

    def __init__(self, shapes: tuple[StateShape, ...], batch: int, ledger: Ledger | None) -> None:
        sizes = [shape.kernel.state_floats for shape in shapes]
        self.shapes, self._floats, self._ledger = shapes, sum(sizes), ledger
        self.current: list[NDArray[np.uint8]] = [self._new()] * batch if shapes else []
        self.following: list[NDArray[np.uint8]] = []
        """Where the next chunk writes. Nothing else refers to these."""
        self._is_shared = True

    def _new(self) -> NDArray[np.uint8]:
        return (self._ledger.zeros if self._ledger else aligned_zeros)(4 * self._floats)

    def __copy__(self) -> States:
        twin, self._is_shared = object.__new__(States), True
        vars(twin).update(vars(self), following=[])
        return twin

    def select(self, sequences: list[int]) -> None:
        if self.shapes:
            self.current, self._is_shared = [self.current[number] for number in sequences], True

    @property
    def bytes_to_add(self) -> int:
        return 4 * self._floats * max(0, len(self.current) - len(self.following))

    def reserve(self) -> None:
        kept = self.following[: len(self.current)]
        self.following = kept + [self._new() for _ in self.current[len(kept) :]]

    def advance(self) -> None:
        self.current, self.following, self._is_shared = (
            self.following,
            [] if self._is_shared else self.current,
            False,
        )

    def read(self, shape: StateShape) -> NDArray[Any]:
        """A copy, as [sequence, floats]."""
        start = offset_of(self.shapes, shape)
        return np.stack([x.view(np.float32)[start : start + shape.kernel.state_floats] for x in self.current])

    @property
    def nbytes(self) -> int:
        return sum({id(x): x.nbytes for x in (*self.current, *self.following)}.values())


def offset_of(shapes: tuple[StateShape, ...], shape: StateShape) -> int:
    """In floats."""
    return sum(earlier.kernel.state_floats for earlier in shapes[: shapes.index(shape)])
