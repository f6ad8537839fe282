"""Softmax attention under any additive float16 mask, as ggml asks for it. The method is `softmax.py`'s.

All heads share the mask, so `Survey` reads it once, and notes for each tile of queries and block of keys
which keys are in sight and whether anything is added to them. Most visits then never touch it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..codegen.code import Code, Word
from ..codegen.rows import DType, Lookahead, Rows, Strided
from ..codegen.values import F16, F32, I16, I64, Index, Pointer, Value, Variable
from ..codegen.vector import LOG2_E, exp2, fill, reduce, store_rows, transposed
from ..matmul.microkernel import multiply
from ..target import Target
from .operands import FLOOR, Sizes, TileMover
from .softmax import KEY_BLOCK, Scoring

MAX_SPAN = 512
NOTE_WORDS = 3
"""The first key in sight, the one after the last, and whether the mask must be added."""
_HIDDEN = -0x400
"""The bits of -inf."""


def key_block(target: Target) -> int:
    return KEY_BLOCK - KEY_BLOCK % math.lcm(target.lanes, target.tile_rows)


class Mask(NamedTuple):
    """[batch, head, query, key], repeated over batches and heads. With none, the address is 0."""

    values: Strided
    batches: Word
    heads: Word
    queries: Word
    notes: Word

    def rows(self, code: Code, matrix: Value, tile: Value) -> list[Pointer]:
        """Of a tile's queries. Those past the end repeat the last."""
        values, width = self.values, code.target.tile_columns
        start = code.pointer(values.address, I16) + matrix // self.heads * values.batch_stride
        start += matrix % self.heads * values.head_stride
        return [
            start + (tile * width + row).min(self.queries - 1) * values.row_stride for row in range(width)
        ]

    def note(self, code: Code, matrix: Value, tile: Value, block: Value) -> Pointer:
        width, size = code.target.tile_columns, key_block(code.target)
        tiles, blocks = (self.queries + width - 1) // width, (self.values.columns + size - 1) // size
        number: Value = (matrix * tiles + tile) * blocks + block // size
        return code.pointer(self.notes, I64) + number * NOTE_WORDS


@dataclass(frozen=True)
class Survey:
    """A task is a tile of queries in one of the mask's matrices."""

    def __str__(self) -> str:
        return "the survey of an attention mask"

    def emit(self, code: Code) -> None:
        mask, size = code.arguments(Mask), key_block(code.target)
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
                        with code.when(~reduce(shown, Value.__or__).equals(0)):
                            has_gap = (high > 0) & (high < key)
                            adds.set((has_gap | ~reduce(any_bits, Value.__or__).equals(0)).select(1, adds))
                            low.set(low.min(key))
                            high.set(key + code.lanes)
                    with code.when(whole < count):
                        high.set(count)
                        adds.set(1)
                note = mask.note(code, matrix, tile, block)
                note[0], note[1], note[2] = low, high, adds


class Arguments(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
    out: Strided
    mask: Mask
    scoring: Scoring
    slopes: Word
    """The address of a float32 for each head, which multiplies the mask."""
    sinks: Word
    """The same, or 0: the score of one more key, which has no value."""
    heads: Word
    head_sharing: Word
    batch_sharing: Word
    span: Word


@dataclass(frozen=True)
class Masked:
    """`sizes.dtype` is that of the keys. Queries and results are float32."""

    sizes: Sizes
    value_dtype: DType
    capped: bool

    def __str__(self) -> str:
        return f"masked attention ({self.sizes})"

    def emit(self, code: Code) -> None:
        emitter = _Emitter(code, self)
        for task in code.tasks():
            emitter.task(task)


class _Emitter:
    def __init__(self, code: Code, source: Masked) -> None:
        self.code, self.source, self.sizes = code, source, source.sizes
        self.arguments = code.arguments(Arguments)
        self.width, self.block = code.target.tile_columns, key_block(code.target)
        self.columns = range(0, self.width, code.lanes)
        tiles, rows = -(-MAX_SPAN // self.width), self.block + code.target.tile_rows
        self.mover = TileMover(code, self.sizes)
        self.queries = code.matrix(tiles * self.sizes.dim, self.width)
        self.sums = code.matrix(tiles * self.sizes.value_dim, self.width)
        self.maxima, self.totals = code.matrix(tiles, self.width), code.matrix(tiles, self.width)
        self.keys = code.matrix(rows, self.sizes.dim)
        self.values = code.matrix(rows, self.sizes.value_dim, skew=True)
        self.scores = code.matrix(rows, self.width)

    def task(self, task: Value) -> None:
        code, arguments, sizes, mask = self.code, self.arguments, self.sizes, self.arguments.mask
        spans = (mask.queries + arguments.span - 1) // arguments.span
        first = (spans - 1 - task % spans) * arguments.span
        count = (mask.queries - first).min(arguments.span)
        tiles = (count + self.width - 1) // self.width
        batch, head = task // spans // arguments.heads, task // spans % arguments.heads
        shared = batch // arguments.batch_sharing, head // arguments.head_sharing
        q = Rows.of(code, arguments.q, "float32", sizes.dim, batch, head)
        k = Rows.of(code, arguments.k, sizes.dtype, sizes.dim, *shared)
        v = Rows.of(code, arguments.v, self.source.value_dtype, sizes.value_dim, *shared)
        out = Rows.of(code, arguments.out, "float32", sizes.value_dim, batch, head)
        self.matrix = batch % mask.batches * mask.heads + head % mask.heads
        self.slope = code.pointer(arguments.slopes, F32)[head] * LOG2_E

        sink, weight = Variable(code.real(FLOOR)), Variable(code.real(0.0))
        with code.when(arguments.sinks > 0):
            sink.set((code.pointer(arguments.sinks, F32)[head] * LOG2_E).max(FLOOR))
            weight.set(1.0)
        for tile in code.range(0, tiles):
            done = tile * self.width
            store = store_rows(self.queries.offset(tile * sizes.dim))
            self.mover.read(q, first + done, (count - done).min(self.width), store)
        fill(code, self.sums, tiles * sizes.value_dim, self.width, 0.0)
        fill(code, self.maxima, tiles, self.width, sink.get())
        fill(code, self.totals, tiles, self.width, weight.get())

        keys = mask.values.columns
        for block in code.range(0, keys, self.block):
            size = (keys - block).min(self.block)
            is_read = Variable(size < 0)
            self.lookahead = Lookahead(code, [k, v], block + size, keys.min(block + 2 * self.block))
            for tile in code.range(0, tiles):
                note = mask.note(code, self.matrix, first // self.width + tile, block)
                low, high = note[0], note[1]
                with code.when(low < high):
                    with code.when(~is_read):
                        k.read_block(block, size, self.keys, size + code.target.tile_rows)
                        v.read_block(block, size, self.values, size)
                        is_read.set(size > 0)
                    self.visit(tile, first // self.width + tile, block, low, high - low, note[2] > 0)

        for tile in code.range(0, tiles):
            done = tile * self.width
            sums, totals = self.sums.offset(tile * sizes.value_dim), self.totals.offset(tile)
            self.mover.write(out, first + done, (count - done).min(self.width), sums, totals)

    def visit(
        self, tile: Value, mask_tile: Value, block: Value, low: Value, count: Value, adds: Value
    ) -> None:
        """Fold `count` keys of the block in scratch, from `low` on, into one tile."""
        code, sizes = self.code, self.sizes
        old = [self.maxima[tile, column] for column in self.columns]
        maxima = [Variable(value) for value in old]

        def score(row: Index, column: int, dots: Value) -> None:
            self.scores[row, column] = exponent = self.arguments.scoring.to_exponent(dots, self.source.capped)
            maxima[column // code.lanes].set(maxima[column // code.lanes].max(exponent))

        queries = self.queries.offset(tile * sizes.dim)
        multiply(
            code,
            self.keys.offset(low),
            queries,
            (count, self.width, sizes.dim),
            score,
            self.lookahead.advance,
        )
        with code.when(adds):
            self.add_mask(mask_tile, block + low, count)
        with code.when(adds | (count % code.target.tile_rows > 0)):
            for maximum, value, column in zip(maxima, old, self.columns, strict=True):
                maximum.set(value)
                for row in code.range(0, count):
                    maximum.set(maximum.max(self.scores[row, column]))

        new = [maximum.get() for maximum in maxima]
        decay = [exp2(before - after) for before, after in zip(old, new, strict=True)]
        totals = [
            Variable(self.totals[tile, column] * own) for column, own in zip(self.columns, decay, strict=True)
        ]
        for row in code.range(0, count):
            for total, top, column in zip(totals, new, self.columns, strict=True):
                self.scores[row, column] = weight = exp2(self.scores[row, column] - top)
                total.set(total + weight)
        for total, top, column in zip(totals, new, self.columns, strict=True):
            self.maxima[tile, column], self.totals[tile, column] = top, total
        sums = self.sums.offset(tile * sizes.value_dim)

        def accumulate(row: Index, column: int, product: Value) -> None:
            sums[row, column] = sums[row, column].fma(decay[column // code.lanes], product)

        multiply(
            code, self.values.offset(low).T, self.scores, (sizes.value_dim, self.width, count), accumulate
        )

    def add_mask(self, tile: Value, first: Value, count: Value) -> None:
        code = self.code
        rows = [row.view(F16) + first for row in self.arguments.mask.rows(code, self.matrix, tile)]
        whole = count // code.lanes * code.lanes
        for key in code.range(0, whole, code.lanes):
            for column in self.columns:
                square = [row.load(key, code.lanes).to(F32) for row in rows[column : column + code.lanes]]
                for step, vector in enumerate(transposed(square)):
                    self.scores[key + step, column] = vector.fma(self.slope, self.scores[key + step, column])
        for key in code.range(whole, count):
            for column, row in enumerate(rows):
                self.scores[key, column] = row[key].to(F32).fma(self.slope, self.scores.scalar(key, column))
