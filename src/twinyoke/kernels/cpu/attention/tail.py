"""Tails in one pass: the linear kernel with each head's own learned features, on keys that arrive late.

The output and its lse hold a window's result, and each row is blended with the tail's by their denominators.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ..codegen.code import Code, Matrix, Word
from ..codegen.rows import Rows
from ..codegen.values import F32, I64, Index, Pointer, Value, Variable
from ..codegen.vector import exp2
from . import linear
from .operands import FLOOR, Operands, Sequence, Sizes, lse_of, per_query


class Arguments(NamedTuple):
    """These follow the linear kernel's arguments. There each head is a group, with projections of its own."""

    delays: Word
    """The address of each group's int64 (window size, sinks). With a size of 0 the window is ignored."""
    biases: Word
    """The address of float32 [group, queries' or keys', features]; -inf for those that are only padding."""


@dataclass(frozen=True)
class Tail:
    sizes: Sizes
    features: int
    recurrent: bool

    def emit(self, code: Code) -> None:
        source = linear.Linear(self.sizes, self.features, "favor", self.recurrent)
        emitter = linear.emitter_for(code, source)
        arguments, shared = code.arguments(Arguments), emitter.arguments
        for task in code.tasks():
            unit = task // shared.work.segments
            group, size = unit % shared.groups, self.features * self.sizes.dim
            biases = Matrix(code.pointer(arguments.biases, F32), self.features, code.lanes).offset(2 * group)
            features = emitter.projections_at(group * size, biases, biases.offset(1))
            delay = code.pointer(arguments.delays, I64) + 2 * group
            place = unit // shared.groups, emitter.head(group, 1)
            emitter.task(task, features, _Late(code, shared.operands, self.sizes, *place, delay))


class _Late(Sequence):
    """Key j is the token that leaves the window at step j. Sinks never leave."""

    def __init__(
        self, code: Code, operands: Operands, sizes: Sizes, batch: Value, kv_head: Value, delay: Pointer
    ) -> None:
        super().__init__(code, operands, sizes, batch, kv_head)
        self._on_time, self._lag = Sequence(code, operands, sizes, batch, kv_head), delay[0]
        self._first_key = self._on_time.after_real_keys(delay[1])
        self.k, self.v = (
            replace(rows, start=rows.start + -self._lag * rows.tensor.row_stride) for rows in (self.k, self.v)
        )
        self._shares = code.matrix(2, code.target.tile_columns)
        self._first_query = Variable(code.integer(0))
        self._window = code.matrix(1, sizes.value_dim)

    def is_real(self, key: Index) -> Value:
        real = Variable(key - self._lag >= self._first_key)
        with self.code.when(real):
            real.set(self._on_time.is_real(key - self._lag))
        return real.get()

    def out(self, head: Value) -> Rows:
        rows = super().out(head)
        return _Blended(rows.code, rows.tensor, rows.start, rows.dtype, rows.width, self)

    def write_lse(self, head: Value, first: Value, count: Value, maxima: Matrix, totals: Matrix) -> None:
        code = self.code
        self._first_query.set(first)
        lse = per_query(code, self.operands.lse, self.batch, head)
        for query in code.range(0, count):
            self._shares.start[query] = lse[first + query]
        for column in range(0, code.target.tile_columns, code.lanes):
            self._share(column, self._shares[0, column], lse_of(maxima[0, column], totals[0, column]))

    def write_query_lse(self, head: Value, query: Value, maximum: Value, total: Value) -> None:
        self._first_query.set(query)
        window = per_query(self.code, self.operands.lse, self.batch, head)[query]
        self._share(0, window.splat(self.code.lanes), lse_of(maximum, total).splat(self.code.lanes))

    def _share(self, column: int, window: Value, tail: Value) -> None:
        window, tail = ((lse > -FLOOR).select(FLOOR / 2, lse) for lse in (window, tail))
        odds = exp2((window - tail).min(100.0)) * (self._lag > 0).select(self.code.real(1.0), 0.0)
        self._shares[0, column], self._shares[1, column] = odds / (odds + 1.0), 1.0 / (odds + 1.0)

    def blend(self, rows: Rows, row: Index, tail: Pointer) -> None:
        """Replace `tail` by its weighted mean with the window's result, which `rows` holds."""
        rows.read(row, self._window.start)
        kept, added = (self._shares.scalar(side, row - self._first_query) for side in range(2))
        for column in range(0, rows.width, self.code.lanes):
            tail[column] = self._window[0, column].fma(kept, tail.load(column, self.code.lanes) * added)


@dataclass(frozen=True)
class _Blended(Rows):
    sequence: _Late

    def write(self, row: Index, source: Pointer) -> None:
        self.sequence.blend(self, row, source)
        super().write(row, source)
