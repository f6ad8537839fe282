"""c -= a b^T where one operand is small. The large one is read where it lies, and fetched ahead.

`dense.Update` copies both operands, which pays only if each entry is then used hundreds of times.
"""

from dataclasses import dataclass

from ..codegen.code import CACHE_LINE, Code, round_up
from ..codegen.values import Value, byte_size
from ..matmul.microkernel import microkernel
from .dense import Precision, UpdateArguments, by_rows, clear, copy, open_view, pack, subtract_tile

MOST = 192
"""The short side of c."""
LEAST = 32
"""The long side of c: a register tile on any target, since the last is moved back to end at the edge."""
_PACKED_BYTES = 384 << 10
_DEPTH, _PANELS = 64, 32


@dataclass(frozen=True)
class Narrow:
    """c has few columns. Rows of a and c are contiguous."""

    precision: Precision

    def __str__(self) -> str:
        return f"products of few columns ({self.precision})"

    def emit(self, code: Code) -> None:
        given = code.arguments(UpdateArguments)
        c, a, b = (open_view(code, view, self.precision) for view in given[:3])
        c, a, element = by_rows(c), by_rows(a), c.start.element
        height, width = code.target.tile_rows, code.target.tile_vectors * c.lanes
        room = _PACKED_BYTES // byte_size(element) // width
        panels, edge = code.matrix(room, width, element), code.matrix(height, width, element)
        tiles = (given.columns + (width - 1)) // width
        most_depth = code.integer(room) // tiles // c.lanes * c.lanes
        parts = (given.depth + most_depth - 1) // most_depth
        part, share = round_up((given.depth + parts - 1) // parts, c.lanes), (tiles + (height - 1)) // tiles
        for first in code.range(0, given.depth, part):
            depth = (given.depth - first).min(part)
            for tile in code.range(0, tiles):
                columns = (given.columns - tile * width).min(width)
                pack(code, b.offset(tile * width, first), panels.offset(tile * depth), columns, depth)
            for wanted in code.range(0, given.rows, height):
                top = wanted.min(given.rows - height)
                for tile in code.range(0, tiles):
                    # Each tile fetches its share of the next strip's rows.
                    rows = [(tile * share + (share - 1).min(i)).min(height - 1) for i in range(height // 2)]
                    ahead = [a.at(top + height + row, first) for row in rows]

                    def fetch(place: Value) -> None:
                        for start in ahead:
                            (start + place).prefetch()

                    strip, panel = a.offset(top, first), panels.offset(tile * depth)
                    sums = microkernel(code, strip, panel, height, code.target.tile_vectors, depth, fetch)
                    columns = (given.columns - tile * width).min(width)
                    corner = c.offset(top, tile * width)
                    subtract_tile(code, corner, sums, edge, (wanted - top, height), (0, lambda _: columns))


@dataclass(frozen=True)
class Short:
    """c has few rows. Rows of c and columns of b are contiguous."""

    precision: Precision

    def __str__(self) -> str:
        return f"products of few rows ({self.precision})"

    def emit(self, code: Code) -> None:
        given = code.arguments(UpdateArguments)
        c, a, b = (open_view(code, view, self.precision) for view in given[:3])
        c, b, element = by_rows(c), by_rows(b.T), c.start.element
        height, width = code.target.tile_rows, code.target.tile_vectors * c.lanes
        line, span = CACHE_LINE // byte_size(element), _PANELS * width
        factors = code.matrix(MOST + height, _DEPTH, element, skew=True)
        edge = code.matrix(height, width, element)
        for block in code.range(0, given.columns, span):
            for first in code.range(0, given.depth, _DEPTH):
                depth, is_last = (given.depth - first).min(_DEPTH), first + _DEPTH >= given.depth
                following = b.offset(is_last.select(0, first + _DEPTH), is_last.select(block + span, block))
                copy(code, a.offset(0, first), factors, given.rows, depth)
                clear(code, factors, (given.rows, given.rows + height), depth)
                for wanted in code.range(block, (block + span).min(given.columns), width):
                    left = wanted.min(given.columns - width)
                    for top in code.range(0, given.rows, height):
                        # The tiles of each panel fetch two rows of the next block, a line at a time.
                        row, done = (wanted - block) // width * (_DEPTH // _PANELS), top // height * _DEPTH
                        ahead = following.at(row, (done * (line // 4)).min(span - _DEPTH * line // 4))

                        def fetch(place: Value) -> None:
                            for i in range(_DEPTH // _PANELS):
                                (ahead + (place * (line // 4) + i * b.row_stride)).prefetch()

                        corner, panel = c.offset(top, left), b.offset(first, left)
                        for i in range(height):
                            for j in (*range(0, width, line), width - 1):
                                corner.at(i, j).prefetch()
                        sums = microkernel(
                            code, factors.offset(top), panel, height, code.target.tile_vectors, depth, fetch
                        )
                        rows = 0, (given.rows - top).min(height)
                        subtract_tile(
                            code, corner, sums, edge, rows, (wanted - left, lambda _: code.integer(width))
                        )
