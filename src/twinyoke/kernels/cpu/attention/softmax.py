"""Full and windowed softmax attention for many queries, flash-style.

A task is a span of one head's queries. It copies each block of keys and values to scratch once and
shows it to every tile of queries in reach. Scores are transposed, [key, query]: maxima and sums then
run down the rows, with no reduction across lanes.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..codegen.code import Code, Matrix, Word, round_up
from ..codegen.rows import Lookahead, Rows
from ..codegen.values import F32, I16, I32, I64, Index, Value, Variable
from ..codegen.vector import LOG2_E, bf16_pairs, exp2, fill, store_rows, tanh
from ..matmul.microkernel import multiply
from ..target import Target
from .operands import FLOOR, Operands, Sequence, Sizes, TileMover

MAX_SPAN = 1024
KEY_BLOCK = 128


class Band(NamedTuple):
    """One query head: the query at position i sees keys i - behind to i + ahead, and the sinks."""

    head: Word
    kv_head: Word
    behind: Word
    ahead: Word
    sinks: Word

    @staticmethod
    def read(code: Code, table: Value, index: Index) -> "Band":
        row = code.pointer(table, I64) + index * len(Band._fields)
        return Band(*(row[field] for field in range(len(Band._fields))))


def tiling_for(band: Band, target: Target) -> Target:
    """A tile scores every key that any of its queries sees, so a short window wants a narrow tile."""
    if target.lanes < 16 or band.behind + band.ahead >= 8 * target.tile_columns:
        return target
    return replace(target, tile_vectors=1, tile_rows=target.tile_rows * target.tile_vectors)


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
    operands: Operands
    scoring: Scoring
    bands: Word
    """The address of an int64 table with a Band in each row."""
    batch: Word
    span: Word
    """Queries in a task: whole tiles, and at most MAX_SPAN."""


@dataclass(frozen=True)
class Softmax:
    sizes: Sizes
    capped: bool

    def __str__(self) -> str:
        return f"softmax attention ({self.sizes})"

    def emit(self, code: Code) -> None:
        emitter = _Emitter(code, self)
        for task in code.tasks():
            emitter.task(task)


class _Emitter:
    def __init__(self, code: Code, source: Softmax) -> None:
        self.code, self.sizes, self.capped = code, source.sizes, source.capped
        self.arguments = code.arguments(Arguments)
        self.width = code.target.tile_columns
        self.columns = range(0, self.width, code.lanes)
        dim, value_dim = self.sizes.dim, self.sizes.value_dim
        # With a bf16 dot instruction, both products take their operands in pairs along the depth.
        self.paired = self.sizes.dtype == "bfloat16" and code.target.bf16_dot is not None
        self.packing = 2 if self.paired else 1
        operand = I32 if self.paired else F32
        tiles = -(-MAX_SPAN // self.width)
        self.block = KEY_BLOCK - KEY_BLOCK % math.lcm(2, code.target.tile_rows)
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
        band = Band.read(code, arguments.bands, task // spans // arguments.batch)
        sequence = Sequence(code, operands, self.sizes, task // spans % arguments.batch, band.kv_head)
        position = first + operands.keys - operands.queries
        tiles = (count + self.width - 1) // self.width

        q, out = sequence.q(band.head), sequence.out(band.head)
        started = Variable(code.integer(0))

        def start_tiles(stop: Value) -> None:
            for tile in code.range(started.get(), stop):
                self.start_tile(
                    tile, q, first + tile * self.width, (count - tile * self.width).min(self.width)
                )
            started.set(started.max(stop))

        # First the window, over the keys that follow the sinks; then the sinks, a band with no limit behind.
        first_real = sequence.after_real_keys(1) - 1
        sinks_end = sequence.after_real_keys(band.sinks).min(operands.keys).max(first_real)
        for part in code.range(0, 2):
            sinks = part.equals(1)
            behind = sinks.select(operands.keys, band.behind).min(operands.keys)
            ahead = sinks.select(arguments.scoring.sinks_ahead, band.ahead).min(
                operands.keys + operands.queries
            )
            start = sinks.select(first_real, sinks_end).max(position - behind)
            stop = sinks.select(sinks_end, operands.keys).min(position + count + ahead)
            for block in code.range(start, stop, self.block):
                end = stop.min(block + self.block)
                # A tile is read only once a block reaches it, which leaves time to prefetch it.
                reached = (((end + behind - position) + self.width - 1) // self.width).min(tiles)
                start_tiles(reached)
                all_real = self.read_block(sequence, block, end - block)
                next_query = first + reached * self.width
                self.lookaheads = [
                    Lookahead(code, [sequence.k, sequence.v], end, stop.min(end + self.block)),
                    Lookahead(code, [q, out], next_query, (first + count).min(next_query + self.block)),
                ]
                for tile in code.range(0, reached):
                    self.visit(
                        tile, position + tile * self.width - block, behind, ahead, end - block, all_real
                    )

        start_tiles(tiles)
        for tile in code.range(0, tiles):
            done = tile * self.width
            sums, totals = self.sums.offset(tile * self.sizes.value_dim), self.totals.offset(tile)
            size = (count - done).min(self.width)
            sequence.write_lse(band.head, first + done, size, self.maxima.offset(tile), totals)
            self.mover.write(out, first + done, size, sums, totals)

    def start_tile(self, tile: Value, q: Rows, first: Value, count: Value) -> None:
        code = self.code
        store = store_rows(self.queries.offset(tile * (self.sizes.dim // self.packing)))

        def store_pairs(row: Index, column: Index, block: list[Value]) -> None:
            store(row // 2, column, [bf16_pairs(*block[i : i + 2]) for i in range(0, len(block), 2)])

        self.mover.read(q, first, count, store_pairs if self.paired else store)
        fill(code, self.sums.offset(tile * self.sizes.value_dim), self.sizes.value_dim, self.width, 0.0)
        fill(code, self.maxima.offset(tile), 1, self.width, FLOOR)
        fill(code, self.totals.offset(tile), 1, self.width, 0.0)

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

    def visit(
        self, tile: Value, position: Value, behind: Value, ahead: Value, size: Value, all_real: Value
    ) -> None:
        """Fold the block in scratch into one tile, whose first query is at `position` from the block."""
        code = self.code
        low = (position - behind).max(0) & -2
        high = (position + self.width + ahead).min(size)
        with code.when(low < high):
            count = high - low
            old = [self.maxima[tile, column] for column in self.columns]
            maxima = [Variable(value) for value in old]
            self.score(tile, low, count, maxima)
            # Most visits of a full head lie wholly inside the band and need no mask.
            inside = (low >= position + self.width - 1 - behind) & (high - 1 <= position + ahead)
            whole_tiles = (count % code.target.tile_rows).equals(0)
            with code.when(~(inside & whole_tiles & all_real)):
                for maximum, value in zip(maxima, old, strict=True):
                    maximum.set(value)
                self.mask(low, count, position + ahead - low, behind + ahead, maxima)
            new = [maximum.get() for maximum in maxima]
            decay = [exp2(before - after) for before, after in zip(old, new, strict=True)]
            totals = self.exponentiate(count, new)
            for i, column in enumerate(self.columns):
                self.maxima[tile, column] = new[i]
                self.totals[tile, column] = self.totals[tile, column].fma(decay[i], totals[i])
            self.accumulate(tile, low, count, decay)

    def score(self, tile: Value, low: Value, count: Value, maxima: list[Variable]) -> None:
        code, depth = self.code, self.sizes.dim // self.packing

        def finish(row: Index, column: int, dots: Value) -> None:
            self.scores[row, column] = score = self.arguments.scoring.to_exponent(dots, self.capped)
            maximum = maxima[column // code.lanes]
            maximum.set(maximum.max(score))

        queries = self.queries.offset(tile * depth)
        multiply(
            code, self.key_operand.offset(low), queries, (count, self.width, depth), finish, self.prefetch
        )

    def mask(self, low: Value, count: Value, slack: Value, width: Value, maxima: list[Variable]) -> None:
        """Hide what lies outside the band. The first query may see `slack` keys past the first row."""
        code = self.code
        for row in code.range(0, round_up(count, 2)):
            # A key that is not real is put out of every query's reach.
            room = code.lane_numbers((self.real[low + row] > 0.0).select(slack - row, -self.width))
            for maximum, column in zip(maxima, self.columns, strict=True):
                visible = (room + column).within(width.to(I32))
                # A minimum, because LLVM merges a select with the running maximum into a slow chain.
                ceiling = visible.select(code.vector(math.inf), -math.inf)
                self.scores[row, column] = score = ceiling.min(self.scores[row, column])
                maximum.set(maximum.max(score))

    def exponentiate(self, count: Value, maxima: list[Value]) -> list[Variable]:
        code = self.code
        totals = [Variable(code.vector(0.0)) for _ in self.columns]
        for pair in code.range(0, (count + 1) // 2):
            both = self.scores.offset(pair * 2)
            for total, maximum, column in zip(totals, maxima, self.columns, strict=True):
                weights = [exp2(both[row, column] - maximum, coarse=self.paired) for row in range(2)]
                total.set(total + (weights[0] + weights[1]))
                if self.paired:
                    rounded = [(weight.bits_as(I32) + 0x8000).bits_as(F32) for weight in weights]
                    self.weights[pair, column] = bf16_pairs(*rounded)
                else:
                    both[0, column], both[1, column] = weights
        return totals

    def accumulate(self, tile: Value, low: Value, count: Value, decay: list[Value]) -> None:
        sums = self.sums.offset(tile * self.sizes.value_dim)

        def finish(row: Index, column: int, product: Value) -> None:
            sums[row, column] = sums[row, column].fma(decay[column // self.code.lanes], product)

        shape = (self.sizes.value_dim, self.width, (count + (self.packing - 1)) // self.packing)
        multiply(
            self.code,
            self.value_operand.offset(low // self.packing).T,
            self.weights,
            shape,
            finish,
            self.prefetch,
        )
