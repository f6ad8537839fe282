"""What is asked of an SVD, and what its stages have in common.

The matrix is wide: a tall one is transposed first. Singular vectors are rows, on both sides, so every
reflector acts from the right, and strips of rows are independent of one another.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from twinyoke.planning.cost import ITEM_BYTES, Work, real_type
from twinyoke.planning.graph import Graph, Region, Span, Task, length
from twinyoke.planning.machine import DType, OpClass

from ..tilings import Workers, cut, harmonic_mean, round_size

SIDES = ("left", "right")
QR_FIRST_RATIO = 4
"""From this aspect ratio on, the two-stage SVD always begins with a QR factorization."""
_STRIP_ROWS = 256
"""The rows of a strip on the host: enough to repay packing the reflectors for each strip."""
_LAST_CACHE_BYTES = 32 << 20
_LAPACK_TALL = 11 / 6
"""From this ratio of the sides, gesdd begins with a QR factorization."""


@dataclass(frozen=True)
class SvdShape:
    rows: int
    columns: int
    dtype: DType
    left: int
    right: int
    """How many vectors are wanted on each side."""

    @classmethod
    def of(cls, sides: Sequence[int], dtype: DType, compute_uv: bool, full_matrices: bool) -> Self:
        small, large = sorted(sides)
        vectors = (small, large if full_matrices else small) if compute_uv else (0, 0)
        return cls(small, large, dtype, *vectors)

    def __str__(self) -> str:
        return f"{'svd' if self.left else 'svdvals'}, sides {self.columns} and {self.rows}, {self.dtype}"

    def rounded(self) -> Self:
        rows, columns, left, right = map(round_size, (self.rows, self.columns, self.left, self.right))
        return replace(self, rows=rows, columns=columns, left=left, right=right)

    @property
    def lapack_calls(self) -> list[Work]:
        """The parts of one call of gesdd. Its time is counted by the operations of the reduction."""
        m, n, works = self.rows, self.columns, []
        # Much of it waits for memory or is real, so complex numbers cost less than 4 times as much.
        weight = 2 if self.dtype.startswith("complex") else 1
        if n >= _LAPACK_TALL * m:
            operations = 2 * n * m * (m + 2 * max(m, self.right) if self.left else m)
            works, n = [Work("lapack_qr", self.dtype, weight * operations, m)], m
        op: OpClass = "lapack_svd" if self.left else "lapack_svdvals"
        # For each row it passes over all that remains, and waits while that is larger than the cache.
        item = ITEM_BYTES[self.dtype]
        streamed = item * m * m * (n - m / 3) / 2 * max(0, 1 - (_LAST_CACHE_BYTES / (item * m * n)) ** 1.5)
        reduction = Work(op, self.dtype, weight * 4 * m * m * (n - m / 3), m)
        return [*works, reduction, Work(op, self.dtype, 0, m, streamed)]

    @property
    def lapack_workspace(self) -> int:
        """In elements, as gesdd asks for it."""
        squares = (5 if self.dtype.startswith("complex") else 4) if self.left else 1
        return squares * self.rows**2 + 7 * self.rows + self.columns

    def peak_bytes(self, two_stage: bool) -> int:
        m, n = self.rows, self.columns
        if not two_stage:
            elements = m * n + self.lapack_workspace + (m * m + max(m, self.right) * n if self.left else 0)
        else:
            # Beside the reflectors: the matrix being reduced, the merges, or the vectors being restored.
            reducing = m * n * 5 // 4 if n < QR_FIRST_RATIO * m else m * n // 4 + 3 * m * m
            restoring = 4 * m * m + self.left * m + self.right * n * 9 // 8
            elements = m * n * 9 // 8 + max(reducing, *((6 * m * m, restoring) if self.left else (0,)))
        return elements * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class SvdStage:
    name: ClassVar[str]
    has_products: ClassVar[bool] = True
    host_shares: ClassVar[bool] = True
    """Whether the host takes a share of the products beside accelerators."""
    dtype: DType

    def graph(self, workers: Workers) -> Graph:
        raise NotImplementedError

    def predict(self, workers: Workers, seconds: Callable[[Graph], float]) -> float:
        """The stage's predicted time. A subclass with many similar tasks may simulate only a sample."""
        return seconds(self.graph(workers))

    def work(self, op: OpClass, operations: float, size: float, calls: int, elements: float = 0) -> Work:
        """`operations` is the count for real numbers, and `elements` the number that pass through memory."""
        weight = 1 if op == "copy" or self.dtype == real_type(self.dtype) else 4
        return Work(op, self.dtype, weight * operations, size, elements * ITEM_BYTES[self.dtype], calls)

    def product(self, rows: int, columns: int, depth: int, passes: int, calls: int) -> Work:
        """The work of applying `depth` reflectors to a strip. Each pass reads the strip or writes it."""
        size = harmonic_mean(rows, columns, depth)
        return self.work("reflect", 2 * passes * rows * columns * depth, size, calls, passes * rows * columns)

    def moving(self, elements: int, calls: int = 1) -> Work:
        return self.work("copy", elements, 1024, calls)

    def factoring(self, height: int, width: int) -> Work:
        return self.work("panel", 3 * height * height * width, height, 3)

    def load(self, into: Region, source: Region) -> Task:
        return Task("load", self.moving(source.elements), into, (source,))

    def reflect(self, x: Region, panel: Region, columns: Span, backward: bool) -> Task:
        height = length(panel.rows)
        work = self.product(length(x.rows), length(columns) + height // 2, height, 2, 3)
        return Task("reflect", work, x, (panel,), (("columns", columns), ("backward", backward)))


def steps_of(size: int, step: int) -> list[Span]:
    return [(first, min(size, first + step)) for first in range(0, size, step)]


def strips_of(span: Span, workers: Workers, width: int, beside: float, others: int = 1) -> list[Span]:
    """Cut `span` into strips of rows, which fit a device with `beside` more elements.

    The workers are shared among `others` such spans.
    """
    rows, sharing = length(span), -(-workers.multipliers // others)
    if workers.has_devices and rows:
        most = max(1, int((workers.room - beside) // width)) if workers.room > beside + width else rows
        count = max(2 * sharing, -(-rows * 5 // (4 * most)))
    else:
        count = sharing * max(1, rows // (_STRIP_ROWS * sharing))
    return cut(span, max(1, min(count, rows)))
