"""out = x * cos + (x @ turn) * sin, for each head of a row.

A core cannot swap the lanes of a tile, but its matrix engine can: `turn` holds a 1 and a -1 for each pair of
dimensions, and so maps (a, b) to (-b, a), whichever dimensions are paired. An item is one head of a row of
tiles.
"""

from typing import Any

import torch

from .language import Grid, Operation, operation, queue, ttl


def reference(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
    """x [..., rows, heads * size]; cos and sin [rows, size]; turn [size, size]."""
    heads = torch.unflatten(x, -1, (-1, len(turn)))
    return (heads * cos[:, None] + heads @ turn * sin[:, None]).flatten(-2)


def program(grid: Grid, matrices: int, rows: int, heads: int, size: int) -> Operation:
    """`rows` and `size` count tiles."""
    items, cores, grid_width = matrices * rows * heads, grid[0] * grid[1], grid[0]

    @operation(grid)
    def rope(x: Any, cos: Any, sin: Any, turn: Any, out: Any) -> None:
        x_dfb, cos_dfb, sin_dfb = queue(x, 1, size), queue(x, 1, size), queue(x, 1, size)
        turn_dfb, turned_dfb, out_dfb = queue(x, size, size), queue(x, 1, size), queue(x, 1, size)
        copy_dfb = queue(x, 1, size)

        @ttl.datamovement()
        def read() -> None:
            core_x, core_y = ttl.node(dims=2)
            core = core_y * grid_width + core_x
            if core < items:
                with turn_dfb.reserve() as turn_blk:
                    ttl.copy(turn[0:size, 0:size], turn_blk).wait()
            for item in range(core, items, cores):
                row = item // heads
                column = item % heads * size
                at = row % rows
                with x_dfb.reserve() as x_blk, cos_dfb.reserve() as cos_blk, sin_dfb.reserve() as sin_blk:
                    x_xf = ttl.copy(x[row : row + 1, column : column + size], x_blk)
                    cos_xf = ttl.copy(cos[at : at + 1, 0:size], cos_blk)
                    sin_xf = ttl.copy(sin[at : at + 1, 0:size], sin_blk)
                    x_xf.wait()
                    cos_xf.wait()
                    sin_xf.wait()

        @ttl.compute()
        def compute() -> None:
            core_x, core_y = ttl.node(dims=2)
            core = core_y * grid_width + core_x
            if core < items:
                with turn_dfb.wait() as turn_blk:
                    for _item in range(core, items, cores):
                        with x_dfb.wait() as x_blk:
                            with copy_dfb.reserve() as copying:
                                copying.store(x_blk)
                            with copy_dfb.wait() as copied, turned_dfb.reserve() as turning:
                                turning.store(copied @ turn_blk)
                            with (
                                turned_dfb.wait() as turned,
                                cos_dfb.wait() as cos_blk,
                                sin_dfb.wait() as sin_blk,
                                out_dfb.reserve() as out_blk,
                            ):
                                out_blk.store(x_blk * cos_blk + turned * sin_blk)

        @ttl.datamovement()
        def write() -> None:
            core_x, core_y = ttl.node(dims=2)
            for item in range(core_y * grid_width + core_x, items, cores):
                row = item // heads
                column = item % heads * size
                with out_dfb.wait() as out_blk:
                    ttl.copy(out_blk, out[row : row + 1, column : column + size]).wait()

    return rope
