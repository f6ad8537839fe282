"""Dense linear algebra on the microkernel, in float32 and float64. Each launch is for one thread."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..codegen.code import CACHE_LINE, Code, Matrix, Word, round_up
from ..codegen.values import F32, F64, I64, Index, Value, Variable, byte_size
from ..codegen.vector import store_rows, transpose
from ..matmul.microkernel import microkernel

Precision = Literal["float32", "float64"]
ELEMENTS = {"float32": F32, "float64": F64}

MAX_TRIANGLE = 256
_BLOCK_COLUMNS = 512
_BLOCK_DEPTH_BYTES = 1024
"""With the columns, this makes a packed block of 512 KB for L2, and a strip of 8 KB or less for L1."""


class View(NamedTuple):
    """A caller's matrix. Steps count elements, and may be negative."""

    address: Word
    row_stride: Word
    column_stride: Word


def open_view(code: Code, view: View, precision: Precision) -> Matrix:
    element = ELEMENTS[precision]
    return Matrix(
        code.pointer(view.address, element), view.row_stride, code.lanes_of(element), view.column_stride
    )


def by_rows(matrix: Matrix) -> Matrix:
    """The same, for a matrix whose rows are known to be contiguous."""
    return Matrix(matrix.start, matrix.row_stride, matrix.lanes)


def copy(code: Code, source: Matrix, into: Matrix, rows: Value, columns: Value) -> None:
    """Rows of `into` are contiguous. It is by vectors if rows or columns of `source` are too."""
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
    zeros = Value(code.builder, matrix.start.element(0.0)).splat(matrix.lanes)
    for row in code.range(*rows):
        for column in code.range(0, columns, matrix.lanes):
            matrix[row, column] = zeros


def pack(code: Code, source: Matrix, panel: Matrix, rows: Value, depth: Value) -> None:
    """Make rows of `source` the columns of a panel as wide as the register tile, padded with zeros."""
    with code.when(rows < panel.row_stride):
        clear(code, panel, (0, depth), panel.row_stride)
    copy(code, source.T, panel, depth, rows)


def subtract_tile(
    code: Code,
    corner: Matrix,
    sums: list[list[Value]],
    edge: Matrix,
    rows: tuple[Index, Index],
    columns: tuple[Index, Callable[[Index], Value]],
) -> None:
    """In these rows and columns only. Where the columns end may depend on the row."""
    places = [(i, j * corner.lanes, total) for i, own in enumerate(sums) for j, total in enumerate(own)]
    has_rows = (code.integer(rows[1]) - rows[0]).equals(len(sums))
    has_columns = (columns[1](0) - columns[0]).equals(len(sums[0]) * corner.lanes)
    with code.either(has_rows & has_columns) as (whole, partial):
        with whole:
            for i, j, total in places:
                corner[i, j] = corner[i, j] - total
        with partial:
            for i, j, total in places:
                edge[i, j] = total
            for row in code.range(*rows):
                for column in code.range(columns[0], columns[1](row)):
                    corner[row, column] = corner.scalar(row, column) - edge.scalar(row, column)


class UpdateArguments(NamedTuple):
    c: View
    a: View
    b: View
    rows: Word
    columns: Word
    depth: Word
    slope: Word
    """Row i of c changes in its first (i + 1) * slope columns only: 1 gives the lower triangle."""


@dataclass(frozen=True)
class Update:
    """c -= a b^T. Rows of c are contiguous; a and b have any strides."""

    precision: Precision

    def __str__(self) -> str:
        return f"matrix products ({self.precision})"

    def emit(self, code: Code) -> None:
        given = code.arguments(UpdateArguments)
        c, a, b = (open_view(code, view, self.precision) for view in given[:3])
        element = c.start.element
        height, width = code.target.tile_rows, code.target.tile_vectors * c.lanes
        most_depth = _BLOCK_DEPTH_BYTES // byte_size(element)
        panels = code.matrix(_BLOCK_COLUMNS // width * most_depth, width, element)
        strip = code.matrix(height, most_depth, element, skew=True)
        edge = code.matrix(height, width, element)
        line = CACHE_LINE // byte_size(element)

        def tile(top: Value, rows: Value, left: Value, panel: Matrix, depth: Value) -> None:
            corner = by_rows(c).offset(top, left)
            for i in range(height):
                for j in (*range(0, width, line), width - 1):
                    corner.at(i, j).prefetch()
            sums = microkernel(code, strip, panel, height, code.target.tile_vectors, depth)

            def columns_of(row: Index) -> Value:
                count: Value = ((top + row + 1) * given.slope).min(given.columns) - left
                return count.min(width)

            subtract_tile(code, corner, sums, edge, (0, rows), (0, columns_of))

        # Equal parts, because a shallow last part would move all of c for little arithmetic.
        parts = (given.depth + (most_depth - 1)) // most_depth
        part = round_up((given.depth + parts - 1) // parts, c.lanes)
        for first in code.range(0, given.depth, part):
            depth = (given.depth - first).min(part)
            for block in code.range(0, given.columns, _BLOCK_COLUMNS):
                stop = (block + _BLOCK_COLUMNS).min(given.columns)

                def panel_at(left: Value) -> Matrix:
                    return panels.offset((left - block) // width * depth)

                for left in code.range(block, stop, width):
                    pack(code, b.offset(left, first), panel_at(left), (stop - left).min(width), depth)
                for top in code.range(block // given.slope, given.rows, height):
                    rows = (given.rows - top).min(height)
                    copy(code, a.offset(top, first), strip, rows, depth)
                    clear(code, strip, (rows, height), depth)
                    # Each tile fetches its share of the next strip.
                    ahead, share = Variable(code.integer(0)), most_depth * width // _BLOCK_COLUMNS
                    for left in code.range(block, stop.min((top + height) * given.slope), width):
                        following = by_rows(a).offset(top + height, first + ahead)
                        for i in range(height):
                            for j in range(0, share, line):
                                following.at(i, j).prefetch()
                        ahead.set(ahead + share)
                        tile(top, rows, left, panel_at(left), depth)


class _Triangle:
    """A lower triangle L in scratch, and a panel that holds rows of x as its columns.

    Substitution is then the same in every lane. It divides by the diagonal and inverts nothing, which
    keeps it backward stable.
    """

    def __init__(self, code: Code, x: Matrix) -> None:
        self.code, self.x = code, x
        self.height, self.vectors = code.target.tile_rows, code.target.tile_vectors
        self.width = self.vectors * x.lanes
        most = round_up(MAX_TRIANGLE + self.height + self.width, code.lanes)
        self.lower = code.matrix(most, most, x.start.element, skew=True)
        self.panel = code.matrix(most, self.width, x.start.element)

    def products(self, first: Value, depth: Value, rows: int) -> list[list[Value]]:
        """L[first:first + rows, :depth] @ panel[:depth]"""
        return microkernel(self.code, self.lower.offset(first), self.panel, rows, self.vectors, depth)

    def substitute(self, top: Value, size: Value, height: int) -> None:
        """panel[:size] = L^-1 panel[:size], in blocks of `height` rows. The panel came from x[top:]."""
        lanes = self.x.lanes
        for first in self.code.range(0, size, height):
            for i in range(self.width):
                self.x.at(top + self.width + i, first).prefetch()
            sums = self.products(first, first, height)
            corner, own = self.lower.offset(first, first), self.panel.offset(first)
            for i in range(height):
                for j in range(self.vectors):
                    solved = (own[i, j * lanes] - sums[i][j]) / corner.scalar(i, i)
                    own[i, j * lanes] = solved
                    for later in range(i + 1, height):
                        sums[later][j] = solved.fma(corner.scalar(later, i), sums[later][j])


class SolveArguments(NamedTuple):
    x: View
    triangle: View
    rows: Word
    size: Word
    unit: Word
    """Whether to take the diagonal as ones."""


@dataclass(frozen=True)
class Solve:
    """x = x L^-T for a lower triangle of at most MAX_TRIANGLE. Rows of x are contiguous."""

    precision: Precision

    def __str__(self) -> str:
        return f"triangular solves ({self.precision})"

    def emit(self, code: Code) -> None:
        given = code.arguments(SolveArguments)
        x, source = (open_view(code, view, self.precision) for view in given[:2])
        x, size = by_rows(x), given.size
        work = _Triangle(code, x)
        padded = round_up(size, work.height)
        for top in code.range(0, size, x.lanes):
            rows = (size - top).min(x.lanes)
            copy(code, source.offset(top), work.lower.offset(top), rows, top + rows)
        clear(code, work.lower, (size, padded), padded)
        for row in code.range((given.unit > 0).select(0, size), padded):
            work.lower.at(row, row)[0] = 1.0
        for top in code.range(0, given.rows, work.width):
            rows = (given.rows - top).min(work.width)
            pack(code, x.offset(top), work.panel, rows, size)
            clear(code, work.panel, (size, padded), work.width)
            work.substitute(top, padded, work.height)
            copy(code, work.panel.T, x.offset(top), rows, size)


class FactorArguments(NamedTuple):
    a: View
    size: Word
    failure: Word
    """The address of an int64 zero, which becomes the order of the first minor that is not positive."""


@dataclass(frozen=True)
class Factor:
    """Cholesky of a lower triangle of at most MAX_TRIANGLE, with contiguous rows, a panel of rows at a time.

    Each lane is a row, and lanes never mix. So what lies above the diagonal is loaded, but has no effect.
    """

    precision: Precision

    def __str__(self) -> str:
        return f"Cholesky factors ({self.precision})"

    def emit(self, code: Code) -> None:
        given = code.arguments(FactorArguments)
        a, failure = by_rows(open_view(code, given.a, self.precision)), code.pointer(given.failure, I64)
        work = _Triangle(code, a)
        panel, width, height = work.panel, work.width, math.gcd(work.height, work.width)
        columns = range(0, width, a.lanes)
        for top in code.range(0, given.size, width):
            rows = (given.size - top).min(width)
            pack(code, a.offset(top), panel, rows, top + rows)
            clear(code, panel, (top + rows, top + width), width)
            work.substitute(top, top, height)
            copy(code, panel.T, work.lower.offset(top), code.integer(width), top)
            for first in code.range(top, top + rows, height):
                for i, sums in enumerate(work.products(first, top, height)):
                    for column, total in zip(columns, sums, strict=True):
                        panel[first + i, column] = panel[first + i, column] - total

            block = panel.offset(top)
            for j in code.range(0, rows):
                pivot = block.scalar(j, j)
                with code.when(~(pivot > 0.0) & failure[0].equals(0)):
                    failure[0] = top + j + 1
                root = pivot.sqrt()
                line = [block[j, column] / root for column in columns]
                for column, vector in zip(columns, line, strict=True):
                    block[j, column] = vector
                for later in code.range(j + 1, rows):
                    factor = 0.0 - block.scalar(j, later)
                    for column, vector in zip(columns, line, strict=True):
                        block[later, column] = vector.fma(factor, block[later, column])
                block[j, j] = root

            for row in code.range(0, rows):
                for j in code.range(0, row + 1):
                    work.lower[top + row, top + j] = block.scalar(j, row)
                copy(code, work.lower.offset(top + row), a.offset(top + row), code.integer(1), top + row + 1)


class CopyArguments(NamedTuple):
    into: View
    source: View
    rows: Word
    columns: Word
    slope: Word
    """As for Update."""
    scale: Word
    """The bits of a float64."""


@dataclass(frozen=True)
class Copy:
    """into = scale * source, through blocks in L1, so that transposing costs little. Rows of `into` are
    contiguous."""

    source: Precision
    into: Precision

    def __str__(self) -> str:
        return f"copies ({self.source} to {self.into})"

    def emit(self, code: Code) -> None:
        given = code.arguments(CopyArguments)
        into, source = (
            by_rows(open_view(code, given.into, self.into)),
            open_view(code, given.source, self.source),
        )
        side, lanes, element = 64, source.lanes, into.start.element
        block = code.matrix(side, side, source.start.element, skew=True)
        scale = given.scale.bits_as(F64).to(source.start.element)
        across = given.source.row_stride.max(given.source.column_stride)
        for top in code.range(0, given.rows, side):
            rows = (given.rows - top).min(side)
            for left in code.range(0, ((top + rows) * given.slope).min(given.columns), side):
                copy(code, source.offset(top, left), block, rows, (given.columns - left).min(side))
                for row in code.range(0, rows):
                    count = (((top + row + 1) * given.slope).min(given.columns) - left).min(side).max(0)
                    whole, out = count // lanes * lanes, into.at(top + row, left)
                    # One line of the next block, along whichever way the source is contiguous.
                    following = source.at(top, left + side) + row * across
                    for j in range(0, side, lanes):
                        (following + j).prefetch()
                        (out + side + j).prefetch()
                    for column in code.range(0, whole, lanes):
                        out[column] = (block[row, column] * scale).to(element)
                    for column in code.range(whole, count):
                        out[column] = (block.scalar(row, column) * scale).to(element)
