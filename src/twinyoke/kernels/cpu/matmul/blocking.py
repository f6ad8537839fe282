"""What the drivers' loops share: cutting the depth, and walking a register tile."""

from collections.abc import Iterator

from ..codegen.code import CACHE_LINE, Code, Matrix, round_up
from ..codegen.values import Index, Value, byte_size


def chunk_size(depth: Value, limit: Index, multiple: int) -> Value:
    """The size that cuts `depth` into the fewest chunks of at most `limit`, which `multiple` must divide.

    They are nearly equal, because a shallow last chunk would move the whole result for little arithmetic.
    """
    chunks = (depth + limit - 1) // limit
    size: Value = round_up((depth + chunks - 1) // chunks, multiple)
    return size


def row_tiles(code: Code, start: Index, stop: Value, height: int) -> Iterator[tuple[Value, int]]:
    """(first row, rows) of tiles that cover start to stop. Each height of the last has its own code."""
    whole = stop - (stop - start) % height
    for first in code.range(start, whole, height):
        yield first, height
    for rows in range(1, height):
        with code.when((stop - whole).equals(rows)):
            yield whole, rows


def by_place(sums: list[list[Value]], lanes: int) -> dict[tuple[int, int], Value]:
    """A register tile's vectors, by the (row, column) of their first lane."""
    return {(i, j * lanes): total for i, row in enumerate(sums) for j, total in enumerate(row)}


def prefetch_tile(corner: Matrix, height: int, width: int) -> None:
    """Every cache line of a tile of the result, whose rows need not start on one."""
    line = CACHE_LINE // byte_size(corner.start.element)
    for row in range(height):
        for column in (*range(0, width, line), width - 1):
            corner.at(row, column).prefetch()
