"""A task's scratch buffers, and the table that tells a kernel its sizes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from twinyoke.kernels.operator import REDUCTIONS, LaunchLayout, Operator

from ..codegen.code import CACHE_LINE, Matrix, Word, round_up
from ..codegen.values import Pointer, Value
from ..target import Target

MAX_DEPTH = 1024
ROW_MULTIPLE = 32
"""Half a panel, the least that is multiplied, divides this on every target."""
_SPARE_COLUMNS = 17
"""Room for a register tile that passes the last column. Odd, so that panels fall in different cache sets."""


class Sizes(NamedTuple):
    """Begins the table. Then come each op's width, each buffer's start and columns, each tensor's row and
    column strides, and for each batch dimension its size and each tensor's stride."""

    tile_rows: Word
    tile_columns: Word
    tile_depth: Word
    parts: Word
    rows: Word
    batch_dimensions: Word


Role = Literal["whole", "pairs", "tile", "tile of pairs", "row"]
"""An op's every column, the same as pairs of bf16, one tile of either, or one value for each row."""


class Buffer(NamedTuple):
    role: Role
    op: int


@dataclass(frozen=True)
class Panels:
    """A buffer, as [panel, column, row]: each panel has as many rows as the register tile is wide."""

    start: Pointer
    columns: Value
    lanes: int
    height: int

    def at(self, row: Value) -> Matrix:
        """[column, lane], from `row` on."""
        panel: Value = row // self.height * self.columns * self.height
        return Matrix(self.start + panel + row % self.height, self.height, self.lanes)


def is_paired(operator: Operator, product: int, target: Target) -> bool:
    """Whether it uses the bf16 dot instruction, which takes both sides in pairs along the depth."""
    right = operator.ops[operator.ops[product].args[1]]
    return right.dtype == "bfloat16" and target.bf16_dot is not None and not operator.is_double


def left_of(operator: Operator, product: int, target: Target) -> Buffer:
    paired, op = is_paired(operator, product, target), operator.ops[product]
    if op.name == "attend":
        return Buffer("tile of pairs" if paired else "tile", product)
    return Buffer("pairs" if paired else "whole", op.args[0])


def buffers_of(operator: Operator, target: Target) -> list[Buffer]:
    """An attend has its sums, a tile of scores, and in its row buffer their maximum and total."""
    buffers = [Buffer("whole", i) for sweep in operator.sweeps for i in sweep.keeps]
    buffers += [Buffer("row", i) for i in operator.named([*REDUCTIONS, "attend"])]
    buffers += [Buffer("whole", i) for i in operator.named(["attend"])]
    for i in operator.named(["product", "attend"]):
        buffers += [Buffer("tile", i), left_of(operator, i, target)]
    return list(dict.fromkeys(buffers))


def table_of(
    operator: Operator,
    layout: LaunchLayout,
    tiles: tuple[int, int, int, int],
    target: Target,
    first_byte: int,
) -> tuple[np.ndarray[tuple[int], np.dtype[np.int64]], int]:
    """The table, and the scratch bytes in all, if buffers start at `first_byte`."""
    sizes = Sizes(*tiles, layout.rows, len(layout.batch))
    assert sizes.tile_rows % ROW_MULTIPLE == sizes.tile_columns % 16 == sizes.tile_depth % 32 == 0
    assert sizes.tile_depth <= MAX_DEPTH
    words, end = [*sizes, *layout.widths], first_byte
    for role, op in buffers_of(operator, target):
        columns = sizes.tile_columns if "tile" in role else layout.widths[op]
        columns = 3 if role == "row" else columns // (2 if "pairs" in role else 1) + _SPARE_COLUMNS
        words += [end, columns]
        rows = round_up(sizes.tile_rows, 2 * ROW_MULTIPLE)
        end += round_up(columns * rows * (8 if operator.is_double else 4), CACHE_LINE)
    words += [stride for strides in layout.strides for stride in strides[-2:]]
    for dimension in reversed(range(len(layout.batch))):
        words += [layout.batch[dimension], *(strides[dimension] for strides in layout.strides)]
    return np.array(words, np.int64), end
