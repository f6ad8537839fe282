"""Softmax attention for a few queries under an additive mask, over a cache that lies [key, head], as ggml's.

There a key's rows for all heads are neighbours in memory. So a task takes a block of keys for several
key/value heads before it goes on, and the cache is read once, in order. Keys and values are widened in
registers, and meet a tile of the queries that share them. Only values that some query gives a weight are
read. The last task of a unit to finish merges the shares, as in `decode.py`.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..codegen import jit
from ..codegen.code import Code, Matrix, Word
from ..codegen.rows import Rows, RowType
from ..codegen.values import F16, F32, I32, I64, Value, Variable
from ..codegen.vector import exp2, fill, lane_sums, pair_sums, reduce
from ..target import Target
from ..threads import Job
from . import mask
from .decode import merge
from .operands import Operands, Sequence, Sizes
from .skipping import Picks, cutoff_of, floor_of
from .softmax import Scoring

_KEY_BLOCK = 128
_MOST_ROWS = 4
"""In a tile. A row is one query of one head."""
_TASKS_PER_THREAD = 4
_STATISTICS = 16
"""Floats between a row's sums and its query: its maximum, its total, and padding."""


class Arguments(NamedTuple):
    operands: Operands
    scoring: Scoring
    masking: mask.Arguments
    unit_heads: Word
    """Key/value heads in a unit. Its keys are divided among `shares` tasks."""
    shares: Word
    partials: Word
    """The address of float32 [task, key/value head, tile, row, `row_floats`]."""
    finished: Word
    """The address of an int64 zero for each unit. The kernel leaves them zero."""


@dataclass(frozen=True)
class MaskedDecode:
    key_dtype: RowType
    dim: int
    value_dim: int
    value_dtype: RowType
    capped: bool
    is_sparse: bool
    tile_rows: int

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.key_dtype, Sizes.padded(self.dim), Sizes.padded(self.value_dim))

    @property
    def row_floats(self) -> int:
        """A row's weighted sums, statistics and query."""
        return self.sizes.value_dim + _STATISTICS + self.sizes.dim

    def emit(self, code: Code) -> None:
        emitter = _Emitter(code, self)
        for task in code.tasks():
            emitter.task(task)


def tile_rows(rows: int) -> int:
    """For so many rows on each key/value head."""
    return math.ceil(rows / math.ceil(rows / _MOST_ROWS))


def job(
    source: MaskedDecode, target: Target, operands: Operands, scoring: Scoring, masking: mask.Arguments,
    batch: int, threads: int, workspace: Callable[[int], int],
) -> Job:  # fmt: skip
    """Keys are divided first, and heads only if there are too few blocks of keys for the threads."""
    kv_heads, wanted = masking.heads // masking.head_sharing, math.ceil(_TASKS_PER_THREAD * threads / batch)
    shares = min(wanted, math.ceil(operands.keys / _KEY_BLOCK))
    unit_heads = math.ceil(kv_heads / math.ceil(wanted / shares))
    units = batch * math.ceil(kv_heads / unit_heads)
    rows = math.ceil(masking.head_sharing * operands.queries / source.tile_rows) * source.tile_rows
    partials = workspace(4 * units * shares * unit_heads * rows * source.row_floats)
    finished = np.zeros(units, np.int64)
    arguments = Arguments(operands, scoring, masking, unit_heads, shares, partials, finished.ctypes.data)
    return Job(jit.load(source, target), units * shares, arguments, finished)


class _Row(NamedTuple):
    head: Value
    query: Value
    is_real: Value
    """A head's last tile is filled up with copies of its last row."""


class _Tile(NamedTuple):
    number: Value
    """Within the task."""
    sequence: Sequence
    rows: list[_Row]


class _Emitter:
    def __init__(self, code: Code, source: MaskedDecode) -> None:
        self.code, self.source, self.sizes = code, source, source.sizes
        self.arguments = arguments = code.arguments(Arguments)
        self.masking, self.keys = arguments.masking, arguments.operands.keys
        self.head_rows = self.masking.head_sharing * arguments.operands.queries
        self.head_tiles = (self.head_rows + (source.tile_rows - 1)) // source.tile_rows
        self.weights = code.matrix(source.tile_rows, _KEY_BLOCK)
        self.result, self.picks = code.matrix(1, self.sizes.value_dim), Picks(code, _KEY_BLOCK)
        self.key_lanes = range(0, _KEY_BLOCK, code.lanes)

    def partials(self, task: Value, tile: Value) -> Matrix:
        floats, number = self.source.row_floats, task * self.arguments.unit_heads * self.head_tiles + tile
        start = self.code.pointer(self.arguments.partials, F32) + number * (self.source.tile_rows * floats)
        return Matrix(start, floats, self.code.lanes)

    def sequence(self, kv_head: Value) -> Sequence:
        return self.masking.sequence(
            self.code, self.arguments.operands, self.sizes, self.source.value_dtype, self.batch, kv_head
        )

    def tiles(self) -> Iterator[_Tile]:
        queries, height = self.arguments.operands.queries, self.source.tile_rows
        for head in self.code.range(0, self.kv_heads):
            kv_head = self.first_head + head
            for tile in self.code.range(0, self.head_tiles):
                rows = []
                for number in (tile * height + row for row in range(height)):
                    row = number.min(self.head_rows - 1)
                    query_head = kv_head * self.masking.head_sharing + row // queries
                    rows.append(_Row(query_head, row % queries, number < self.head_rows))
                yield _Tile(head * self.head_tiles + tile, self.sequence(kv_head), rows)

    def task(self, task: Value) -> None:
        code, arguments, value_dim = self.code, self.arguments, self.sizes.value_dim
        unit, share = task // arguments.shares, task % arguments.shares
        all_heads = self.masking.heads // self.masking.head_sharing
        batch_units = (all_heads + arguments.unit_heads - 1) // arguments.unit_heads
        self.batch, self.first_head = unit // batch_units, unit % batch_units * arguments.unit_heads
        self.kv_heads = (all_heads - self.first_head).min(arguments.unit_heads)

        for tile in self.tiles():
            partial = self.partials(task, tile.number)
            for number, row in enumerate(tile.rows):
                tile.sequence.q(row.head).read(row.query, partial.at(number, value_dim + _STATISTICS))
                fill(code, partial.offset(number), 1, value_dim, 0.0)
                maximum, total = self.masking.first_denominator(code, row.head)
                statistics = partial.at(number, value_dim)
                statistics[0], statistics[1] = maximum, share.equals(0).select(total, 0.0)

        # Shares take turns at the blocks. The nearest come first, since they have large weights. Before them,
        # a sparse share takes the maximum of the first keys, which is often the true one.
        blocks = (self.keys + (_KEY_BLOCK - 1)) // _KEY_BLOCK
        for back in code.range(
            share - arguments.shares * int(self.source.is_sparse), blocks, arguments.shares
        ):
            is_seed, first = back < 0, (blocks - 1 - back) * _KEY_BLOCK
            self.look_ahead(first - arguments.shares * _KEY_BLOCK)
            first = is_seed.select(0, first)
            count = (self.keys - first).min(is_seed.select(code.integer(code.lanes), _KEY_BLOCK))
            for tile in self.tiles():
                with code.when(self.read_mask(tile, first, count)):
                    partial = self.partials(task, tile.number)
                    self.score(tile.sequence.k, partial.offset(0, value_dim + _STATISTICS), first, count)
                    decays = self.raise_maxima(partial)
                    kept = Variable(code.integer(0))
                    with code.when(~is_seed):
                        kept.set(self.weigh(tile, partial))
                    self.accumulate(tile.sequence.v, partial, first, kept.get(), decays)

        finished = code.pointer(arguments.finished, I64) + unit
        with code.when(finished.take_next().equals(arguments.shares - 1)):
            finished[0] = 0
            self.write_results(unit)

    def write_results(self, unit: Value) -> None:
        tasks = unit * self.arguments.shares, (unit + 1) * self.arguments.shares
        for tile in self.tiles():
            for number, row in enumerate(tile.rows):

                def partial(task: Value, tile: _Tile = tile, number: int = number) -> Matrix:
                    return self.partials(task, tile.number).offset(number)

                with self.code.when(row.is_real):
                    merge(self.code, tasks, partial, self.result, self.sizes.value_dim)
                    tile.sequence.out(row.head).write(row.query, self.result.start)

    def look_ahead(self, first: Value) -> None:
        """Name the next block. Each key that is scored prefetches one of its rows, in the order of memory."""
        self.next_key, self.next_head = Variable(first), Variable(self.code.integer(0))
        self.ahead = self.sequence(self.first_head)

    def prefetch(self) -> None:
        for rows in (self.ahead.k,) if self.source.is_sparse else (self.ahead.k, self.ahead.v):
            rows.of_head(self.next_head.get()).prefetch(self.next_key.get())
        is_last = (self.next_head + 1).equals(self.kv_heads)
        self.next_key.set(is_last.select(self.next_key + 1, self.next_key))
        self.next_head.set(is_last.select(0, self.next_head + 1))

    def read_mask(self, tile: _Tile, first: Value, count: Value) -> Value:
        """Put what the mask adds to each score in `weights`. Returns whether it shows any key."""
        code, masking = self.code, self.masking
        is_given, largest = masking.mask.values.address > 0, Variable(code.vector(-math.inf))
        for number, row in enumerate(tile.rows):
            added, slope = self.weights.offset(number), masking.slope(code, row.head)
            source = masking.mask.row(code, masking.matrix(self.batch, row.head), row.query).view(F16) + first
            with code.either(is_given & count.equals(_KEY_BLOCK)) as (whole, otherwise):
                with whole:
                    for key in self.key_lanes:
                        added[0, key] = source.load(key, code.lanes).to(F32) * slope
                with otherwise:
                    for start in code.range(0, _KEY_BLOCK, code.lanes):
                        is_key = code.lane_numbers(start) < count.to(I32)
                        added[0, start] = is_key.select(code.vector(0.0), -math.inf)
                    for index in code.range(0, is_given.select(count, 0)):
                        added[0, index] = source[index].to(F32) * slope
            largest.set(largest.max(functools.reduce(Value.max, (added[0, key] for key in self.key_lanes))))
        return (largest > -math.inf).any()

    def score(self, keys: Rows, queries: Matrix, first: Value, count: Value) -> None:
        """Add the scores to `weights`, in units of log 2. Hidden keys stay at -inf, whatever they hold."""
        code, height = self.code, self.source.tile_rows
        pairs = code.matrix(height * code.lanes // 2, code.lanes)
        for start in code.range(0, count, code.lanes):
            for pair in code.range(0, code.lanes // 2):
                both = [(first + start + pair * 2 + i).min(self.keys - 1) for i in range(2)]
                sums = [[code.vector(-0.0)] * 2 for _ in range(height)]
                for column in range(0, self.source.dim, code.lanes):
                    parts = [keys.vector(key, column, self.source.dim) for key in both]
                    for row, line in enumerate(sums):
                        query = queries[row, column]
                        line[:] = [part.fma(query, total) for part, total in zip(parts, line, strict=True)]
                for row, line in enumerate(sums):
                    pairs[pair + row * code.lanes // 2, 0] = pair_sums(line[0], line[1], 1)
                for _ in both:
                    self.prefetch()
            for row in range(height):
                dots = lane_sums([pairs[row * code.lanes // 2 + i, 0] for i in range(code.lanes // 2)])
                added = self.weights[row, start]
                score = self.arguments.scoring.to_exponent(dots, self.source.capped) + added
                self.weights[row, start] = (added > -math.inf).select(score, -math.inf)

    def raise_maxima(self, partial: Matrix) -> list[Value]:
        """To the scores in `weights`. Returns the decay of each row's sums, and applies it to its total."""
        decays = []
        for row in range(self.source.tile_rows):
            statistics = partial.at(row, self.sizes.value_dim)
            old, scores = statistics[0], (self.weights[row, key] for key in self.key_lanes)
            statistics[0] = new = reduce(
                functools.reduce(Value.max, scores, self.code.vector(old)), Value.max
            )
            decays.append(exp2(old - new))
            statistics[1] = statistics[1] * decays[-1]
        return decays

    def weigh(self, tile: _Tile, partial: Matrix) -> Value:
        """Turn scores into weights, and list the keys that have any. Returns how many they are."""
        code, statistics = self.code, partial.offset(0, self.sizes.value_dim)
        maxima = [statistics.scalar(row, 0) for row in range(len(tile.rows))]
        cutoffs = [cutoff_of(code.pointer(self.masking.cutoffs, I64)[row.head]) for row in tile.rows]
        totals = [Variable(code.vector(0.0)) for _ in maxima]

        def is_wanted(key: Value) -> Value:
            wanted = code.vector(0.0)
            for row, (maximum, cutoff, total) in enumerate(zip(maxima, cutoffs, totals, strict=True)):
                score = self.weights[row, key]
                weights = exp2(score - maximum)
                if self.source.is_sparse:
                    weights = (score < floor_of(maximum, cutoff)).select(0.0, weights)
                self.weights[row, key], wanted = weights, wanted.max(weights)
                total.set(total + weights)
            return wanted > 0.0

        count = self.picks.find_lanes(_KEY_BLOCK, is_wanted)
        for row, total in enumerate(totals):
            statistics[row, 1] = statistics.scalar(row, 1) + reduce(total, Value.__add__)
        return count

    def accumulate(
        self, values: Rows, partial: Matrix, first: Value, count: Value, decays: list[Value]
    ) -> None:
        code, picked, width = self.code, self.picks.indices, self.source.value_dim
        if self.source.is_sparse:
            for number in code.range(0, count):
                values.prefetch(first + picked[number])
        # The sums of a step's columns fit the registers.
        step = code.lanes * (4 if len(decays) < 4 or code.lanes != 8 else 2)
        for left in range(0, width, step):
            columns = range(left, min(left + step, width), code.lanes)
            sums = {
                (row, column): Variable(partial[row, column] * decay)
                for row, decay in enumerate(decays)
                for column in columns
            }
            for number in code.range(0, count):
                key = picked[number]
                weights = [self.weights.scalar(row, key) for row in range(len(decays))]
                for column in columns:
                    part = values.vector(first + key, column, width)
                    for row, weight in enumerate(weights):
                        sums[row, column].set(part.fma(weight, sums[row, column]))
            for place, total in sums.items():
                partial[place] = total.get()
