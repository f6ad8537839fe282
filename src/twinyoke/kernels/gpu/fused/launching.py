"""Choose a fused operator's tile, compile its text and launch it."""

import functools
import hashlib
import linecache
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from twinyoke.kernels.operator import PRODUCTS, TENSORS, LaunchLayout, Operator

from .. import target
from ..language import INF, ceil_div, kernel, launch, product
from ..streams import on_device
from . import functions
from .source import in_scratch, source_of, with_widths

_LEAST_BATCH_DIMENSIONS = 2
"""A batch is padded to this many, so that one of another size compiles nothing."""
_PROGRAMS_PER_MULTIPROCESSOR = 2


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    value_columns: int
    """Columns of an `attend` op's result that are summed at once."""
    warps: int
    stages: int


_TILES = (
    Tile(128, 128, 64, 16, 8, 3),
    Tile(64, 64, 64, 16, 4, 3),
    Tile(64, 64, 32, 16, 4, 2),
    Tile(32, 32, 16, 16, 4, 1),
)
"""Largest first. The first is only for a single product of 16-bit tensors whose columns can be split."""


def tile_of(operator: Operator, layout: LaunchLayout, device: torch.device) -> Tile:
    """The largest tile whose loads, at each stage of the pipeline, fit in shared memory."""
    ops, products = operator.ops, operator.named(PRODUCTS)
    value_widths = [1 << (layout.widths[i] - 1).bit_length() for i in operator.named(["attend"])]
    value_columns = min(128, max((16, *value_widths)))

    def loaded(root: int) -> int:
        """Shared bytes per element of a factor: those of the tensors it reads, and 4 if it is computed."""
        tensors = [i for i in operator.named(TENSORS, operator.needed([root])) if ops[i].wide]
        return sum(getattr(torch, ops[i].dtype).itemsize for i in tensors) + (0 if root in tensors else 4)

    def fits(tile: Tile) -> bool:
        sizes = [
            tile.columns * (value_columns * loaded(ops[i].args[1]) + tile.rows * loaded(ops[i].args[0]))
            if ops[i].name == "attend"
            else tile.depth * (tile.rows * loaded(ops[i].args[0]) + tile.columns * loaded(ops[i].args[1]))
            for i in products
        ]
        splits = 2 if any(ops[ops[i].args[1]].dtype == "float32" for i in products) else 1
        return tile.stages * splits * max(sizes, default=0) <= target.shared_bytes(device)

    is_plain = len(products) == 1 and operator.divides and ops[ops[products[0]].args[1]].dtype != "float32"
    candidates = _TILES if is_plain else _TILES[1:]
    return next(filter(fits, candidates), _TILES[-1])._replace(value_columns=value_columns)


def parts_of(operator: Operator, layout: LaunchLayout, tile: Tile, device: torch.device) -> int:
    """How many programs share a block of rows. Each repeats the sweeps whose columns cannot be split."""
    if not operator.divides:
        return 1
    tiles = max(
        ceil_div(layout.widths[sweep.along], tile.columns) for sweep in operator.sweeps if sweep.stores
    )
    if all(sweep.divides or not sweep.folds for sweep in operator.sweeps):
        return tiles
    blocks = math.prod(layout.batch) * ceil_div(layout.rows, tile.rows)
    return min(tiles, ceil_div(_PROGRAMS_PER_MULTIPROCESSOR * target.multiprocessors(device), blocks))


@functools.cache
def _kernel(operator: Operator, batch_dimensions: int) -> Any:
    text = source_of(operator, batch_dimensions)
    name = f"<twinyoke fused {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)  # Triton reads it back.
    names = {**vars(functions), "__name__": __name__, "tl": tl, "product": product, "INF": INF}
    exec(compile(text, name, "exec"), names)
    return kernel(names["fused"])


def run(
    operator: Operator, layout: LaunchLayout, tensors: Sequence[Tensor], numbers: Sequence[float]
) -> None:
    """`tensors` are the inputs and then the outputs."""
    device, padding = tensors[-1].device, max(0, _LEAST_BATCH_DIMENSIONS - len(layout.batch))
    tile = tile_of(operator, layout, device)
    parts, batch = parts_of(operator, layout, tile, device), (1,) * padding + layout.batch
    programs = tasks = math.prod(batch) * ceil_div(layout.rows, tile.rows) * parts
    if kept := sum(layout.widths[i] for i in in_scratch(operator)):
        programs = min(tasks, _PROGRAMS_PER_MULTIPROCESSOR * target.multiprocessors(device))
    scratch = torch.empty(max(1, programs * tile.rows * kept), dtype=torch.float32, device=device)
    widths = [layout.widths[i] for i in with_widths(operator)]
    strides = [stride for of_tensor in layout.strides for stride in (0,) * padding + of_tensor]
    sizes = (layout.rows, tasks, parts, *batch, *widths, *strides)
    with on_device(device):
        launch(_kernel(operator, len(batch)), programs, tile, scratch, *tensors, *numbers, *sizes)
