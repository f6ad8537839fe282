"""Kernels that only rearrange: copying whole tiles from one layout to another, and transposing."""

from typing import Any, NamedTuple

from .language import Grid, Operation, operation, queue, ttl


class Walk(NamedTuple):
    """Where an outer x inner set of rectangles lies in a tensor. Each pair is a row and a column of tiles."""

    origin: tuple[int, int]
    outer_step: tuple[int, int] = (0, 0)
    inner_step: tuple[int, int] = (0, 0)


class Route(NamedTuple):
    rectangles: tuple[int, int]
    tiles: tuple[int, int]
    """Of one rectangle."""
    start: Walk
    end: Walk


def copy_program(grid: Grid, width: int, route: Route) -> Operation:
    """The reader hands its blocks straight to the writer."""
    (outer, inner), (rows, columns), start, end = route
    (from_row, from_column), (from_outer_rows, from_outer_columns), (from_inner_rows, from_inner_columns) = (
        start
    )
    (to_row, to_column), (to_outer_rows, to_outer_columns), (to_inner_rows, to_inner_columns) = end
    across = columns // width
    items, cores, grid_width = outer * inner * rows * across, grid[0] * grid[1], grid[0]

    @operation(grid)
    def copy(x: Any, out: Any) -> None:
        x_dfb = queue(x, 1, width)

        @ttl.datamovement()
        def read() -> None:
            core_x, core_y = ttl.node(dims=2)
            for item in range(core_y * grid_width + core_x, items, cores):
                i = item // (across * rows * inner)
                j = item // (across * rows) % inner
                row = from_row + i * from_outer_rows + j * from_inner_rows + item // across % rows
                column = from_column + i * from_outer_columns + j * from_inner_columns + item % across * width
                with x_dfb.reserve() as x_blk:
                    ttl.copy(x[row : row + 1, column : column + width], x_blk).wait()

        @ttl.compute()
        def compute() -> None:
            pass

        @ttl.datamovement()
        def write() -> None:
            core_x, core_y = ttl.node(dims=2)
            for item in range(core_y * grid_width + core_x, items, cores):
                i = item // (across * rows * inner)
                j = item // (across * rows) % inner
                row = to_row + i * to_outer_rows + j * to_inner_rows + item // across % rows
                column = to_column + i * to_outer_columns + j * to_inner_columns + item % across * width
                with x_dfb.wait() as x_blk:
                    ttl.copy(x_blk, out[row : row + 1, column : column + width]).wait()

    return copy


def transpose_program(grid: Grid, width: int, matrices: int, tiles: tuple[int, int]) -> Operation:
    rows, columns = tiles
    across = columns // width
    items, cores, grid_width = matrices * rows * across, grid[0] * grid[1], grid[0]

    @operation(grid)
    def transpose(x: Any, out: Any) -> None:
        x_dfb, out_dfb = queue(x, 1, width), queue(x, width, 1)

        @ttl.datamovement()
        def read() -> None:
            core_x, core_y = ttl.node(dims=2)
            for item in range(core_y * grid_width + core_x, items, cores):
                row = item // across
                column = item % across * width
                with x_dfb.reserve() as x_blk:
                    ttl.copy(x[row : row + 1, column : column + width], x_blk).wait()

        @ttl.compute()
        def compute() -> None:
            core_x, core_y = ttl.node(dims=2)
            for _item in range(core_y * grid_width + core_x, items, cores):
                with x_dfb.wait() as x_blk, out_dfb.reserve() as out_blk:
                    out_blk.store(ttl.block.transpose(x_blk))

        @ttl.datamovement()
        def write() -> None:
            core_x, core_y = ttl.node(dims=2)
            for item in range(core_y * grid_width + core_x, items, cores):
                row = item // (across * rows) * columns + item % across * width
                column = item // across % rows
                with out_dfb.wait() as out_blk:
                    ttl.copy(out_blk, out[row : row + width, column : column + 1]).wait()

    return transpose
