"""Softmax attention for many queries: the flash loop.

A task is a span of one head's queries. It copies each block of keys and values to scratch once and
shows it to every tile of queries that sees any of it. Scores are transposed, [key, query]: maxima and sums
then run down the rows, with no reduction across lanes.

Which keys a query sees is a parameter, a `KeyChoice`: `band.py` and `mask.py` each have one. A sparse
kernel also skips keys by their scores, as `skipping.py` describes.
"""

import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..codegen.code import Code, Matrix, Word
from ..codegen.rows import Lookahead, Rows, RowType
from ..codegen.values import F32, I16, I32, Index, Pointer, Value, Variable
from ..codegen.vector import LOG2_E, bf16_pairs, exp2, fill, from_bf16, store_rows, tanh, to_bf16
from ..matmul.microkernel import multiply
from ..target import Target
from .operands import FLOOR, Operands, Sequence, Sizes, TileMover
from .skipping import Picks, first_then_backwards, floor_of

MAX_SPAN = 1024
KEY_BLOCK = 128


class Scoring(NamedTuple):
    scale: float
    softcap: float
    sinks_ahead: Word
    """How far ahead of a query a sink may lie: 0 if causal."""

    def to_exponent(self, dots: Value, capped: bool) -> Value:
        """Scores in units of log 2."""
        if capped:
            return tanh(dots * (self.scale / self.softcap)) * (self.softcap * LOG2_E)
        return dots * (self.scale * LOG2_E)

    def cap_slope(self, exponent: Value) -> Value:
        """The derivative of the cap, from its result."""
        ratio = exponent * (1.0 / (self.softcap * LOG2_E))
        return 1.0 - ratio * ratio


class Arguments(NamedTuple):
    """The arguments of the `KeyChoice` follow these."""

    operands: Operands
    scoring: Scoring
    span: Word
    """Queries in a task: whole tiles, and at most MAX_SPAN."""


class KeyBlock(NamedTuple):
    first: Value
    size: Value
    following: Value
    stop: Value
    """The next block starts at `following`, and is prefetched up to here."""
    tiles: Value
    """Only this many of the task's first tiles may see it."""


class Sight(NamedTuple):
    """The keys of a block that a tile sees: `size` of them from the even row `low`. None if size <= 0."""

    low: Value
    size: Value
    is_plain: Value
    """Whether every query sees all of them, with their scores unchanged."""


class KeyChoice(ABC):
    """Emits the part of the loop that says which keys a query sees."""

    cutoff: Value
    """The task's, for a sparse kernel. `start` sets it."""

    def __init__(self, loop: "FlashLoop") -> None:
        self.loop, self.code = loop, loop.code

    @staticmethod
    def block_size(target: Target) -> int:
        return KEY_BLOCK - KEY_BLOCK % math.lcm(2, target.tile_rows)

    @abstractmethod
    def start(self, unit: Value, first: Value, count: Value) -> tuple[Sequence, Value]:
        """Begin a task: `count` queries from `first`. Returns the sequence and query head of `unit`."""

    def first_denominator(self) -> tuple[Value, Value]:
        """(maximum, total) before any key."""
        return self.code.real(FLOOR), self.code.real(0.0)

    @abstractmethod
    def blocks(self, tiles: Value) -> Iterator[KeyBlock]:
        """Emit a loop over the blocks that any of the task's `tiles` sees."""

    @abstractmethod
    def sight(self, tile: Value, block: KeyBlock) -> Sight: ...

    @abstractmethod
    def mask(self, tile: Value, block: KeyBlock, sight: Sight, maxima: list[Variable]) -> None:
        """Make the loop's scores final, with -inf for hidden keys, and raise `maxima` to them.

        Rows are exponentiated in pairs, so an odd size is followed by a row that must be hidden.
        """


@dataclass(frozen=True)
class Softmax:
    keys: type[KeyChoice]
    sizes: Sizes
    """Its dtype is that of the keys."""
    value_dtype: RowType
    capped: bool
    is_sparse: bool = False

    def emit(self, code: Code) -> None:
        loop = FlashLoop(code, self)
        for task in code.tasks():
            loop.task(task)


class FlashLoop:
    def __init__(self, code: Code, source: Softmax) -> None:
        self.code, self.sizes, self.capped = code, source.sizes, source.capped
        self.value_dtype, self.is_sparse = source.value_dtype, source.is_sparse
        self.arguments = code.arguments(Arguments)
        self.choice = source.keys(self)
        self.width = code.target.tile_columns
        self.columns = range(0, self.width, code.lanes)
        dim, value_dim = self.sizes.dim, self.sizes.value_dim
        # With a bf16 dot instruction, both products take their operands in pairs along the depth.
        self.paired = self.sizes.dtype == self.value_dtype == "bfloat16" and code.target.bf16_dot is not None
        self.packing = 2 if self.paired else 1
        operand = I32 if self.paired else F32
        tiles = -(-MAX_SPAN // self.width)
        self.block = source.keys.block_size(code.target)
        rows = self.block + 2 * code.target.tile_rows

        self.mover = TileMover(code, self.sizes)
        self.queries = code.matrix(tiles * dim // self.packing, self.width, operand)
        self.sums = code.matrix(tiles * value_dim, self.width)
        self.maxima = code.matrix(tiles, self.width)
        self.totals = code.matrix(tiles, self.width)
        self.keys = code.matrix(rows, dim, I16 if self.paired else F32)
        self.values = code.matrix(rows, value_dim, skew=True)
        self.real = code.scratch(rows)
        self.scores = code.matrix(rows, self.width)
        self.picks = Picks(code, rows)
        self.key_operand, self.value_operand, self.weights = self.keys, self.values, self.scores
        if self.paired:
            self.key_operand = Matrix(self.keys.start.view(I32), dim // 2, code.lanes)
            self.value_operand = code.matrix(rows // 2, value_dim, I32, skew=True)
            self.weights = code.matrix(rows // 2, self.width, I32)

    def task(self, task: Value) -> None:
        code, arguments, operands = self.code, self.arguments, self.arguments.operands
        spans = (operands.queries + arguments.span - 1) // arguments.span
        # Late queries cost most under a causal mask, so they go first and short tasks fill the end.
        first = (spans - 1 - task % spans) * arguments.span
        count = (operands.queries - first).min(arguments.span)
        tiles = (count + self.width - 1) // self.width
        sequence, head = self.choice.start(task // spans, first, count)
        q, out = sequence.q(head), sequence.out(head)
        started = Variable(code.integer(0))

        def start_tiles(stop: Value) -> None:
            for tile in code.range(started.get(), stop):
                done = tile * self.width
                self.start_tile(tile, q, first + done, (count - done).min(self.width))
            started.set(started.max(stop))

        for block in self.choice.blocks(tiles):
            # A tile is read only once a block reaches it, which leaves time to prefetch it.
            start_tiles(block.tiles)
            all_real = self.read_block(sequence, block.first, block.size)
            next_key, next_query = block.following, first + block.tiles * self.width
            self.lookaheads = [
                Lookahead(code, [sequence.k, sequence.v], next_key, block.stop.min(next_key + self.block)),
                Lookahead(code, [q, out], next_query, (first + count).min(next_query + self.block)),
            ]
            for tile in code.range(0, block.tiles):
                sight = self.choice.sight(tile, block)
                with code.when(sight.size > 0):
                    self.visit(tile, block, sight, all_real)

        start_tiles(tiles)
        for tile in code.range(0, tiles):
            done = tile * self.width
            sums, totals = self.sums.offset(tile * self.sizes.value_dim), self.totals.offset(tile)
            size = (count - done).min(self.width)
            sequence.write_lse(head, first + done, size, self.maxima.offset(tile), totals)
            self.mover.write(out, first + done, size, sums, totals)

    def block_starts(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """The first key of each block, and of the one that is visited next."""
        if self.is_sparse:
            yield from first_then_backwards(self.code, start, stop, self.block)
        else:
            yield from ((first, first + self.block) for first in self.code.range(start, stop, self.block))

    def start_tile(self, tile: Value, q: Rows, first: Value, count: Value) -> None:
        code = self.code
        store = store_rows(self.queries.offset(tile * (self.sizes.dim // self.packing)))

        def store_pairs(row: Index, column: Index, block: list[Value]) -> None:
            if q.dtype != "bfloat16":
                block = [from_bf16(to_bf16(vector)) for vector in block]
            store(row // 2, column, [bf16_pairs(*block[i : i + 2]) for i in range(0, len(block), 2)])

        self.mover.read(q, first, count, store_pairs if self.paired else store)
        fill(code, self.sums.offset(tile * self.sizes.value_dim), self.sizes.value_dim, self.width, 0.0)
        for part, start in zip((self.maxima, self.totals), self.choice.first_denominator(), strict=True):
            fill(code, part.offset(tile), 1, self.width, start)

    def read_block(self, sequence: Sequence, first: Value, size: Value) -> Value:
        code = self.code
        rows = size + code.target.tile_rows
        all_real = sequence.read_keys(first, size, rows, self.keys, self.values, self.real)
        if self.paired:
            for pair in code.range(0, (size + 1) // 2):
                both = self.values.offset(pair * 2)
                for column in range(0, self.sizes.value_dim, code.lanes):
                    self.value_operand[pair, column] = bf16_pairs(both[0, column], both[1, column])
        return all_real

    def prefetch(self) -> None:
        for lookahead in self.lookaheads:
            lookahead.advance(2)

    def visit(self, tile: Value, block: KeyBlock, sight: Sight, all_real: Value) -> None:
        """Fold the keys in sight, of the block in scratch, into one tile."""
        code = self.code
        old = [self.maxima[tile, column] for column in self.columns]
        maxima = [Variable(value) for value in old]
        self.score(tile, sight.low, sight.size, maxima)
        # The microkernel scores whole tiles of rows, so the maxima may include keys that are out of sight.
        whole_tiles = (sight.size % code.target.tile_rows).equals(0)
        with code.when(~(sight.is_plain & whole_tiles & all_real)):
            for maximum, value in zip(maxima, old, strict=True):
                maximum.set(value)
            self.choice.mask(tile, block, sight, maxima)
        new = [maximum.get() for maximum in maxima]
        depth = (sight.size + (self.packing - 1)) // self.packing

        def fold(totals: list[Variable], depth: Value, picked: Pointer | None) -> None:
            decay = [exp2(before - after) for before, after in zip(old, new, strict=True)]
            for i, column in enumerate(self.columns):
                self.maxima[tile, column] = new[i]
                self.totals[tile, column] = self.totals[tile, column].fma(decay[i], totals[i])
            self.accumulate(tile, sight.low, depth, decay, picked)

        if not self.is_sparse:
            pairs = code.range(0, (sight.size + 1) // 2)
            fold(self.exponentiate((pair * 2 for pair in pairs), 2, new, None), depth, None)
            return
        floors = [floor_of(maximum, self.choice.cutoff) for maximum in new]

        def is_kept(index: Value) -> Value:
            rows = self.scores.offset(index * self.packing)
            lanes = zip(self.columns, floors, strict=True)
            kept = (~(rows[row, column] < floor) for column, floor in lanes for row in range(self.packing))
            return functools.reduce(operator.or_, kept).any()

        count, picked = self.picks.find(depth, is_kept), self.picks.indices
        with code.when(count > 0):
            firsts = (picked[number] * self.packing for number in code.range(0, count))
            totals = self.exponentiate(firsts, self.packing, new, floors)
            fold(totals, count, picked)

    def score(self, tile: Value, low: Value, count: Value, maxima: list[Variable]) -> None:
        code, depth = self.code, self.sizes.dim // self.packing

        def finish(row: Index, column: int, dots: Value) -> None:
            self.scores[row, column] = score = self.arguments.scoring.to_exponent(dots, self.capped)
            maximum = maxima[column // code.lanes]
            maximum.set(maximum.max(score))

        keys, queries = self.key_operand.offset(low), self.queries.offset(tile * depth)
        multiply(code, keys, queries, (count, self.width, depth), finish, self.prefetch)

    def exponentiate(
        self, firsts: Iterator[Value], rows: int, maxima: list[Value], floors: list[Value] | None
    ) -> list[Variable]:
        """Turn scores into weights, `rows` of them from each first row that the loop `firsts` gives."""
        code = self.code
        totals = [Variable(code.vector(0.0)) for _ in self.columns]
        for first in firsts:
            scores = self.scores.offset(first)
            for i, column in enumerate(self.columns):
                weights = [exp2(scores[row, column] - maxima[i], coarse=self.paired) for row in range(rows)]
                if floors:
                    weights = [
                        (scores[row, column] < floors[i]).select(0.0, x) for row, x in enumerate(weights)
                    ]
                totals[i].set(totals[i] + functools.reduce(operator.add, weights))
                if self.paired:
                    rounded = [(weight.bits_as(I32) + 0x8000).bits_as(F32) for weight in weights]
                    self.weights[first // 2, column] = bf16_pairs(*rounded)
                else:
                    for row, weight in enumerate(weights):
                        scores[row, column] = weight
        return totals

    def accumulate(
        self, tile: Value, low: Value, depth: Value, decay: list[Value], picked: Pointer | None
    ) -> None:
        sums = self.sums.offset(tile * self.sizes.value_dim)

        def finish(row: Index, column: int, product: Value) -> None:
            sums[row, column] = sums[row, column].fma(decay[column // self.code.lanes], product)

        values, shape = (
            self.value_operand.offset(low // self.packing).T,
            (self.sizes.value_dim, self.width, depth),
        )
        multiply(self.code, values, self.weights, shape, finish, self.prefetch, picked=picked)
