"""out = activation(x @ weights.T + bias), for stacks of matrices.

An item is one block of the result. Its sum stays in the core while blocks of x and of the weights stream
past, and the bias and the activation are applied there, so the result is written once.
"""

from typing import Any

import torch

from . import elementwise
from .elementwise import GELU, RELU, SILU
from .language import Grid, Operation, operation, queue, ttl, ttnn

ACTIVATIONS = ("identity", "relu", "silu", "gelu")


def reference(
    x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None, activation: str
) -> torch.Tensor:
    """x [outer, inner, rows, depth]; weights [a, b, columns, depth], where a and b divide outer and inner."""
    for axis in (0, 1):
        weights = weights.repeat_interleave(x.shape[axis] // weights.shape[axis], axis)
    return elementwise.FUNCTIONS[activation](x @ weights.mT + (0 if bias is None else bias))


def program(
    grid: Grid,
    block: tuple[int, int, int],
    tiles: tuple[int, int, int],
    matrices: tuple[int, int],
    weight_matrices: tuple[int, int],
    has_bias: bool,
    activation: str,
) -> Operation:
    """`block` and `tiles` are rows, columns and depth."""
    (height, width, step), (rows, columns, depth) = block, tiles
    (outer, inner), (weight_outer, weight_inner) = matrices, weight_matrices
    outer_group, inner_group = outer // weight_outer, inner // weight_inner
    down, across = rows // height, columns // width
    items, cores, grid_width = outer * inner * down * across, grid[0] * grid[1], grid[0]
    biased, function = int(has_bias), elementwise.code_of(activation)

    @operation(grid)
    def matmul(x: Any, weights: Any, bias: Any, real_rows: Any, out: Any) -> None:
        x_dfb, weights_dfb = queue(x, height, step), queue(x, width, step)
        transposed_dfb, part_dfb = queue(x, step, width), queue(x, height, width)
        bias_dfb, real_dfb = queue(x, 1, width), queue(x, height, 1)
        sum_dfb, out_dfb = queue(x, height, width), queue(x, height, width)

        @ttl.datamovement()
        def read() -> None:
            core_x, core_y = ttl.node(dims=2)
            for item in range(core_y * grid_width + core_x, items, cores):
                matrix = item // (down * across)
                shared = matrix // inner // outer_group * weight_inner + matrix % inner // inner_group
                row = item // across * height
                column = item % across * width
                weight_row = shared * columns + column
                if biased > 0:
                    real_row = row % rows
                    with bias_dfb.reserve() as bias_blk, real_dfb.reserve() as real_blk:
                        ttl.copy(bias[0:1, column : column + width], bias_blk).wait()
                        ttl.copy(real_rows[real_row : real_row + height, 0:1], real_blk).wait()
                for k in range(0, depth, step):
                    with x_dfb.reserve() as x_blk, weights_dfb.reserve() as weights_blk:
                        x_xf = ttl.copy(x[row : row + height, k : k + step], x_blk)
                        weights_xf = ttl.copy(
                            weights[weight_row : weight_row + width, k : k + step], weights_blk
                        )
                        x_xf.wait()
                        weights_xf.wait()

        @ttl.compute()
        def compute() -> None:
            core_x, core_y = ttl.node(dims=2)
            for _item in range(core_y * grid_width + core_x, items, cores):
                if biased > 0:
                    with bias_dfb.wait() as bias_blk, real_dfb.wait() as real_blk, sum_dfb.reserve() as first:
                        biases = ttl.block.broadcast(bias_blk, dims=[0], shape=first.shape)
                        first.store(biases * ttl.block.broadcast(real_blk, dims=[1], shape=first.shape))
                else:
                    with sum_dfb.reserve() as zeros:
                        zeros.store(ttl.block.fill(0.0, shape=zeros.shape, dtype=ttnn.float32))
                for _k in range(0, depth, step):
                    with weights_dfb.wait() as weights_blk, transposed_dfb.reserve() as transposing:
                        transposing.store(ttl.block.transpose(weights_blk))
                    with (
                        x_dfb.wait() as x_blk,
                        transposed_dfb.wait() as transposed,
                        part_dfb.reserve() as multiplying,
                    ):
                        multiplying.store(x_blk @ transposed)
                    with part_dfb.wait() as part, sum_dfb.wait() as old, sum_dfb.reserve() as new:
                        new.store(old + part)
                with sum_dfb.wait() as total, out_dfb.reserve() as out_blk:
                    if function == RELU:
                        out_blk.store(ttl.math.relu(total))
                    elif function == SILU:
                        out_blk.store(ttl.math.silu(total))
                    elif function == GELU:
                        out_blk.store(ttl.math.gelu(total))
                    else:
                        out_blk.store(total)

        @ttl.datamovement()
        def write() -> None:
            core_x, core_y = ttl.node(dims=2)
            for item in range(core_y * grid_width + core_x, items, cores):
                row = item // across * height
                column = item % across * width
                with out_dfb.wait() as out_blk:
                    ttl.copy(out_blk, out[row : row + height, column : column + width]).wait()

    return matmul
