"""out = f(x) * scale, f(x) + other * scale, or f(x) * other. The last is the gated activation.

Every f here maps 0 to 0, so the padding stays zero. `other` may be one row for each matrix, and its
matrices repeat along the outer axes as in ggml. An item is a block of one tile's height.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
import torch.nn.functional as F

from .language import Grid, Operation, operation, queue, ttl, ttnn

Combine: TypeAlias = Literal["add", "multiply"] | None

FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "identity": lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "tanh": torch.tanh,
}
_, RELU, SILU, GELU, GELU_TANH, TANH = range(len(FUNCTIONS))
"""A kernel can branch on numbers only."""
code_of = list(FUNCTIONS).index

# The tanh form of GELU is x * sigmoid(x * (_LINEAR + _CUBIC * x²)).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def reference(
    x: torch.Tensor, function: str, combine: Combine, other: torch.Tensor | None, scale: float
) -> torch.Tensor:
    """x [outer, inner, rows, columns]; other [a, b, rows or 1, columns]."""
    result = FUNCTIONS[function](x)
    if other is None:
        return result * scale
    other = other.repeat(x.shape[0] // other.shape[0], x.shape[1] // other.shape[1], 1, 1)
    return result + other * scale if combine == "add" else result * other


def program(
    grid: Grid,
    width: int,
    tiles: tuple[int, int],
    matrices: tuple[int, int],
    other_matrices: tuple[int, int],
    other_is_row: bool,
    name: str,
    combine: Combine,
    scale: float,
) -> Operation:
    (rows, columns), (outer, inner), (other_outer, other_inner) = tiles, matrices, other_matrices
    across = columns // width
    items, cores, grid_width = outer * inner * rows * across, grid[0] * grid[1], grid[0]
    function, is_row, other_rows = code_of(name), int(other_is_row), 1 if other_is_row else rows
    combines, adds = int(combine is not None), int(combine == "add")

    @operation(grid)
    def elementwise(x: Any, other: Any, real_rows: Any, out: Any) -> None:
        x_dfb, other_dfb, row_dfb = queue(x, 1, width), queue(x, 1, width), queue(x, 1, width)
        operand_dfb, mapped_dfb, out_dfb = queue(x, 1, width), queue(x, 1, width), queue(x, 1, width)
        real_dfb = queue(x, 1, 1)

        @ttl.datamovement()
        def read() -> None:
            core_x, core_y = ttl.node(dims=2)
            for item in range(core_y * grid_width + core_x, items, cores):
                row = item // across
                column = item % across * width
                with x_dfb.reserve() as x_blk:
                    ttl.copy(x[row : row + 1, column : column + width], x_blk).wait()
                matrix = row // rows
                repeated = matrix // inner % other_outer * other_inner + matrix % inner % other_inner
                at = repeated * other_rows + row % other_rows
                if is_row > 0:
                    with row_dfb.reserve() as row_blk, real_dfb.reserve() as real_blk:
                        ttl.copy(other[at : at + 1, column : column + width], row_blk).wait()
                        ttl.copy(real_rows[row % rows, 0], real_blk).wait()
                elif combines > 0:
                    with other_dfb.reserve() as other_blk:
                        ttl.copy(other[at : at + 1, column : column + width], other_blk).wait()

        @ttl.compute()
        def compute() -> None:
            core_x, core_y = ttl.node(dims=2)
            for _item in range(core_y * grid_width + core_x, items, cores):
                with x_dfb.wait() as x_blk, mapped_dfb.reserve() as mapping:
                    if function == RELU:
                        mapping.store(ttl.math.relu(x_blk))
                    elif function == SILU:
                        mapping.store(ttl.math.silu(x_blk))
                    elif function == GELU:
                        mapping.store(ttl.math.gelu(x_blk))
                    elif function == GELU_TANH:
                        linear = ttl.block.fill(_LINEAR, shape=x_blk.shape, dtype=ttnn.float32)
                        cubic = ttl.block.fill(_CUBIC, shape=x_blk.shape, dtype=ttnn.float32)
                        mapping.store(x_blk * ttl.math.sigmoid(x_blk * (linear + cubic * x_blk * x_blk)))
                    elif function == TANH:
                        mapping.store(ttl.math.tanh(x_blk))
                    else:
                        mapping.store(x_blk)
                if is_row > 0:
                    with (
                        row_dfb.wait() as row_blk,
                        real_dfb.wait() as real_blk,
                        operand_dfb.reserve() as spread,
                    ):
                        repeats = ttl.block.broadcast(row_blk, dims=[0], shape=spread.shape)
                        spread.store(repeats * ttl.block.broadcast(real_blk, dims=[1], shape=spread.shape))
                elif combines > 0:
                    with other_dfb.wait() as other_blk, operand_dfb.reserve() as whole:
                        whole.store(other_blk)
                else:
                    with operand_dfb.reserve() as constant:
                        constant.store(ttl.block.fill(scale, shape=constant.shape, dtype=ttnn.float32))
                with mapped_dfb.wait() as mapped, operand_dfb.wait() as operand, out_dfb.reserve() as out_blk:
                    if adds > 0:
                        out_blk.store(
                            mapped + operand * ttl.block.fill(scale, shape=mapped.shape, dtype=ttnn.float32)
                        )
                    else:
                        out_blk.store(mapped * operand)

        @ttl.datamovement()
        def write() -> None:
            core_x, core_y = ttl.node(dims=2)
            for item in range(core_y * grid_width + core_x, items, cores):
                row = item // across
                column = item % across * width
                with out_dfb.wait() as out_blk:
                    ttl.copy(out_blk, out[row : row + 1, column : column + width]).wait()

    return elementwise
