"""The gradients of full and windowed softmax attention. The weights are made again from the forward's lse:

    P = 2^(scores - lse)     dS = P (G V^T - dots)     dV = P^T G     dK = dS^T Q     dQ = dS K

A task is one head. It holds a span of keys, one in each lane, and shows it every block of queries in reach.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..codegen.code import Code, Matrix, Word
from ..codegen.rows import Lookahead, Rows
from ..codegen.values import I32, Index, Value
from ..codegen.vector import exp2, fill, store_rows, transpose
from ..matmul.microkernel import adding_to, multiply
from .band import Band
from .grad_output import Gradients, GradOutput, Queries, gradient_rows
from .operands import Operands, Sequence, Sizes
from .softmax import Scoring

_SPAN, _BLOCK = 256, 96
"""Keys, and queries: whole tiles on every target."""


class Arguments(NamedTuple):
    operands: Operands
    grad_output: GradOutput
    gradients: Gradients
    scoring: Scoring
    bands: Word
    batch: Word


@dataclass(frozen=True)
class SoftmaxBackward:
    sizes: Sizes
    capped: bool

    def emit(self, code: Code) -> None:
        emitter = _Emitter(code, self)
        for task in code.tasks():
            emitter.task(task)


class _Emitter:
    def __init__(self, code: Code, source: SoftmaxBackward) -> None:
        self.code, self.sizes, self.capped = code, source.sizes, source.capped
        self.arguments = code.arguments(Arguments)
        self.width, self.height = code.target.tile_columns, code.target.tile_rows
        dim, value_dim, tiles = self.sizes.dim, self.sizes.value_dim, _SPAN // self.width
        self.keys, self.real = code.matrix(_SPAN, dim, skew=True), code.scratch(_SPAN)
        self.staging = code.matrix(self.width, max(dim, value_dim))
        # Tile after tile, each transposed.
        self.k, self.dk = (code.matrix(tiles * dim, self.width) for _ in range(2))
        self.v, self.dv = (code.matrix(tiles * value_dim, self.width) for _ in range(2))
        self.q, self.dq = (code.matrix(_BLOCK, dim, skew=True) for _ in range(2))
        self.g = code.matrix(_BLOCK, value_dim, skew=True)
        self.lse, self.dots = code.scratch(_BLOCK), code.scratch(_BLOCK)
        self.weights, self.ds = code.matrix(_BLOCK, self.width), code.matrix(_BLOCK, _SPAN, skew=True)

    def task(self, task: Value) -> None:
        code, arguments, operands = self.code, self.arguments, self.arguments.operands
        band, batch = Band.read(code, arguments.bands, task // arguments.batch), task % arguments.batch
        sequence = Sequence(code, operands, self.sizes, batch, band.kv_head)
        side = Queries(code, operands, arguments.grad_output, self.sizes, batch, band.head)
        dq, dk, dv = gradient_rows(code, arguments.gradients, self.sizes, batch, band.head)
        dq.clear(self.dq.start)
        for row in code.range(0, operands.queries):
            dq.write(row, self.dq.start)

        # The sinks are a band with no limit behind.
        sinks_end = sequence.after_real_keys(band.sinks).min(operands.keys)
        limit, shift = operands.keys + operands.queries, operands.keys - operands.queries
        for part in code.range(0, 2):
            sinks = part.equals(0)
            self.behind = sinks.select(limit, band.behind).min(limit)
            self.ahead = sinks.select(arguments.scoring.sinks_ahead, band.ahead).min(limit)
            stop = sinks.select(sinks_end, operands.keys)
            for first in code.range(sinks.select(0, sinks_end), stop, _SPAN):
                count = (stop - first).min(_SPAN)
                self.read_span(sequence, first, count)
                end = (first + count + self.behind - shift).min(operands.queries)
                for block in code.range((first - self.ahead - shift).max(0), end, _BLOCK):
                    rows = (end - block).min(_BLOCK)
                    self.lookahead = Lookahead(code, [side.q, side.g, dq], block + rows, block + 2 * rows)
                    self.read_block(side, dq, block, rows)
                    self.visit(block + shift - first, rows, count)
                    dq.write_block(block, rows, self.dq)
                for rows_out, sums in ((dk, self.dk), (dv, self.dv)):
                    self.write_span(rows_out, sums, first, count)

    def read_span(self, sequence: Sequence, first: Value, count: Value) -> None:
        code, width = self.code, self.width
        for done in code.range(0, count, width):
            keys, size = self.keys.offset(done), (count - done).min(width)
            sequence.read_keys(first + done, size, width, keys, self.staging, self.real + done)
            for rows, tiles, sums, depth in (
                (keys, self.k, self.dk, self.sizes.dim),
                (self.staging, self.v, self.dv, self.sizes.value_dim),
            ):
                transpose(code, rows, width, depth, store_rows(tiles.offset(done // width * depth)))
                fill(code, sums.offset(done // width * depth), depth, width, 0.0)

    def write_span(self, into: Rows, sums: Matrix, first: Value, count: Value) -> None:
        for done in self.code.range(0, count, self.width):
            tile = sums.offset(done // self.width * into.width)
            transpose(self.code, tile, into.width, self.width, store_rows(self.staging))
            into.write_block(first + done, (count - done).min(self.width), self.staging)

    def read_block(self, side: Queries, dq: Rows, first: Value, count: Value) -> None:
        """Rows past `count` get weights of zero."""
        padded = (count + self.height - 1) // self.height * self.height
        for rows, into in ((side.q, self.q), (side.g, self.g), (dq, self.dq)):
            rows.read_block(first, count, into, padded)
        for row in self.code.range(0, padded):
            place = first + row.min(count - 1)
            self.lse[row] = (row < count).select(side.lse[place], math.inf)
            self.dots[row] = side.dots[place]

    def visit(self, position: Value, rows: Value, count: Value) -> None:
        """The block's first query is at `position` from the span's first key.

        A strip of queries and a tile of keys meet whole, if any of the one sees any of the other. So the
        tiles that the first loop has written for a strip are those that the second reads.
        """
        code, width, height = self.code, self.width, self.height
        for key in code.range(0, count, width):
            low = (key - self.ahead - position).max(0) // height * height
            high = (key + width + self.behind - position).min((rows + height - 1) // height * height)
            with code.when(low < high):
                self.meet(key, position, low, (high - low + height - 1) // height * height)
        for top in code.range(0, rows, height):
            low = (position + top - self.behind).max(0) // width * width
            high = (position + top + height + self.ahead).min(count)
            with code.when(low < high):
                shape, add = (height, self.sizes.dim, high - low), adding_to(self.dq.offset(top))
                multiply(code, self.ds.offset(top, low), self.keys.offset(low), shape, add, unroll=True)

    def meet(self, key: Value, position: Value, low: Value, rows: Value) -> None:
        code, scoring = self.code, self.arguments.scoring
        dim, value_dim = self.sizes.dim, self.sizes.value_dim
        q, g, ds, tile = self.q.offset(low), self.g.offset(low), self.ds.offset(low, key), key // self.width
        # How far each key is past the first that the first query sees. Masked ones are out of reach.
        places = []
        for column in range(0, self.width, code.lanes):
            distance = code.lane_numbers(key + column - (position + low - self.behind))
            places.append((self.real.load(key + column, code.lanes) > 0.0).select(distance, -1))
        reach = (self.behind + self.ahead).to(I32)

        def weigh(row: Index, column: int, dots: Value) -> None:
            exponent = scoring.to_exponent(dots, self.capped)
            visible = (places[column // code.lanes] - code.integer(row).to(I32)).within(reach)
            weight = visible.select(exp2((exponent - self.lse[low + row]).min(1.0)), 0.0)
            self.weights[row, column] = weight
            if self.capped:
                ds[row, column] = weight * scoring.cap_slope(exponent)

        def differentiate(row: Index, column: int, dots: Value) -> None:
            weight = (ds if self.capped else self.weights)[row, column]
            ds[row, column] = (dots - self.dots[low + row]) * weight * scoring.scale

        multiply(code, q, self.k.offset(tile * dim), (rows, self.width, dim), weigh, self.lookahead.advance)
        multiply(code, g, self.v.offset(tile * value_dim), (rows, self.width, value_dim), differentiate)
        dk, dv = self.dk.offset(tile * dim), self.dv.offset(tile * value_dim)
        multiply(code, g.T, self.weights, (value_dim, self.width, rows), adding_to(dv), unroll=True)
        multiply(code, q.T, ds, (dim, self.width, rows), adding_to(dk), unroll=True)
