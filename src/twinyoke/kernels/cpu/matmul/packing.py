"""Copy a matrix of any strides into scratch, in the order that the microkernel reads."""

from collections.abc import Callable
from typing import NamedTuple

from ..codegen.code import Code, Matrix, Word
from ..codegen.values import ELEMENTS, Index, Precision, Value, Variable
from ..codegen.vector import store_rows, transpose, transposed


class View(NamedTuple):
    """A caller's matrix. Strides count elements, and may be negative."""

    address: Word
    row_stride: Word
    column_stride: Word

    def matrix(self, code: Code, precision: Precision) -> Matrix:
        element = ELEMENTS[precision]
        start = code.pointer(self.address, element)
        return Matrix(start, self.row_stride, code.lanes_of(element), self.column_stride)


def by_rows(matrix: Matrix) -> Matrix:
    """The same matrix with a constant column stride of 1. Its rows must be contiguous."""
    return Matrix(matrix.start, matrix.row_stride, matrix.lanes)


def copy(code: Code, source: Matrix, into: Matrix, rows: Value, columns: Value) -> None:
    """Rows of `into` are contiguous. It moves whole vectors if the rows or columns of `source` are too."""
    lanes = into.lanes
    done_rows, done_columns = Variable(code.integer(0)), Variable(columns // lanes * lanes)
    with code.either(code.integer(source.column_stride).equals(1)) as (straight, otherwise):
        with straight:
            done_rows.set(rows)
            for row in code.range(0, rows):
                for column in code.range(0, done_columns, lanes):
                    into[row, column] = by_rows(source)[row, column]
        with otherwise, code.when(code.integer(source.row_stride).equals(1)):
            done_rows.set(rows // lanes * lanes)
            transpose(code, by_rows(source.T), done_columns, done_rows, store_rows(into))
    for row in code.range((done_columns < columns).select(0, done_rows), rows):
        for column in code.range((row < done_rows).select(done_columns, 0), columns):
            into[row, column] = source.scalar(row, column)


def clear(code: Code, matrix: Matrix, rows: tuple[Index, Index], columns: Index) -> None:
    """Zero the rows from rows[0] up to rows[1], in whole vectors."""
    zeros = Value(code.builder, matrix.start.element(0.0)).splat(matrix.lanes)
    for row in code.range(*rows):
        for column in code.range(0, columns, matrix.lanes):
            matrix[row, column] = zeros


def pack(
    code: Code,
    source: Matrix,
    panel: Matrix,
    rows: Value,
    depth: Index,
    convert: Callable[[Value], Value] = lambda stored: stored,
) -> None:
    """panel[k, i] = convert(source[i, k]). It moves vectors if rows or columns of `source` are contiguous.

    Columns of the panel past `rows` repeat the last, since leftover bits can be slow to multiply.
    """
    lanes, width, last = panel.lanes, panel.row_stride, rows - 1
    done, by_columns = Variable(code.integer(0)), code.integer(source.row_stride).equals(1)
    with code.either(code.integer(source.column_stride).equals(1)) as (contiguous, otherwise):
        with contiguous:
            done.set(depth // lanes * lanes)
            for left in code.range(0, width, lanes):
                starts = [source.at(last.min(left + lane)) for lane in range(lanes)]
                for k in code.range(0, done, lanes):
                    store_rows(panel)(k, left, transposed([convert(row.load(k, lanes)) for row in starts]))
        with otherwise, code.when(by_columns & rows.equals(width)):
            done.set(depth)
            for k in code.range(0, depth):
                for i in code.range(0, width, lanes):
                    panel[k, i] = convert(by_rows(source.T)[k, i])
    whole = rows // lanes * lanes
    in_vectors = by_columns.select(whole, 0)
    for k in code.range(done.get(), depth):
        for i in code.range(0, in_vectors, lanes):
            panel[k, i] = convert(by_rows(source.T)[k, i])
        for i in code.range(whole, width, lanes):
            panel[k, i] = convert(source.scalar(last, k)).splat(lanes)
        for i in code.range(in_vectors, rows):
            panel[k, i] = convert(source.scalar(i, k))
