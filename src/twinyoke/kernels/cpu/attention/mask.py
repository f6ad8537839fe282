"""The keys that an additive float16 mask leaves, for the flash loop. ggml gives its masks so.

All heads share the mask, so `Survey` reads it once, and notes for each tile of queries and block of keys
which keys are in sight and whether anything is added to them. Most visits then never touch it.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..codegen.code import Code, Word
from ..codegen.rows import Rows, RowType, Strided
from ..codegen.values import F16, F32, I16, I64, Pointer, Value, Variable
from ..codegen.vector import LOG2_E, reduce, transposed
from ..target import Target
from .operands import FLOOR, Operands, Sequence, Sizes
from .skipping import cutoff_of
from .softmax import KEY_BLOCK, FlashLoop, KeyBlock, KeyChoice, Sight

NOTE_WORDS = 3
"""The first key in sight, the one after the last, and whether the mask must be added."""
_HIDDEN = -0x400
"""The bits of -inf."""


class Mask(NamedTuple):
    """[batch, head, query, key], repeated over batches and heads. With none, the address is 0."""

    values: Strided
    batches: Word
    heads: Word
    queries: Word
    notes: Word

    def row(self, code: Code, matrix: Value, query: Value) -> Pointer:
        start: Pointer = (
            code.pointer(self.values.address, I16) + matrix // self.heads * self.values.batch_stride
        )
        offset: Value = matrix % self.heads * self.values.head_stride + query * self.values.row_stride
        return start + offset

    def rows(self, code: Code, matrix: Value, tile: Value) -> list[Pointer]:
        """Of a tile's queries. Those past the end repeat the last."""
        width = code.target.tile_columns
        return [self.row(code, matrix, (tile * width + row).min(self.queries - 1)) for row in range(width)]

    def note(self, code: Code, matrix: Value, tile: Value, block: Value) -> Pointer:
        width, size = code.target.tile_columns, MaskedKeys.block_size(code.target)
        tiles, blocks = (self.queries + width - 1) // width, (self.values.columns + size - 1) // size
        number: Value = (matrix * tiles + tile) * blocks + block // size
        return code.pointer(self.notes, I64) + number * NOTE_WORDS


@dataclass(frozen=True)
class Survey:
    """A task is a tile of queries in one of the mask's matrices."""

    def emit(self, code: Code) -> None:
        mask, size = code.arguments(Mask), MaskedKeys.block_size(code.target)
        tiles = (mask.queries + code.target.tile_columns - 1) // code.target.tile_columns
        for task in code.tasks():
            matrix, tile = task // tiles, task % tiles
            rows = mask.rows(code, matrix, tile)
            for block in code.range(0, mask.values.columns, size):
                count = (mask.values.columns - block).min(size)
                low, high, adds = (Variable(code.integer(start)) for start in (0, count, 0))
                with code.when(mask.values.address > 0):
                    whole = count // code.lanes * code.lanes
                    low.set(whole)
                    high.set(0)
                    for key in code.range(0, whole, code.lanes):
                        first, *others = (row.load(block + key, code.lanes) for row in rows)
                        any_bits, shown = first, first.apply("xor", _HIDDEN)
                        for other in others:
                            any_bits, shown = any_bits | other, shown | other.apply("xor", _HIDDEN)
                        with code.when(~reduce(shown, operator.or_).equals(0)):
                            has_gap = (high > 0) & (high < key)
                            adds.set((has_gap | ~reduce(any_bits, operator.or_).equals(0)).select(1, adds))
                            low.set(low.min(key))
                            high.set(key + code.lanes)
                    with code.when(whole < count):
                        high.set(count)
                        adds.set(1)
                note = mask.note(code, matrix, tile, block)
                note[0], note[1], note[2] = low, high, adds


class Arguments(NamedTuple):
    """These follow the arguments of the flash loop, or are among those of `masked_decode.py`."""

    mask: Mask
    slopes: Word
    """The address of a float32 for each head, which multiplies the mask."""
    sinks: Word
    """The same, or 0: the score of one more key, which has no value."""
    cutoffs: Word
    """The address of a `skipping.cutoff_word` for each head."""
    heads: Word
    head_sharing: Word
    """How many query heads share a key/value head."""
    batch_sharing: Word
    """How many rows of the batch share their keys and values."""

    def matrix(self, batch: Value, head: Value) -> Value:
        """The number of the mask's matrix that serves them."""
        number: Value = batch % self.mask.batches * self.mask.heads + head % self.mask.heads
        return number

    def slope(self, code: Code, head: Value) -> Value:
        """It gives units of log 2."""
        return code.pointer(self.slopes, F32)[head] * LOG2_E

    def first_denominator(self, code: Code, head: Value) -> tuple[Value, Value]:
        """(maximum, total) before any key."""
        maximum, total = Variable(code.real(FLOOR)), Variable(code.real(0.0))
        with code.when(self.sinks > 0):
            maximum.set((code.pointer(self.sinks, F32)[head] * LOG2_E).max(FLOOR))
            total.set(1.0)
        return maximum.get(), total.get()

    def sequence(
        self, code: Code, operands: Operands, sizes: Sizes, value_dtype: RowType, batch: Value, kv_head: Value
    ) -> Sequence:
        """Queries and results are float32, whatever the cache holds."""
        kv_batch = batch // self.batch_sharing
        sequence = Sequence(code, operands, sizes, kv_batch, kv_head)
        sequence.v = Rows.of(code, operands.v, value_dtype, sizes.value_dim, kv_batch, kv_head)
        sequence.batch, sequence.query_dtype = batch, "float32"
        return sequence


class MaskedKeys(KeyChoice):
    """Units count the heads within each row of the batch."""

    def __init__(self, loop: FlashLoop) -> None:
        super().__init__(loop)
        self.arguments = self.code.arguments(Arguments)

    @staticmethod
    def block_size(target: Target) -> int:
        """`Survey` reads whole vectors."""
        return KEY_BLOCK - KEY_BLOCK % math.lcm(target.lanes, target.tile_rows)

    def start(self, unit: Value, first: Value, count: Value) -> tuple[Sequence, Value]:
        code, loop, arguments = self.code, self.loop, self.arguments
        batch, self.head = unit // arguments.heads, unit % arguments.heads
        self.matrix, self.first_tile = arguments.matrix(batch, self.head), first // loop.width
        self.slope = arguments.slope(code, self.head)
        self.cutoff = cutoff_of(code.pointer(arguments.cutoffs, I64)[self.head])
        cache = loop.arguments.operands, loop.sizes, loop.value_dtype
        return arguments.sequence(code, *cache, batch, self.head // arguments.head_sharing), self.head

    def first_denominator(self) -> tuple[Value, Value]:
        return self.arguments.first_denominator(self.code, self.head)

    def blocks(self, tiles: Value) -> Iterator[KeyBlock]:
        code, keys = self.code, self.loop.arguments.operands.keys
        for first, following in self.loop.block_starts(code.integer(0), keys):
            block = KeyBlock(first, (keys - first).min(self.loop.block), following, keys, tiles)
            reached = Variable(code.integer(0))
            for tile in code.range(0, tiles):
                reached.set((self.sight(tile, block).size > 0).select(tile + 1, reached))
            with code.when(reached > 0):
                yield block._replace(tiles=reached.get())

    def sight(self, tile: Value, block: KeyBlock) -> Sight:
        note = self.arguments.mask.note(self.code, self.matrix, self.first_tile + tile, block.first)
        return Sight(note[0], note[1] - note[0], note[2].equals(0))

    def mask(self, tile: Value, block: KeyBlock, sight: Sight, maxima: list[Variable]) -> None:
        scores = self.loop.scores
        with self.code.when(~sight.is_plain):
            self._add_mask(self.first_tile + tile, block.first + sight.low, sight.size)
        for maximum, column in zip(maxima, self.loop.columns, strict=True):
            scores[sight.size, column] = self.code.vector(-math.inf)
            for row in self.code.range(0, sight.size):
                maximum.set(maximum.max(scores[row, column]))

    def _add_mask(self, tile: Value, first: Value, count: Value) -> None:
        code, scores = self.code, self.loop.scores
        rows = [row.view(F16) + first for row in self.arguments.mask.rows(code, self.matrix, tile)]
        whole = count // code.lanes * code.lanes
        for key in code.range(0, whole, code.lanes):
            for column in self.loop.columns:
                square = [row.load(key, code.lanes).to(F32) for row in rows[column : column + code.lanes]]
                for offset, vector in enumerate(transposed(square)):
                    scores[key + offset, column] = vector.fma(self.slope, scores[key + offset, column])
        for key in code.range(whole, count):
            for column, row in enumerate(rows):
                scores[key, column] = row[key].to(F32).fma(self.slope, scores.scalar(key, column))
