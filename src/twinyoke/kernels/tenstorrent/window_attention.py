"""Softmax attention in which a query sees `before` keys before its own, and `after` after it.

An item is one head's block of queries. It visits only the blocks of keys that its windows touch, with the
running maximum and sum of softmax.py. Which scores of a pair of blocks are outside the window depends only on
how far apart the blocks are, so one small `band` of 0 and -inf masks them all.
"""

import math
from typing import Any

import torch

from .language import FLOOR, TINY, Grid, Operation, operation, queue, ttl, ttnn


def _mask(queries: torch.Tensor, keys: torch.Tensor, before: int, after: int) -> torch.Tensor:
    ahead = keys - queries[:, None]
    return torch.where((-before <= ahead) & (ahead <= after), 0.0, -math.inf)


def reference(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, before: int, after: int, scale: float
) -> torch.Tensor:
    """[batch, heads, tokens, size]. Consecutive heads of q share a head of k and v."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    positions = torch.arange(q.shape[2])
    return (q @ k.mT * scale + _mask(positions, positions, before, after)).softmax(3) @ v


def band_of(tokens: int, reach: tuple[int, int], before: int, after: int) -> torch.Tensor:
    """For blocks of `tokens`, where `reach` counts the blocks visited before and after the queries' own."""
    keys = torch.arange(-reach[0] * tokens, (reach[1] + 1) * tokens)
    return _mask(torch.arange(tokens), keys, before, after)


def program(
    grid: Grid,
    height: int,
    tiles: tuple[int, int, int],
    heads: int,
    group: int,
    reach: tuple[int, int],
    scale: float,
) -> Operation:
    """`tiles` are those of the tokens, of a key and of a value."""
    (rows, size, value_size), (back, ahead) = tiles, reach
    blocks, visits = rows // height, back + 1 + ahead
    items, cores, grid_width = heads * blocks, grid[0] * grid[1], grid[0]

    @operation(grid)
    def window_attention(
        q: Any, k: Any, v: Any, band: Any, key_padding: Any, real_rows: Any, out: Any
    ) -> None:
        q_dfb, k_dfb, transposed_dfb = queue(q, height, size), queue(q, height, size), queue(q, size, height)
        v_dfb, mixed_dfb = queue(q, height, value_size), queue(q, height, value_size)
        values_dfb, out_dfb = queue(q, height, value_size), queue(q, height, value_size)
        band_dfb, products_dfb = queue(q, height, height), queue(q, height, height)
        scores_dfb, weights_dfb = queue(q, height, height), queue(q, height, height)
        padding_dfb, real_dfb, part_dfb = queue(q, 1, height), queue(q, height, 1), queue(q, height, 1)
        max_dfb, raised_dfb, sum_dfb = queue(q, height, 1), queue(q, height, 1), queue(q, height, 1)
        column_dfb = queue(q, height, 1)

        @ttl.datamovement()
        def read() -> None:
            core_x, core_y = ttl.node(dims=2)
            for item in range(core_y * grid_width + core_x, items, cores):
                row = item * height
                own = item % blocks * height
                with q_dfb.reserve() as q_blk, real_dfb.reserve() as real_blk:
                    ttl.copy(q[row : row + height, 0:size], q_blk).wait()
                    ttl.copy(real_rows[own : own + height, 0:1], real_blk).wait()
                for visit in range(visits):
                    if item % blocks + visit >= back and item % blocks + visit < blocks + back:
                        key = (item % blocks + visit - back) * height
                        at = item // blocks // group * rows + key
                        offset = visit * height
                        with (
                            k_dfb.reserve() as k_blk,
                            v_dfb.reserve() as v_blk,
                            band_dfb.reserve() as band_blk,
                            padding_dfb.reserve() as padding_blk,
                        ):
                            k_xf = ttl.copy(k[at : at + height, 0:size], k_blk)
                            v_xf = ttl.copy(v[at : at + height, 0:value_size], v_blk)
                            band_xf = ttl.copy(band[0:height, offset : offset + height], band_blk)
                            padding_xf = ttl.copy(key_padding[0:1, key : key + height], padding_blk)
                            k_xf.wait()
                            v_xf.wait()
                            band_xf.wait()
                            padding_xf.wait()

        @ttl.compute()
        def compute() -> None:
            core_x, core_y = ttl.node(dims=2)
            for item in range(core_y * grid_width + core_x, items, cores):
                with max_dfb.reserve() as lowest:
                    lowest.store(ttl.block.fill(FLOOR, shape=lowest.shape, dtype=ttnn.float32))
                with sum_dfb.reserve() as nothing:
                    nothing.store(ttl.block.fill(0.0, shape=nothing.shape, dtype=ttnn.float32))
                with values_dfb.reserve() as zeros:
                    zeros.store(ttl.block.fill(0.0, shape=zeros.shape, dtype=ttnn.float32))
                with q_dfb.wait() as q_blk:
                    for visit in range(visits):
                        if item % blocks + visit >= back and item % blocks + visit < blocks + back:
                            with k_dfb.wait() as k_blk, transposed_dfb.reserve() as transposing:
                                transposing.store(ttl.block.transpose(k_blk))
                            with transposed_dfb.wait() as transposed, products_dfb.reserve() as multiplying:
                                multiplying.store(q_blk @ transposed)
                            with (
                                products_dfb.wait() as products,
                                band_dfb.wait() as band_blk,
                                padding_dfb.wait() as padding_blk,
                                scores_dfb.reserve() as scoring,
                            ):
                                scaled = products * ttl.block.fill(
                                    scale, shape=scoring.shape, dtype=ttnn.float32
                                )
                                padding = ttl.block.broadcast(padding_blk, dims=[0], shape=scoring.shape)
                                scoring.store(scaled + band_blk + padding)
                            with scores_dfb.wait() as scores, max_dfb.wait() as old_max:
                                with weights_dfb.reserve() as copying:
                                    copying.store(scores)
                                with weights_dfb.wait() as copied, part_dfb.reserve() as finding:
                                    finding.store(ttl.math.reduce_max(copied, dims=[1]))
                                with part_dfb.wait() as highest, raised_dfb.reserve() as raising:
                                    raising.store(ttl.math.max(old_max, highest))
                                with raised_dfb.wait() as new_max:
                                    with column_dfb.reserve() as passing:
                                        passing.store(new_max)
                                    with column_dfb.wait() as top, weights_dfb.reserve() as weighing:
                                        spread = ttl.block.broadcast(top, dims=[1], shape=scores.shape)
                                        weighing.store(ttl.math.exp(scores - spread))
                                    with column_dfb.reserve() as fading:
                                        fading.store(ttl.math.exp(old_max - new_max))
                                    if visit + 1 < visits and item % blocks + visit + 1 < blocks + back:
                                        with max_dfb.reserve() as keeping:
                                            keeping.store(new_max)
                            with weights_dfb.wait() as weights, v_dfb.wait() as v_blk:
                                with part_dfb.reserve() as summing:
                                    summing.store(ttl.math.reduce_sum(weights, dims=[1]))
                                with mixed_dfb.reserve() as mixing:
                                    mixing.store(weights @ v_blk)
                            with column_dfb.wait() as fade:
                                with part_dfb.wait() as part, sum_dfb.wait() as old, sum_dfb.reserve() as new:
                                    new.store(
                                        old * ttl.block.broadcast(fade, dims=[1], shape=old.shape) + part
                                    )
                                with (
                                    mixed_dfb.wait() as mixed,
                                    values_dfb.wait() as kept,
                                    values_dfb.reserve() as more,
                                ):
                                    more.store(
                                        kept * ttl.block.broadcast(fade, dims=[1], shape=kept.shape) + mixed
                                    )
                with sum_dfb.wait() as total, real_dfb.wait() as real_blk, column_dfb.reserve() as inverting:
                    inverting.store(
                        real_blk
                        / ttl.math.max(total, ttl.block.fill(TINY, shape=total.shape, dtype=ttnn.float32))
                    )
                with values_dfb.wait() as values, column_dfb.wait() as factor, out_dfb.reserve() as out_blk:
                    out_blk.store(values * ttl.block.broadcast(factor, dims=[1], shape=values.shape))

        @ttl.datamovement()
        def write() -> None:
            core_x, core_y = ttl.node(dims=2)
            for item in range(core_y * grid_width + core_x, items, cores):
                row = item * height
                with out_dfb.wait() as out_blk:
                    ttl.copy(out_blk, out[row : row + height, 0:value_size]).wait()

    return window_attention
