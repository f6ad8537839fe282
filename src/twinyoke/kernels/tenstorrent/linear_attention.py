"""Causal linear attention, a chunk of tokens at a time, on queries and keys that are already features.

With the state S = Σ kᵀv and z = Σ kᵀ over the earlier chunks, and A = (q kᵀ) ∘ triangle within this one:

    out = (A v + q S) / (A 1 + q z)

Every sum is a product, for the matrix engine: 1 is a block of ones. An item is one head's block of value
columns, and its state stays in the core from the first chunk to the last.
"""

from typing import Any

import torch

from .language import TINY, Grid, Operation, operation, queue, ttl, ttnn


def reference(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """[batch, heads, tokens, size], with q, k >= 0. Consecutive heads of q share a head of k and v."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    weights = (q @ k.mT).tril()
    return weights @ v / weights.sum(3, keepdim=True).clamp(min=TINY)


def program(
    grid: Grid, block: tuple[int, int], tiles: tuple[int, int, int], heads: int, group: int
) -> Operation:
    """`tiles` are those of the tokens, of the features and of a value."""
    (height, width), (rows, size, value_size) = block, tiles
    across = value_size // width
    items, cores, grid_width = heads * across, grid[0] * grid[1], grid[0]

    @operation(grid)
    def linear_attention(q: Any, k: Any, v: Any, triangle: Any, out: Any) -> None:
        q_dfb, k_dfb, transposed_dfb = queue(q, height, size), queue(q, height, size), queue(q, size, height)
        v_dfb, values_dfb, out_dfb = queue(q, height, width), queue(q, height, width), queue(q, height, width)
        triangle_dfb, square_dfb = queue(q, height, height), queue(q, height, height)
        scores_dfb, recalled_dfb = queue(q, height, height), queue(q, height, width)
        ones_dfb, earlier_dfb = queue(q, height, 1), queue(q, height, 1)
        sum_dfb, factor_dfb = queue(q, height, 1), queue(q, height, 1)
        # S and z each have the running sum, its copy for the matrix engine, and a chunk's part.
        state_dfb, state_copy_dfb, state_part_dfb = (queue(q, size, width) for _ in range(3))
        keys_dfb, keys_copy_dfb, keys_part_dfb = (queue(q, size, 1) for _ in range(3))

        @ttl.datamovement()
        def read() -> None:
            core_x, core_y = ttl.node(dims=2)
            for item in range(core_y * grid_width + core_x, items, cores):
                column = item % across * width
                with triangle_dfb.reserve() as triangle_blk:
                    ttl.copy(triangle[0:height, 0:height], triangle_blk).wait()
                for token in range(0, rows, height):
                    row = item // across * rows + token
                    at = item // across // group * rows + token
                    with q_dfb.reserve() as q_blk, k_dfb.reserve() as k_blk, v_dfb.reserve() as v_blk:
                        q_xf = ttl.copy(q[row : row + height, 0:size], q_blk)
                        k_xf = ttl.copy(k[at : at + height, 0:size], k_blk)
                        v_xf = ttl.copy(v[at : at + height, column : column + width], v_blk)
                        q_xf.wait()
                        k_xf.wait()
                        v_xf.wait()

        @ttl.compute()
        def compute() -> None:
            core_x, core_y = ttl.node(dims=2)
            for _item in range(core_y * grid_width + core_x, items, cores):
                with ones_dfb.reserve() as filling:
                    filling.store(ttl.block.fill(1.0, shape=filling.shape, dtype=ttnn.float32))
                with state_dfb.reserve() as no_state:
                    no_state.store(ttl.block.fill(0.0, shape=no_state.shape, dtype=ttnn.float32))
                with keys_dfb.reserve() as no_keys:
                    no_keys.store(ttl.block.fill(0.0, shape=no_keys.shape, dtype=ttnn.float32))
                with triangle_dfb.wait() as triangle_blk, ones_dfb.wait() as ones:
                    for token in range(0, rows, height):
                        with k_dfb.wait() as k_blk, transposed_dfb.reserve() as transposing:
                            transposing.store(ttl.block.transpose(k_blk))
                        with (
                            q_dfb.wait() as q_blk,
                            v_dfb.wait() as v_blk,
                            transposed_dfb.wait() as transposed,
                            state_dfb.wait() as state,
                            keys_dfb.wait() as keys,
                        ):
                            with state_copy_dfb.reserve() as copying_state:
                                copying_state.store(state)
                            with state_copy_dfb.wait() as state_copy, recalled_dfb.reserve() as recalling:
                                recalling.store(q_blk @ state_copy)
                            with keys_copy_dfb.reserve() as copying_keys:
                                copying_keys.store(keys)
                            with keys_copy_dfb.wait() as keys_copy, earlier_dfb.reserve() as weighing:
                                weighing.store(q_blk @ keys_copy)
                            with square_dfb.reserve() as scoring:
                                scoring.store(q_blk @ transposed)
                            with square_dfb.wait() as square, scores_dfb.reserve() as masking:
                                masking.store(square * triangle_blk)
                            with scores_dfb.wait() as scores:
                                with recalled_dfb.wait() as recalled, values_dfb.reserve() as mixing:
                                    mixing.store(recalled + scores @ v_blk)
                                with earlier_dfb.wait() as earlier, sum_dfb.reserve() as summing:
                                    summing.store(earlier + scores @ ones)
                            if token + height < rows:
                                with state_part_dfb.reserve() as storing_state:
                                    storing_state.store(transposed @ v_blk)
                                with state_part_dfb.wait() as state_part, state_dfb.reserve() as next_state:
                                    next_state.store(state + state_part)
                                with keys_part_dfb.reserve() as storing_keys:
                                    storing_keys.store(transposed @ ones)
                                with keys_part_dfb.wait() as keys_part, keys_dfb.reserve() as next_keys:
                                    next_keys.store(keys + keys_part)
                        with sum_dfb.wait() as total, factor_dfb.reserve() as inverting:
                            least = ttl.block.fill(TINY, shape=total.shape, dtype=ttnn.float32)
                            inverting.store(ttl.math.recip(ttl.math.max(total, least)))
                        with (
                            values_dfb.wait() as values,
                            factor_dfb.wait() as factor,
                            out_dfb.reserve() as out_blk,
                        ):
                            out_blk.store(values * ttl.block.broadcast(factor, dims=[1], shape=values.shape))

        @ttl.datamovement()
        def write() -> None:
            core_x, core_y = ttl.node(dims=2)
            for item in range(core_y * grid_width + core_x, items, cores):
                column = item % across * width
                for token in range(0, rows, height):
                    row = item // across * rows + token
                    with out_dfb.wait() as out_blk:
                        ttl.copy(out_blk, out[row : row + height, column : column + width]).wait()

    return linear_attention
