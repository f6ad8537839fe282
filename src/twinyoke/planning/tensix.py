"""The shapes of the blocks that Tenstorrent's kernels stream, and the tiles that each choice moves.

Sizes here count tiles. A block divides its tensor, since a queue's blocks all have one shape. Among the
blocks whose queues fit in a core, the plan is the one that the cost model finds fastest on the busiest core.
Larger blocks reuse more of what they read, and smaller ones give work to more cores.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .cost import CannotRun, rate_at
from .machine import Accelerator

SIDE = 32
TILE_BYTES = 4 * SIDE * SIDE
_DEPTH = 2
"""Blocks in a queue."""
_QUEUE_SHARE = 0.85
"""Of a core's memory. The rest is for the queues that the compiler adds, for reductions and temporaries."""
_BLOCK_SECONDS = 1e-6
"""Assumed: what waiting for a block costs, whatever its size."""
_FLOAT32_PASSES = 4
"""The matrix engine multiplies a few bits of the mantissas in each pass."""


class Blocks(NamedTuple):
    shape: tuple[int, ...]
    items: int
    """Pieces of work that different cores can take."""
    queued: int
    """The tiles in one block of each of a core's queues."""
    moved: int
    """The tiles that all cores read and write."""
    steps: int = 1
    """The blocks that an item waits for, one after another."""
    products: int = 0
    """Of two tiles, by all cores."""


def tiles_of(elements: int) -> int:
    return -(-elements // SIDE)


def reach_of(height: int, before: int, after: int) -> tuple[int, int]:
    """The blocks of keys, before and after a block of queries, that its windows touch."""
    return math.ceil(before / (SIDE * height)), math.ceil(after / (SIDE * height))


def _divisors(count: int) -> list[int]:
    return [size for size in range(1, min(count, 64) + 1) if count % size == 0]


@dataclass(frozen=True)
class Planner:
    profile: Accelerator
    cores: int

    def matmul(self, matrices: int, rows: int, columns: int, depth: int, has_bias: bool) -> Blocks:
        def blocks(height: int, width: int, step: int) -> Blocks:
            items = matrices * (rows // height) * (columns // width)
            queued = (height + 2 * width) * step + 3 * height * width + height + width
            moved = items * ((height + width) * (depth + has_bias) + height * width)
            products = matrices * rows * columns * depth
            return Blocks((height, width, step), items, queued, moved, depth // step, products)

        shapes = itertools.product(_divisors(rows), _divisors(columns), _divisors(depth))
        return self._fastest(itertools.starmap(blocks, shapes))

    def elementwise(self, rows: int, columns: int, operands: int, other_is_row: bool) -> Blocks:
        def blocks(width: int) -> Blocks:
            items = rows * columns // width
            return Blocks((width,), items, 6 * width + 1, items * ((operands + 1) * width + other_is_row))

        return self._fastest(map(blocks, _divisors(columns)))

    def move(self, rows: int, columns: int) -> Blocks:
        return self._fastest(
            Blocks((width,), rows * columns // width, 2 * width, 2 * rows * columns)
            for width in _divisors(columns)
        )

    def rms_norm(self, rows: int, columns: int) -> Blocks:
        return self._fastest(
            Blocks((width,), rows, 3 * width + 3, 3 * rows * columns, 2 * columns // width)
            for width in _divisors(columns)
        )

    def softmax(self, rows: int, columns: int, has_mask: bool) -> Blocks:
        moved = rows * (1 + 2 * (2 + has_mask) * columns + columns)
        return self._fastest(
            Blocks((width,), rows, 10 * width + 2, moved, 2 * columns // width)
            for width in _divisors(columns)
        )

    def rope(self, rows: int, heads: int, size: int) -> Blocks:
        items = rows * heads
        moved = 4 * items * size + min(items, self.cores) * size**2
        return self._fastest([Blocks((size,), items, size**2 + 6 * size, moved, 1, items * size**2)])

    def window_attention(
        self, heads: int, rows: int, size: int, value_size: int, before: int, after: int
    ) -> Blocks:
        """`before` and `after` count tokens."""

        def blocks(height: int) -> Blocks:
            count, (back, ahead) = rows // height, reach_of(height, before, after)
            visits = sum(min(own, back) + 1 + min(count - 1 - own, ahead) for own in range(count))
            queued = height * (3 * size + 4 * value_size + 4 * height + 7)
            moved = heads * (rows + visits * height) * (size + value_size + 1) + heads * visits * height**2
            products = heads * visits * height**2 * (size + value_size)
            return Blocks((height,), heads * count, queued, moved, min(count, back + 1 + ahead), products)

        return self._fastest(map(blocks, _divisors(rows)))

    def linear_attention(self, heads: int, rows: int, size: int, value_size: int) -> Blocks:
        def blocks(height: int, width: int) -> Blocks:
            items = heads * value_size // width
            queued = height * (3 * size + 4 * width + 3 * height + 4) + 3 * size * (width + 1)
            moved = items * (height**2 + 2 * rows * (size + width))
            products = items * rows * (height * (size + width + 1) + 2 * size * (width + 1))
            return Blocks((height, width), items, queued, moved, rows // height, products)

        shapes = itertools.product(_divisors(rows), _divisors(value_size))
        return self._fastest(itertools.starmap(blocks, shapes))

    def seconds(self, blocks: Blocks) -> float:
        """Queues overlap moving with multiplying. A core has its share of the chip's rates."""
        engines = {engine.kind: engine for engine in self.profile.engines}
        rate = rate_at(engines["matrix"].rates["matmul"]["bfloat16"], SIDE) / _FLOAT32_PASSES
        busy = max(
            blocks.moved * TILE_BYTES / self.profile.memory_bandwidth, blocks.products * 2 * SIDE**3 / rate
        )
        item = busy * engines["vector"].units / blocks.items + blocks.steps * _BLOCK_SECONDS
        return engines["matrix"].launch + math.ceil(blocks.items / self.cores) * item

    @property
    def core_bytes(self) -> float:
        return min(engine.buffer_bytes for engine in self.profile.engines if engine.buffer_bytes)

    def _fastest(self, candidates: Iterable[Blocks]) -> Blocks:
        most = self.core_bytes * _QUEUE_SHARE / (_DEPTH * TILE_BYTES)
        if fitting := [blocks for blocks in candidates if blocks.queued <= most]:
            return min(fitting, key=self.seconds)
        raise CannotRun(f"a head is too large for the {self.core_bytes / 1024:.0f} KiB of one core")
