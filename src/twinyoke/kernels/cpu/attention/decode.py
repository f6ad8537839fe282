"""Softmax attention for a few queries, where memory sets the pace.

Lanes hold keys here. A task reads a share of one key/value head once, for all the query heads that
use it. The last task of a head to finish merges the shares.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..codegen.code import Code, Matrix, Word
from ..codegen.rows import Lookahead
from ..codegen.values import F32, I32, I64, Value, Variable
from ..codegen.vector import exp2, fill, reciprocal_or_zero, reduce, row_dots
from .band import Band
from .operands import FLOOR, Operands, Sequence, Sizes
from .softmax import Scoring

MAX_QUERIES = 4
MAX_HEADS = 16
KEY_BLOCK = 32


class Arguments(NamedTuple):
    operands: Operands
    scoring: Scoring
    bands: Word
    groups: Word
    """The address of int64 bounds: bands groups[g] to groups[g + 1] share a key/value head."""
    batch: Word
    shares: Word
    rows_per_task: Word
    partials: Word
    """The address of float32 [tasks, rows_per_task, value_dim + 2]: weighted sums, maximum, total."""
    finished: Word
    """The address of an int64 zero for each group and batch row."""


@dataclass(frozen=True)
class Decode:
    sizes: Sizes
    capped: bool

    def emit(self, code: Code) -> None:
        emitter = _Emitter(code, self)
        for task in code.tasks():
            emitter.task(task)


class _Emitter:
    def __init__(self, code: Code, source: Decode) -> None:
        self.code, self.sizes, self.capped = code, source.sizes, source.capped
        self.arguments = code.arguments(Arguments)
        self.value_columns = range(0, self.sizes.value_dim, code.lanes)
        self.queries = code.matrix(MAX_HEADS * MAX_QUERIES, self.sizes.dim)
        self.sinks_end = code.scratch(MAX_HEADS, I64)
        self.keys = code.matrix(KEY_BLOCK, self.sizes.dim)
        self.values = code.matrix(KEY_BLOCK, self.sizes.value_dim)
        self.real = code.scratch(KEY_BLOCK)
        self.weights = code.matrix(1, KEY_BLOCK)
        self.result = code.matrix(1, self.sizes.value_dim)

    def partials(self, task: Value) -> Matrix:
        stride = self.sizes.value_dim + 2
        start = self.code.pointer(self.arguments.partials, F32) + task * self.arguments.rows_per_task * stride
        return Matrix(start, stride, self.code.lanes)

    def task(self, task: Value) -> None:
        code, arguments, operands = self.code, self.arguments, self.arguments.operands
        unit, share = task // arguments.shares, task % arguments.shares
        bounds = code.pointer(arguments.groups, I64) + unit // arguments.batch
        first_band, heads = bounds[0], bounds[1] - bounds[0]
        kv_head = Band.read(code, arguments.bands, first_band).kv_head
        sequence = Sequence(code, operands, self.sizes, unit % arguments.batch, kv_head)
        partials = self.partials(task)
        position = operands.keys - operands.queries

        sinks_end, window_start = Variable(code.integer(0)), Variable(operands.keys)
        for head in code.range(0, heads):
            band = Band.read(code, arguments.bands, first_band + head)
            self.sinks_end[head] = sequence.after_real_keys(band.sinks)
            sinks_end.set(sinks_end.max(self.sinks_end[head]))
            window_start.set(window_start.min(position - band.behind))
            for query in code.range(0, operands.queries):
                row = head * operands.queries + query
                sequence.q(band.head).read(query, self.queries.at(row))
                fill(code, partials.offset(row), 1, self.sizes.value_dim, 0.0)
                partials.at(row, self.sizes.value_dim)[0] = FLOOR
                partials.at(row, self.sizes.value_dim)[1] = 0.0

        # Shares take turns at the blocks, so that a window at the end is divided as evenly as a full head.
        stride = arguments.shares * KEY_BLOCK
        for first in code.range(share * KEY_BLOCK, operands.keys, stride):
            with code.when((first < sinks_end) | (first + KEY_BLOCK > window_start)):
                count = (operands.keys - first).min(KEY_BLOCK)
                sequence.read_keys(first, count, KEY_BLOCK, self.keys, self.values, self.real)
                cache = [sequence.k, sequence.v]
                self.lookahead = Lookahead(code, cache, first + stride, first + stride + KEY_BLOCK)
                for head in code.range(0, heads):
                    band = Band.read(code, arguments.bands, first_band + head)
                    end = self.sinks_end[head]
                    with code.when((first < end) | (first + KEY_BLOCK > position - band.behind)):
                        for query in code.range(0, operands.queries):
                            row = head * operands.queries + query
                            self.visit(row, partials.offset(row), first, position + query, band, end)

        finished_before = (code.pointer(arguments.finished, I64) + unit).take_next()
        with code.when(finished_before.equals(arguments.shares - 1)):
            for head in code.range(0, heads):
                query_head = Band.read(code, arguments.bands, first_band + head).head
                for query in code.range(0, operands.queries):
                    denominator = self.merge(unit * arguments.shares, head * operands.queries + query)
                    sequence.write_query_lse(query_head, query, *denominator)
                    sequence.out(query_head).write(query, self.result.start)

    def visit(
        self, row: Value, partial: Matrix, first: Value, position: Value, band: Band, sinks_end: Value
    ) -> None:
        """Fold the block in scratch into one query's partial result."""
        code, scoring = self.code, self.arguments.scoring
        statistics = partial.at(0, self.sizes.value_dim)
        old = statistics[0]
        low, high = (position - band.behind).max(0), (position + band.ahead).min(self.arguments.operands.keys)
        sinks_end = sinks_end.min(position + scoring.sinks_ahead + 1)
        maximum = Variable(code.vector(old))
        for key in code.range(0, KEY_BLOCK, code.lanes):
            dots = row_dots(code, self.keys.offset(key), self.queries.offset(row), self.sizes.dim)
            at = code.lane_numbers(first + key)
            visible = ((at >= low.to(I32)) & (at <= high.to(I32))) | (at < sinks_end.to(I32))
            visible = visible & (self.real.load(key, code.lanes) > 0.0)
            self.weights[0, key] = score = visible.select(scoring.to_exponent(dots, self.capped), -math.inf)
            maximum.set(maximum.max(score))
        new = reduce(maximum.get(), Value.max)
        decay = exp2(old - new)

        total = code.vector(0.0)
        for offset in range(0, KEY_BLOCK, code.lanes):
            self.weights[0, offset] = weights = exp2(self.weights[0, offset] - new)
            total = total + weights
        statistics[0] = new
        statistics[1] = statistics[1].fma(decay, reduce(total, Value.__add__))

        sums = [Variable(code.vector(0.0)) for _ in self.value_columns]
        for key in code.range(0, KEY_BLOCK):
            self.lookahead.advance()
            for part, column in zip(sums, self.value_columns, strict=True):
                part.set(self.values[key, column].fma(self.weights.scalar(0, key), part))
        for part, column in zip(sums, self.value_columns, strict=True):
            partial[0, column] = partial[0, column].fma(decay, part)

    def merge(self, first_task: Value, row: Value) -> tuple[Value, Value]:
        """Returns the denominator, as an exponent and a factor."""
        code, value_dim = self.code, self.sizes.value_dim
        tasks = (first_task, first_task + self.arguments.shares)
        maximum, total = Variable(code.real(FLOOR)), Variable(code.real(0.0))
        for task in code.range(*tasks):
            maximum.set(maximum.max(self.partials(task).scalar(row, value_dim)))
        fill(code, self.result, 1, value_dim, 0.0)
        for task in code.range(*tasks):
            partial = self.partials(task).offset(row)
            weight = exp2(partial.scalar(0, value_dim) - maximum)
            total.set(partial.scalar(0, value_dim + 1).fma(weight, total))
            for column in self.value_columns:
                self.result[0, column] = partial[0, column].fma(weight, self.result[0, column])
        for column in self.value_columns:
            self.result[0, column] = self.result[0, column] * reciprocal_or_zero(total)
        return maximum.get(), total.get()
