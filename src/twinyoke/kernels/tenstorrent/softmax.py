"""out = softmax(x * scale + mask), along each row. A row that is all below `FLOOR` gives zeros.

An item is a row of tiles, read twice. The first sweep keeps each row's running maximum m and, in each lane of
a block, a sum of exp(score - m), which is rescaled when m grows. The second writes exp(score - m) / sum.
"""

from typing import Any

import torch

from .language import FLOOR, TINY, Grid, Operation, operation, queue, ttl, ttnn


def reference(x: torch.Tensor, mask: torch.Tensor | None, scale: float) -> torch.Tensor:
    """x [outer, inner, rows, columns]; mask [a, b, at least rows, columns], which repeats as in ggml."""
    scores = x * scale
    if mask is not None:
        repeats = x.shape[0] // mask.shape[0], x.shape[1] // mask.shape[1], 1, 1
        scores = scores + mask[:, :, : x.shape[2]].repeat(repeats)
    return scores.softmax(3).masked_fill(scores.isneginf().all(3, keepdim=True), 0.0)


def program(
    grid: Grid,
    width: int,
    tiles: tuple[int, int],
    matrices: tuple[int, int],
    mask_matrices: tuple[int, int],
    mask_rows: int,
    scale: float,
) -> Operation:
    """`mask_rows` counts tiles, and is 0 without a mask."""
    (rows, columns), (outer, inner), (mask_outer, mask_inner) = tiles, matrices, mask_matrices
    items, cores, grid_width = outer * inner * rows, grid[0] * grid[1], grid[0]

    @operation(grid)
    def softmax(x: Any, mask: Any, key_padding: Any, real_rows: Any, out: Any) -> None:
        x_dfb, mask_dfb, padding_dfb = queue(x, 1, width), queue(x, 1, width), queue(x, 1, width)
        scores_dfb, reduced_dfb, out_dfb = queue(x, 1, width), queue(x, 1, width), queue(x, 1, width)
        max_dfb, raised_dfb, sum_dfb = queue(x, 1, width), queue(x, 1, width), queue(x, 1, width)
        real_dfb, part_dfb, factor_dfb = queue(x, 1, 1), queue(x, 1, 1), queue(x, 1, width)

        @ttl.datamovement()
        def read() -> None:
            core_x, core_y = ttl.node(dims=2)
            for row in range(core_y * grid_width + core_x, items, cores):
                matrix = row // rows
                repeated = matrix // inner % mask_outer * mask_inner + matrix % inner % mask_inner
                at = repeated * mask_rows + row % rows
                with real_dfb.reserve() as real_blk:
                    ttl.copy(real_rows[row % rows, 0], real_blk).wait()
                for _sweep in range(2):
                    for column in range(0, columns, width):
                        with x_dfb.reserve() as x_blk, padding_dfb.reserve() as padding_blk:
                            x_xf = ttl.copy(x[row : row + 1, column : column + width], x_blk)
                            padding_xf = ttl.copy(key_padding[0:1, column : column + width], padding_blk)
                            x_xf.wait()
                            padding_xf.wait()
                        if mask_rows > 0:
                            with mask_dfb.reserve() as mask_blk:
                                ttl.copy(mask[at : at + 1, column : column + width], mask_blk).wait()

        @ttl.compute()
        def compute() -> None:
            core_x, core_y = ttl.node(dims=2)
            for _row in range(core_y * grid_width + core_x, items, cores):
                with max_dfb.reserve() as lowest:
                    lowest.store(ttl.block.fill(FLOOR, shape=lowest.shape, dtype=ttnn.float32))
                with sum_dfb.reserve() as least:
                    least.store(ttl.block.fill(TINY, shape=least.shape, dtype=ttnn.float32))
                for _column in range(0, columns, width):
                    with (
                        x_dfb.wait() as x_blk,
                        padding_dfb.wait() as padding_blk,
                        scores_dfb.reserve() as scoring,
                    ):
                        scaled = x_blk * ttl.block.fill(scale, shape=x_blk.shape, dtype=ttnn.float32)
                        scoring.store(scaled + ttl.block.broadcast(padding_blk, dims=[0], shape=x_blk.shape))
                    if mask_rows > 0:
                        with (
                            scores_dfb.wait() as plain,
                            mask_dfb.wait() as mask_blk,
                            scores_dfb.reserve() as masked,
                        ):
                            masked.store(plain + mask_blk)
                    with scores_dfb.wait() as scores, max_dfb.wait() as old_max:
                        with reduced_dfb.reserve() as copying:
                            copying.store(scores)
                        with reduced_dfb.wait() as copied, part_dfb.reserve() as finding:
                            finding.store(ttl.math.reduce_max(copied, dims=[1]))
                        with part_dfb.wait() as highest, raised_dfb.reserve() as raising:
                            spread = ttl.block.broadcast(highest, dims=[1], shape=scores.shape)
                            raising.store(ttl.math.max(old_max, spread))
                        with raised_dfb.wait() as new_max:
                            with sum_dfb.wait() as old, sum_dfb.reserve() as new:
                                new.store(
                                    old * ttl.math.exp(old_max - new_max) + ttl.math.exp(scores - new_max)
                                )
                            with max_dfb.reserve() as keeping:
                                keeping.store(new_max)

                with sum_dfb.wait() as lanes, reduced_dfb.reserve() as copying:
                    copying.store(lanes)
                with reduced_dfb.wait() as copied, part_dfb.reserve() as summing:
                    summing.store(ttl.math.reduce_sum(copied, dims=[1]))
                with part_dfb.wait() as total, real_dfb.wait() as real_blk, factor_dfb.reserve() as inverting:
                    totals = ttl.block.broadcast(total, dims=[1], shape=inverting.shape)
                    inverting.store(ttl.block.broadcast(real_blk, dims=[1], shape=inverting.shape) / totals)

                with max_dfb.wait() as top, factor_dfb.wait() as factor:
                    for _column in range(0, columns, width):
                        with (
                            x_dfb.wait() as x_blk,
                            padding_dfb.wait() as padding_blk,
                            scores_dfb.reserve() as scoring,
                        ):
                            scaled = x_blk * ttl.block.fill(scale, shape=x_blk.shape, dtype=ttnn.float32)
                            scoring.store(
                                scaled + ttl.block.broadcast(padding_blk, dims=[0], shape=x_blk.shape)
                            )
                        with scores_dfb.wait() as scores, out_dfb.reserve() as out_blk:
                            if mask_rows > 0:
                                with mask_dfb.wait() as mask_blk:
                                    out_blk.store(ttl.math.exp(scores + mask_blk - top) * factor)
                            else:
                                out_blk.store(ttl.math.exp(scores - top) * factor)

        @ttl.datamovement()
        def write() -> None:
            core_x, core_y = ttl.node(dims=2)
            for row in range(core_y * grid_width + core_x, items, cores):
                for column in range(0, columns, width):
                    with out_dfb.wait() as out_blk:
                        ttl.copy(out_blk, out[row : row + 1, column : column + width]).wait()

    return softmax
