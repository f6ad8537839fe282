"""c -= a b^T on one thread, in float32 and float64: the products of dense linear algebra.

Rows of c are contiguous. `Update` takes any shape; `Narrow` and `Short` are for a thin c, where each entry of
the large operand is used too few times to repay copying it. Their figures were measured in float64, on one
core of a 2.0 GHz Skylake Xeon.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..codegen.code import CACHE_LINE, Code, Matrix, Word
from ..codegen.values import Index, Precision, Value, Variable, byte_size
from .blocking import by_place, chunk_size, prefetch_tile
from .microkernel import microkernel
from .packing import View, by_rows, clear, copy, pack

MAX_THIN_SIDE = 192
MIN_LONG_SIDE = 32
"""No less than any register tile: a thin product moves its last tile back, to end at the edge."""
_BLOCK_COLUMNS, _BLOCK_DEPTH_BYTES = 512, 1024
"""`Update` packs a block of 512 KB for L2, and a strip of 8 KB or less for L1."""
_NARROW_PACKED_BYTES = 384 << 10
_SHORT_DEPTH, _SHORT_PANELS = 64, 32


class Arguments(NamedTuple):
    c: View
    a: View
    b: View
    rows: Word
    columns: Word
    depth: Word
    slope: Word
    """`Update` changes only the first (i + 1) * slope columns of row i: 1 gives the lower triangle."""


def _operands(code: Code, precision: Precision) -> tuple[Arguments, Matrix, Matrix, Matrix]:
    args = code.arguments(Arguments)
    c, a, b = (view.matrix(code, precision) for view in args[:3])
    return args, by_rows(c), a, b


def _subtract_tile(
    code: Code,
    corner: Matrix,
    sums: list[list[Value]],
    edge: Matrix,
    rows: tuple[Index, Index],
    columns: tuple[Index, Callable[[Index], Value]],
) -> None:
    """corner -= sums, in these (start, stop) ranges only. Where the columns stop may depend on the row.

    A partial tile goes through the scratch matrix `edge`.
    """
    totals = by_place(sums, corner.lanes)
    has_rows = (code.integer(rows[1]) - rows[0]).equals(len(sums))
    has_columns = (columns[1](0) - columns[0]).equals(len(sums[0]) * corner.lanes)
    with code.either(has_rows & has_columns) as (whole, partial):
        with whole:
            for place, total in totals.items():
                corner[place] = corner[place] - total
        with partial:
            for place, total in totals.items():
                edge[place] = total
            for row in code.range(*rows):
                for column in code.range(columns[0], columns[1](row)):
                    corner[row, column] = corner.scalar(row, column) - edge.scalar(row, column)


@dataclass(frozen=True)
class Update:
    """Packs both operands, so a and b may have any strides. It alone can update only a triangle."""

    precision: Precision

    def emit(self, code: Code) -> None:
        args, c, a, b = _operands(code, self.precision)
        element = c.start.element
        height, width = code.target.tile_rows, code.target.tile_vectors * c.lanes
        max_depth, line = _BLOCK_DEPTH_BYTES // byte_size(element), CACHE_LINE // byte_size(element)
        panels = code.matrix(_BLOCK_COLUMNS // width * max_depth, width, element)
        strip = code.matrix(height, max_depth, element, skew=True)
        edge = code.matrix(height, width, element)

        def tile(top: Value, rows: Value, left: Value, panel: Matrix, depth: Value) -> None:
            corner = c.offset(top, left)
            prefetch_tile(corner, height, width)
            sums = microkernel(code, strip, panel, height, code.target.tile_vectors, depth)

            def columns_of(row: Index) -> Value:
                count: Value = ((top + row + 1) * args.slope).min(args.columns) - left
                return count.min(width)

            _subtract_tile(code, corner, sums, edge, (0, rows), (0, columns_of))

        chunk = chunk_size(args.depth, max_depth, c.lanes)
        for first in code.range(0, args.depth, chunk):
            depth = (args.depth - first).min(chunk)
            for block in code.range(0, args.columns, _BLOCK_COLUMNS):
                stop = (block + _BLOCK_COLUMNS).min(args.columns)

                def panel_at(left: Value) -> Matrix:
                    return panels.offset((left - block) // width * depth)

                for left in code.range(block, stop, width):
                    pack(code, b.offset(left, first), panel_at(left), (stop - left).min(width), depth)
                for top in code.range(block // args.slope, args.rows, height):
                    rows = (args.rows - top).min(height)
                    copy(code, a.offset(top, first), strip, rows, depth)
                    clear(code, strip, (rows, height), depth)
                    # Each tile prefetches its share of the next strip.
                    ahead, share = Variable(code.integer(0)), max_depth * width // _BLOCK_COLUMNS
                    for left in code.range(block, stop.min((top + height) * args.slope), width):
                        following = by_rows(a).offset(top + height, first + ahead)
                        for i in range(height):
                            for j in range(0, share, line):
                                following.at(i, j).prefetch()
                        ahead.set(ahead + share)
                        tile(top, rows, left, panel_at(left), depth)


@dataclass(frozen=True)
class Narrow:
    """For a c of few columns. It packs all of b, and reads a in place, so rows of a are contiguous.

    For a c of 4096 x 32 and a depth of 4000 it is 1.7 times as fast as `Update`.
    """

    precision: Precision

    def emit(self, code: Code) -> None:
        args, c, a, b = _operands(code, self.precision)
        a, element = by_rows(a), c.start.element
        height, width = code.target.tile_rows, code.target.tile_vectors * c.lanes
        capacity = _NARROW_PACKED_BYTES // byte_size(element) // width
        panels, edge = code.matrix(capacity, width, element), code.matrix(height, width, element)
        tiles = (args.columns + (width - 1)) // width
        chunk = chunk_size(args.depth, code.integer(capacity) // tiles // c.lanes * c.lanes, c.lanes)
        share = (tiles + (height - 1)) // tiles
        for first in code.range(0, args.depth, chunk):
            depth = (args.depth - first).min(chunk)
            for tile in code.range(0, tiles):
                columns = (args.columns - tile * width).min(width)
                pack(code, b.offset(tile * width, first), panels.offset(tile * depth), columns, depth)
            for wanted in code.range(0, args.rows, height):
                top = wanted.min(args.rows - height)
                for tile in code.range(0, tiles):
                    # Each tile prefetches its share of the next strip's rows.
                    rows = [(tile * share + (share - 1).min(i)).min(height - 1) for i in range(height // 2)]
                    ahead = [a.at(top + height + row, first) for row in rows]

                    def prefetch(place: Value) -> None:
                        for start in ahead:
                            (start + place).prefetch()

                    strip, panel = a.offset(top, first), panels.offset(tile * depth)
                    sums = microkernel(code, strip, panel, height, code.target.tile_vectors, depth, prefetch)
                    columns = (args.columns - tile * width).min(width)
                    corner = c.offset(top, tile * width)
                    _subtract_tile(code, corner, sums, edge, (wanted - top, height), (0, lambda _: columns))


@dataclass(frozen=True)
class Short:
    """For a c of few rows. It packs a, and reads b in place, so columns of b are contiguous.

    For a c of 32 x 4000 and a depth of 4096 it is 1.3 times as fast as `Update`; at 64 rows they are level.
    """

    precision: Precision

    def emit(self, code: Code) -> None:
        args, c, a, b = _operands(code, self.precision)
        b, element, chunk = by_rows(b.T), c.start.element, _SHORT_DEPTH
        height, vectors = code.target.tile_rows, code.target.tile_vectors
        width, line = vectors * c.lanes, CACHE_LINE // byte_size(element)
        span, share = _SHORT_PANELS * width, chunk // _SHORT_PANELS
        factors = code.matrix(MAX_THIN_SIDE + height, chunk, element, skew=True)
        edge = code.matrix(height, width, element)
        for block in code.range(0, args.columns, span):
            for first in code.range(0, args.depth, chunk):
                depth, is_last = (args.depth - first).min(chunk), first + chunk >= args.depth
                following = b.offset(is_last.select(0, first + chunk), is_last.select(block + span, block))
                copy(code, a.offset(0, first), factors, args.rows, depth)
                clear(code, factors, (args.rows, args.rows + height), depth)
                for wanted in code.range(block, (block + span).min(args.columns), width):
                    left = wanted.min(args.columns - width)
                    for top in code.range(0, args.rows, height):
                        # Each panel's tiles prefetch its share of the next block's rows, a line at a time.
                        row, done = (wanted - block) // width * share, top // height * chunk
                        ahead = following.at(row, (done * (line // 4)).min(span - chunk * line // 4))

                        def prefetch(place: Value) -> None:
                            for i in range(share):
                                (ahead + (place * (line // 4) + i * b.row_stride)).prefetch()

                        corner, panel = c.offset(top, left), b.offset(first, left)
                        prefetch_tile(corner, height, width)
                        sums = microkernel(code, factors.offset(top), panel, height, vectors, depth, prefetch)
                        rows = 0, (args.rows - top).min(height)
                        _subtract_tile(
                            code, corner, sums, edge, rows, (wanted - left, lambda _: code.integer(width))
                        )
