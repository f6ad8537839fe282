"""Move rows between callers' tensors, of any strides and dtype, and padded float32 scratch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from .code import CACHE_LINE, Code, Matrix, Word
from .values import F16, F32, I8, I16, Index, Pointer, Value, Variable, byte_size
from .vector import from_bf16, padded, to_bf16

DType = Literal["float32", "bfloat16", "float16"]
RowType = DType | Literal["q8_0"]
"""Rows of ggml's Q8_0 blocks can only be read, and their strides count bytes."""
STORED_AS = {"float32": F32, "bfloat16": I16, "float16": F16, "q8_0": I8}
_Q8_BLOCK = 32
"""Signed bytes, which follow their float16 scale."""


def widened(stored: Value, dtype: RowType) -> Value:
    return from_bf16(stored) if dtype == "bfloat16" else stored.to(F32)


class Strided(NamedTuple):
    """A [batch, head, row, column] tensor. Strides count elements."""

    address: Word
    batch_stride: Word
    head_stride: Word
    row_stride: Word
    column_stride: Word
    columns: Word


@dataclass(frozen=True)
class Rows:
    """One [row, column] matrix of a caller's tensor. In scratch its rows are padded to `width`."""

    code: Code
    tensor: Strided
    start: Pointer
    dtype: RowType
    width: int

    @staticmethod
    def of(code: Code, tensor: Strided, dtype: RowType, width: int, batch: Index, head: Index) -> Rows:
        start = code.pointer(tensor.address, STORED_AS[dtype]) + batch * tensor.batch_stride
        return Rows(code, tensor, start + head * tensor.head_stride, dtype, width)

    def _row(self, row: Index) -> Pointer:
        offset: Value = row * self.tensor.row_stride
        return self.start + offset

    def _is_dense(self) -> Value:
        dense: Value = self.tensor.column_stride.equals(1) & self.tensor.columns.equals(self.width)
        return dense

    def of_head(self, later: Index) -> Rows:
        """The matrix of a head that many further on."""
        return replace(self, start=self.start + later * self.tensor.head_stride)

    def vector(self, row: Index, column: int, columns: int) -> Value:
        """A float32 vector of a contiguous row of `columns` elements, with zeros past its end."""
        lanes, source = self.code.lanes, self._row(row)
        if self.dtype != "q8_0":
            return padded(widened(source.load(column, min(lanes, columns - column)), self.dtype), lanes)
        block = source + column // _Q8_BLOCK * (2 + _Q8_BLOCK)
        scale = block.view(F16)[0].splat(lanes).to(F32)
        return block.load(2 + column % _Q8_BLOCK, lanes).convert("sitofp", F32) * scale

    def read(self, row: Index, into: Pointer) -> None:
        """Copy a row, padded with zeros. It becomes float32 unless `into` holds the stored type."""
        code, source = self.code, self._row(row)
        if self.dtype == "q8_0":
            columns = range(0, self.width, code.lanes)
            for first, part in [(first, self.vector(row, first, self.width)) for first in columns]:
                into[first] = part
            return

        def convert(x: Value) -> Value:
            return x if into.element == x.element else widened(x, self.dtype)

        with code.either(self._is_dense()) as (dense, general):
            with dense:
                for offset in range(0, self.width, code.lanes):
                    into[offset] = convert(source.load(offset, code.lanes))
            with general:
                self.clear(into)
                whole = self._whole_vectors()
                for column in code.range(0, whole, code.lanes):
                    into[column] = convert(source.load(column, code.lanes))
                for column in code.range(whole, self.tensor.columns):
                    into[column] = convert(source[column * self.tensor.column_stride])

    def write(self, row: Index, source: Pointer) -> None:
        code, into = self.code, self._row(row)

        def convert(x: Value) -> Value:
            return to_bf16(x) if self.dtype == "bfloat16" else x.to(into.element)

        whole = self._whole_vectors()
        for column in code.range(0, whole, code.lanes):
            into[column] = convert(source.load(column, code.lanes))
        for column in code.range(whole, self.tensor.columns):
            into[column * self.tensor.column_stride] = convert(source[column])

    def _whole_vectors(self) -> Value:
        lanes = self.code.lanes
        whole: Value = self.tensor.column_stride.equals(1).select(self.tensor.columns // lanes * lanes, 0)
        return whole

    def clear(self, into: Pointer) -> None:
        zeros = Value(self.code.builder, into.element(0)).splat(self.code.lanes)
        for offset in range(0, self.width, self.code.lanes):
            into[offset] = zeros

    def read_block(self, first: Index, count: Index, into: Matrix, rows: Index) -> None:
        """Copy `count` rows, and make the others up to `rows` zero."""
        for row in self.code.range(0, count):
            self.read(first + row, into.at(row))
        for row in self.code.range(count, rows):
            self.clear(into.at(row))

    def write_block(self, first: Index, count: Index, source: Matrix) -> None:
        for row in self.code.range(0, count):
            self.write(first + row, source.at(row))

    def prefetch(self, row: Index) -> None:
        start = self._row(row)
        size = self.width // _Q8_BLOCK * (2 + _Q8_BLOCK) if self.dtype == "q8_0" else self.width
        for offset in range(0, size, CACHE_LINE // byte_size(start.element)):
            (start + offset).prefetch()


class Lookahead:
    """Prefetches a range of rows a few at a time, so that memory works while the microkernel does."""

    def __init__(self, code: Code, tensors: list[Rows], first: Index, stop: Index) -> None:
        self._code = code
        self._tensors = tensors
        self._next = Variable(code.integer(first))
        self._stop = stop

    def advance(self, rows: int = 1) -> None:
        with self._code.when(self._next < self._stop):
            for tensor in self._tensors:
                for row in range(rows):
                    tensor.prefetch(self._next + row)
            self._next.set(self._next + rows)
