"""Softmax attention for a few queries, where memory sets the pace.

Lanes hold keys here. A task reads a share of one key/value head once, for all the query heads that use it. It
reads only the values that some query gives a weight. The last task of a head to finish merges the shares.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..codegen.code import Code, Matrix, Word
from ..codegen.jit import Kernel
from ..codegen.rows import Lookahead
from ..codegen.values import F32, I32, I64, Value, Variable
from ..codegen.vector import exp2, fill, reciprocal_or_zero, reduce, row_dots
from ..threads import Job
from .band import Band
from .operands import FLOOR, Operands, Sequence, Sizes
from .skipping import Picks, cutoff_of, floor_of
from .softmax import Scoring

MAX_QUERIES = 4
_MAX_HEADS = 16
_KEY_BLOCK = 32
_TASKS_PER_THREAD = 4
_MIN_KEYS_PER_SHARE = 256
"""Below this, merging the shares costs more than sharing saves."""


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
    """The address of an int64 zero for each group and batch row. The kernel leaves them zero."""


class Groups:
    """Bands in order of key/value head, cut into groups that share one."""

    def __init__(self, bands: list[Band]) -> None:
        ordered, bounds = sorted(bands, key=lambda band: band.kv_head), [0]
        for _, sharing in itertools.groupby(ordered, key=lambda band: band.kv_head):
            end = bounds[-1] + len(list(sharing))
            bounds += [*range(bounds[-1] + _MAX_HEADS, end, _MAX_HEADS), end]
        self._tables = np.array(ordered, np.int64), np.array(bounds, np.int64)
        self.addresses = self._tables[0].ctypes.data, self._tables[1].ctypes.data
        self.count, self.largest = len(bounds) - 1, int(max(np.diff(bounds)))
        self.widest = max(band.behind + 1 for band in bands)
        self.is_sparse = any(band.cutoff for band in bands)


def job(
    kernel: Kernel, operands: Operands, scoring: Scoring, groups: Groups, batch: int, threads: int
) -> Job:
    units, rows = batch * groups.count, groups.largest * operands.queries
    most = max(1, min(operands.keys, groups.widest) // _MIN_KEYS_PER_SHARE)
    shares = min(-(-_TASKS_PER_THREAD * threads // units), most)
    partials = np.empty((units * shares, rows, Sizes.padded(operands.v.columns) + 2), np.float32)
    finished = np.zeros(units, np.int64)
    memory = partials.ctypes.data, finished.ctypes.data
    arguments = Arguments(operands, scoring, *groups.addresses, batch, shares, rows, *memory)
    return Job(kernel, units * shares, arguments, (groups, partials, finished))


@dataclass(frozen=True)
class Decode:
    sizes: Sizes
    capped: bool
    is_sparse: bool

    def emit(self, code: Code) -> None:
        emitter = _Emitter(code, self)
        for task in code.tasks():
            emitter.task(task)


class _Row(NamedTuple):
    """One query of one head of a task."""

    number: Value
    query: Value
    band: Band
    sinks_end: Value


class _Emitter:
    def __init__(self, code: Code, source: Decode) -> None:
        self.code, self.source, self.sizes = code, source, source.sizes
        self.arguments = code.arguments(Arguments)
        self.value_columns = range(0, self.sizes.value_dim, code.lanes)
        self.key_lanes = range(0, _KEY_BLOCK, code.lanes)
        rows = _MAX_HEADS * MAX_QUERIES
        self.queries, self.weights = code.matrix(rows, self.sizes.dim), code.matrix(rows, _KEY_BLOCK)
        self.decays, self.sinks_end = code.scratch(rows), code.scratch(_MAX_HEADS, I64)
        self.keys = code.matrix(_KEY_BLOCK, self.sizes.dim)
        self.values = code.matrix(_KEY_BLOCK, self.sizes.value_dim)
        self.real, self.wanted = code.scratch(_KEY_BLOCK), code.matrix(1, _KEY_BLOCK)
        self.result, self.picks = code.matrix(1, self.sizes.value_dim), Picks(code, _KEY_BLOCK)

    def partials(self, task: Value) -> Matrix:
        stride = self.sizes.value_dim + 2
        start = self.code.pointer(self.arguments.partials, F32) + task * self.arguments.rows_per_task * stride
        return Matrix(start, stride, self.code.lanes)

    def rows(self, first: Value | None = None) -> Iterator[_Row]:
        """The task's; or only those of the heads that may see the block of keys from `first`."""
        code, queries = self.code, self.arguments.operands.queries
        for head in code.range(0, self.heads):
            band, end = Band.read(code, self.arguments.bands, self.first_band + head), self.sinks_end[head]
            count = queries
            if first is not None:
                count = ((first < end) | (first + _KEY_BLOCK > self.position - band.behind)).select(
                    queries, 0
                )
            for query in code.range(0, count):
                yield _Row(head * queries + query, query, band, end)

    def task(self, task: Value) -> None:
        code, arguments, operands = self.code, self.arguments, self.arguments.operands
        unit, share = task // arguments.shares, task % arguments.shares
        bounds = code.pointer(arguments.groups, I64) + unit // arguments.batch
        self.first_band, self.heads, self.batch = bounds[0], bounds[1] - bounds[0], unit % arguments.batch
        kv_head = Band.read(code, arguments.bands, self.first_band).kv_head
        self.sequence = sequence = Sequence(code, operands, self.sizes, self.batch, kv_head)
        self.sums, self.position = self.partials(task), operands.keys - operands.queries

        sinks_end, window_start = Variable(code.integer(0)), Variable(operands.keys)
        for head in code.range(0, self.heads):
            band = Band.read(code, arguments.bands, self.first_band + head)
            self.sinks_end[head] = sequence.after_real_keys(band.sinks)
            sinks_end.set(sinks_end.max(self.sinks_end[head]))
            window_start.set(window_start.min(self.position - band.behind))
        for row in self.rows():
            sequence.q(row.band.head).read(row.query, self.queries.at(row.number))
            fill(code, self.sums.offset(row.number), 1, self.sizes.value_dim, 0.0)
            statistics = self.sums.at(row.number, self.sizes.value_dim)
            statistics[0], statistics[1] = FLOOR, 0.0

        # Every share starts from the first keys' maximum, which is often the true one.
        if self.source.is_sparse:
            first = (sequence.after_real_keys(1) - 1).min(operands.keys - 1) & -_KEY_BLOCK
            for row in self.scored_rows(first, first):
                statistics = self.sums.at(row.number, self.sizes.value_dim)
                statistics[1] = statistics[1] * self.raise_maximum(row)[1]
        # Shares take turns at the blocks, so that a window at the end is divided as evenly as a full head.
        # The nearest come first, since they have the next largest weights.
        blocks = (operands.keys + (_KEY_BLOCK - 1)) // _KEY_BLOCK
        for back in code.range(share, blocks, arguments.shares):
            first = (blocks - 1 - back) * _KEY_BLOCK
            with code.when((first < sinks_end) | (first + _KEY_BLOCK > window_start)):
                self.visit(first, first - arguments.shares * _KEY_BLOCK)

        finished = code.pointer(arguments.finished, I64) + unit
        with code.when(finished.take_next().equals(arguments.shares - 1)):
            finished[0] = 0
            for row in self.rows():
                tasks = unit * arguments.shares, (unit + 1) * arguments.shares
                denominator = merge(
                    code,
                    tasks,
                    lambda x: self.partials(x).offset(row.number),
                    self.result,
                    self.sizes.value_dim,
                )
                sequence.write_query_lse(row.band.head, row.query, *denominator)
                sequence.out(row.band.head).write(row.query, self.result.start)

    def scored_rows(self, first: Value, following: Value) -> Iterator[_Row]:
        """Each row that may see the block, with its scores in `weights`. It prefetches from `following`."""
        code, count = self.code, (self.arguments.operands.keys - first).min(_KEY_BLOCK)
        with code.when(count > 0):
            self.sequence.read_keys(first, count, _KEY_BLOCK, self.keys, None, self.real)
            lookahead = Lookahead(code, [self.sequence.k], following, following + _KEY_BLOCK)
            for row in self.rows(first):
                for key in code.range(0, _KEY_BLOCK, code.lanes):
                    lookahead.advance(code.lanes)
                    dots = row_dots(
                        code, self.keys.offset(key), self.queries.offset(row.number), self.sizes.dim
                    )
                    score = self.arguments.scoring.to_exponent(dots, self.source.capped)
                    is_seen = self.sees(row, first + key) & (self.real.load(key, code.lanes) > 0.0)
                    self.weights[row.number, key] = is_seen.select(score, -math.inf)
                yield row

    def sees(self, row: _Row, first: Value) -> Value:
        """Which of a vector of keys lie within the row's band."""
        position, at = self.position + row.query, self.code.lane_numbers(first)
        low, high = (
            (position - row.band.behind).max(0),
            (position + row.band.ahead).min(self.arguments.operands.keys),
        )
        sinks_end = row.sinks_end.min(position + self.arguments.scoring.sinks_ahead + 1)
        is_seen: Value = ((at >= low.to(I32)) & (at <= high.to(I32))) | (at < sinks_end.to(I32))
        return is_seen

    def raise_maximum(self, row: _Row) -> tuple[Value, Value]:
        """To the scores in `weights`. Returns it, and the decay of what was summed under the old one."""
        statistics = self.sums.at(row.number, self.sizes.value_dim)
        old = statistics[0]
        maximum = self.code.vector(old)
        for key in self.key_lanes:
            maximum = maximum.max(self.weights[row.number, key])
        statistics[0] = new = reduce(maximum, Value.max)
        return new, exp2(old - new)

    def visit(self, first: Value, following: Value) -> None:
        """Fold a block into the partial results."""
        code = self.code
        fill(code, self.wanted, 1, _KEY_BLOCK, 0.0)
        for row in self.scored_rows(first, following):
            maximum, decay = self.raise_maximum(row)
            total = code.vector(0.0)
            for key in self.key_lanes:
                score = self.weights[row.number, key]
                weights = exp2(score - maximum)
                if self.source.is_sparse:
                    weights = (score < floor_of(maximum, cutoff_of(row.band.cutoff))).select(0.0, weights)
                self.weights[row.number, key], total = weights, total + weights
                self.wanted[0, key] = self.wanted[0, key].max(weights)
            statistics = self.sums.at(row.number, self.sizes.value_dim)
            statistics[1], self.decays[row.number] = (
                statistics[1].fma(decay, reduce(total, Value.__add__)),
                decay,
            )

        # A row that wants no key has kept its maximum, so it has no decay either.
        count, picked = (
            self.picks.find(_KEY_BLOCK, lambda key: self.wanted.scalar(0, key) > 0.0),
            self.picks.indices,
        )
        with code.when(count > 0):
            for number in code.range(0, count):
                self.sequence.v.read(first + picked[number], self.values.at(number))
            # If most values were wanted here, they probably are in the next block.
            stop = (count * 2 >= _KEY_BLOCK).select(following + _KEY_BLOCK, following)
            lookahead = Lookahead(code, [self.sequence.v], following, stop)
            for row in self.rows(first):
                sums = [Variable(code.vector(0.0)) for _ in self.value_columns]
                for number in code.range(0, count):
                    lookahead.advance()
                    weight = self.weights.scalar(row.number, picked[number])
                    for part, column in zip(sums, self.value_columns, strict=True):
                        part.set(self.values[number, column].fma(weight, part))
                for part, column in zip(sums, self.value_columns, strict=True):
                    self.sums[row.number, column] = self.sums[row.number, column].fma(
                        self.decays[row.number], part
                    )


def merge(
    code: Code, tasks: tuple[Value, Value], partial_of: Callable[[Value], Matrix], result: Matrix, width: int
) -> tuple[Value, Value]:
    """One query's result, from each task's `width` weighted sums, maximum and total.

    Returns the denominator, as an exponent and a factor.
    """
    maximum, total = Variable(code.real(FLOOR)), Variable(code.real(0.0))
    for task in code.range(*tasks):
        maximum.set(maximum.max(partial_of(task).scalar(0, width)))
    fill(code, result, 1, width, 0.0)
    for task in code.range(*tasks):
        partial = partial_of(task)
        weight = exp2(partial.scalar(0, width) - maximum)
        total.set(partial.scalar(0, width + 1).fma(weight, total))
        for column in range(0, width, code.lanes):
            result[0, column] = partial[0, column].fma(weight, result[0, column])
    for column in range(0, width, code.lanes):
        result[0, column] = result[0, column] * reciprocal_or_zero(total)
    return maximum.get(), total.get()
