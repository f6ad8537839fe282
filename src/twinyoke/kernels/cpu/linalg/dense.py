"""Triangular solves, Cholesky factors and copies of tiles, in float32 and float64, each on one thread."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..codegen.code import Code, Matrix, Word, round_up
from ..codegen.values import F64, I64, Precision, Value
from ..matmul.microkernel import microkernel
from ..matmul.packing import View, by_rows, clear, copy, pack

MAX_TRIANGLE = 256


class _Triangle:
    """A lower triangle L in scratch, and a panel that holds rows of x as its columns.

    Substitution is then the same in every lane. It divides by the diagonal and inverts nothing, which
    keeps it backward stable.
    """

    def __init__(self, code: Code, x: Matrix) -> None:
        self.code, self.x = code, x
        self.height, self.vectors = code.target.tile_rows, code.target.tile_vectors
        self.width = self.vectors * x.lanes
        side = round_up(MAX_TRIANGLE + self.height + self.width, code.lanes)
        self.lower = code.matrix(side, side, x.start.element, skew=True)
        self.panel = code.matrix(side, self.width, x.start.element)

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
            corner, unknowns = self.lower.offset(first, first), self.panel.offset(first)
            for i in range(height):
                for j in range(self.vectors):
                    solved = (unknowns[i, j * lanes] - sums[i][j]) / corner.scalar(i, i)
                    unknowns[i, j * lanes] = solved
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

    def emit(self, code: Code) -> None:
        args = code.arguments(SolveArguments)
        x, source = (view.matrix(code, self.precision) for view in args[:2])
        x, size = by_rows(x), args.size
        work = _Triangle(code, x)
        padded = round_up(size, work.height)
        for top in code.range(0, size, x.lanes):
            rows = (size - top).min(x.lanes)
            copy(code, source.offset(top), work.lower.offset(top), rows, top + rows)
        clear(code, work.lower, (size, padded), padded)
        for row in code.range((args.unit > 0).select(0, size), padded):
            work.lower.at(row, row)[0] = 1.0
        for top in code.range(0, args.rows, work.width):
            rows = (args.rows - top).min(work.width)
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

    def emit(self, code: Code) -> None:
        args = code.arguments(FactorArguments)
        a, failure = by_rows(args.a.matrix(code, self.precision)), code.pointer(args.failure, I64)
        work = _Triangle(code, a)
        panel, width, height = work.panel, work.width, math.gcd(work.height, work.width)
        columns = range(0, width, a.lanes)
        for top in code.range(0, args.size, width):
            rows = (args.size - top).min(width)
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
    """Only the first (i + 1) * slope columns of row i are copied."""
    scale: Word
    """The bits of a float64."""


@dataclass(frozen=True)
class Copy:
    """into = scale * source, through blocks in L1, so that transposing costs little. Rows of `into` are
    contiguous."""

    source: Precision
    into: Precision

    def emit(self, code: Code) -> None:
        args = code.arguments(CopyArguments)
        into, source = by_rows(args.into.matrix(code, self.into)), args.source.matrix(code, self.source)
        side, lanes, element = 64, source.lanes, into.start.element
        block = code.matrix(side, side, source.start.element, skew=True)
        scale = args.scale.bits_as(F64).to(source.start.element)
        across = args.source.row_stride.max(args.source.column_stride)
        for top in code.range(0, args.rows, side):
            rows = (args.rows - top).min(side)
            for left in code.range(0, ((top + rows) * args.slope).min(args.columns), side):
                copy(code, source.offset(top, left), block, rows, (args.columns - left).min(side))
                for row in code.range(0, rows):
                    count = (((top + row + 1) * args.slope).min(args.columns) - left).min(side).max(0)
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
