"""What the attention kernels share: their tensors, the key mask, and moving tiles in and out."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..codegen.code import Code, Matrix, Word, round_up
from ..codegen.elementary import log
from ..codegen.rows import Rows, RowType, Strided
from ..codegen.values import I8, Index, Pointer, Value, Variable
from ..codegen.vector import LOG2_E, reciprocal_or_zero, store_rows, transpose

FLOOR = -3e38
"""The maximum of no scores. It is finite, so that a masked score minus it is -inf and not NaN."""
ABSENT = Strided(0, 0, 0, 0, 0, 0)


class Operands(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
    out: Strided
    queries: Word
    keys: Word
    mask: Word = 0
    """The address of [batch, keys] bytes that are 1 for real tokens, or 0 if all are real."""
    mask_batch_stride: Word = 0
    mask_key_stride: Word = 0
    lse: Strided = ABSENT
    """float32 [batch, head, query], unless its address is 0: log2 of the sum of each query's weights."""


def per_query(code: Code, tensor: Strided, batch: Value, head: Value) -> Pointer:
    return Rows.of(code, tensor, "float32", 1, batch, head).start


def lse_of(maximum: Value, total: Value) -> Value:
    """A query that saw no key gets +inf, which leaves it no weights."""
    return total.equals(0.0).select(math.inf, log(total).fma(LOG2_E, maximum))


@dataclass(frozen=True)
class Sizes:
    """Head sizes rounded up to a multiple of 16, so that near sizes share a kernel."""

    dtype: RowType
    dim: int
    value_dim: int

    @staticmethod
    def padded(size: int) -> int:
        return int(round_up(size, 16))


class Sequence:
    """One row of the batch, and one of its key/value heads."""

    def __init__(self, code: Code, operands: Operands, sizes: Sizes, batch: Value, kv_head: Value) -> None:
        self.code, self.operands, self.sizes, self.batch = code, operands, sizes, batch
        self.query_dtype = sizes.dtype
        self.k = Rows.of(code, operands.k, sizes.dtype, sizes.dim, batch, kv_head)
        self.v = Rows.of(code, operands.v, sizes.dtype, sizes.value_dim, batch, kv_head)

    def q(self, head: Value) -> Rows:
        return Rows.of(self.code, self.operands.q, self.query_dtype, self.sizes.dim, self.batch, head)

    def out(self, head: Value) -> Rows:
        return Rows.of(self.code, self.operands.out, self.query_dtype, self.sizes.value_dim, self.batch, head)

    def write_lse(self, head: Value, first: Value, count: Value, maxima: Matrix, totals: Matrix) -> None:
        """Store the lse of a tile of queries, whose denominators are totals * 2^maxima."""
        code = self.code
        with code.when(self.operands.lse.address > 0):
            for column in range(0, code.target.tile_columns, code.lanes):
                maxima[0, column] = lse_of(maxima[0, column], totals[0, column])
            lse = per_query(code, self.operands.lse, self.batch, head)
            for query in code.range(0, count):
                lse[first + query] = maxima.scalar(0, query)

    def write_query_lse(self, head: Value, query: Value, maximum: Value, total: Value) -> None:
        with self.code.when(self.operands.lse.address > 0):
            per_query(self.code, self.operands.lse, self.batch, head)[query] = lse_of(maximum, total)

    def is_real(self, key: Index) -> Value:
        operands = self.operands
        real = Variable(operands.mask.equals(0))
        with self.code.when(~real):
            row = self.code.pointer(operands.mask, I8) + self.batch * operands.mask_batch_stride
            real.set(~row[key * operands.mask_key_stride].equals(0))
        return real.get()

    def after_real_keys(self, count: Index) -> Value:
        """The position that follows the first `count` real keys; past the last key if there are fewer."""
        key, found = Variable(self.code.integer(0)), Variable(self.code.integer(0))
        for _ in self.code.repeat_while(lambda: (found < count) & (key < self.operands.keys)):
            found.set(self.is_real(key).select(found + 1, found))
            key.set(key + 1)
        return (found < count).select(self.operands.keys + 1, key)

    def read_keys(
        self, first: Value, count: Value, rows: Index, k: Matrix, v: Matrix | None, real: Pointer
    ) -> Value:
        """Copy keys, and any values, to scratch, and return whether all `count` are real.

        Masked rows, and those from `count` to `rows`, become zeros, so whatever padding holds is never
        used. `real` gets 1.0 or 0.0 for each row.
        """
        code, copies = self.code, [(self.k, k), (self.v, v)] if v else [(self.k, k)]
        all_real = Variable(count >= 0)
        for row in code.range(0, rows):
            present = Variable(row < count)
            with code.when(present):
                present.set(self.is_real(first + row))
                all_real.set(all_real & present)
            real[row] = present.select(code.real(1.0), 0.0)
            with code.either(present) as (then, otherwise):
                with then:
                    for source, into in copies:
                        source.read(first + row, into.at(row))
                with otherwise:
                    for source, into in copies:
                        source.clear(into.at(row))
        return all_real.get()


class TileMover:
    """Tiles hold one query in each lane, so they are transposed on their way in and out."""

    def __init__(self, code: Code, sizes: Sizes) -> None:
        self._code = code
        self._width = code.target.tile_columns
        self._staging = code.matrix(self._width, max(sizes.dim, sizes.value_dim))

    def read(
        self, q: Rows, first: Value, count: Value, store: Callable[[Index, Index, list[Value]], None]
    ) -> None:
        q.read_block(first, count, self._staging, self._width)
        transpose(self._code, self._staging, self._width, q.width, store)

    def write(self, out: Rows, first: Value, count: Value, sums: Matrix, totals: Matrix) -> None:
        """Write sums / totals, and zeros for a query that saw no key. Overwrites `totals`."""
        code = self._code
        for column in range(0, self._width, code.lanes):
            totals[0, column] = reciprocal_or_zero(totals[0, column])

        def store(row: Index, column: Index, block: list[Value]) -> None:
            scaled = [vector * totals.scalar(0, row + i) for i, vector in enumerate(block)]
            store_rows(self._staging)(row, column, scaled)

        transpose(code, sums, out.width, self._width, store)
        out.write_block(first, count, self._staging)
