"""out = x / sqrt(mean(x²) + eps), along each row.

An item is a row of tiles. It is read twice, for the sum and for the scaling, so rows of any length fit in a
core. The mean divides by the true length, not the padded one.
"""

from typing import Any

import torch

from .language import TINY, Grid, Operation, operation, queue, ttl, ttnn


def reference(x: torch.Tensor, eps: float) -> torch.Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def program(grid: Grid, width: int, tiles: tuple[int, int], length: int, eps: float) -> Operation:
    items, columns = tiles
    cores, grid_width, share, least = grid[0] * grid[1], grid[0], 1 / length, max(eps, TINY)

    @operation(grid)
    def rms_norm(x: Any, out: Any) -> None:
        x_dfb, squares_dfb, out_dfb = queue(x, 1, width), queue(x, 1, width), queue(x, 1, width)
        part_dfb, mean_dfb, factor_dfb = queue(x, 1, 1), queue(x, 1, 1), queue(x, 1, 1)

        @ttl.datamovement()
        def read() -> None:
            core_x, core_y = ttl.node(dims=2)
            for row in range(core_y * grid_width + core_x, items, cores):
                for _sweep in range(2):
                    for column in range(0, columns, width):
                        with x_dfb.reserve() as x_blk:
                            ttl.copy(x[row : row + 1, column : column + width], x_blk).wait()

        @ttl.compute()
        def compute() -> None:
            core_x, core_y = ttl.node(dims=2)
            for _row in range(core_y * grid_width + core_x, items, cores):
                with mean_dfb.reserve() as first:
                    first.store(ttl.block.fill(least, shape=first.shape, dtype=ttnn.float32))
                for _column in range(0, columns, width):
                    with x_dfb.wait() as x_blk, squares_dfb.reserve() as squaring:
                        squaring.store(x_blk * x_blk)
                    with squares_dfb.wait() as squares, part_dfb.reserve() as summing:
                        summing.store(ttl.math.reduce_sum(squares, dims=[1]))
                    with part_dfb.wait() as part, mean_dfb.wait() as old, mean_dfb.reserve() as new:
                        new.store(old + part * ttl.block.fill(share, shape=new.shape, dtype=ttnn.float32))
                with mean_dfb.wait() as mean, factor_dfb.reserve() as inverting:
                    inverting.store(ttl.math.rsqrt(mean))
                with factor_dfb.wait() as factor:
                    for _column in range(0, columns, width):
                        with x_dfb.wait() as again, out_dfb.reserve() as out_blk:
                            out_blk.store(again * ttl.block.broadcast(factor, dims=[1], shape=again.shape))

        @ttl.datamovement()
        def write() -> None:
            core_x, core_y = ttl.node(dims=2)
            for row in range(core_y * grid_width + core_x, items, cores):
                for column in range(0, columns, width):
                    with out_dfb.wait() as out_blk:
                        ttl.copy(out_blk, out[row : row + 1, column : column + width]).wait()

    return rms_norm
