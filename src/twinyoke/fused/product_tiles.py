"""A matrix product cut into tiles, which the explicit form computes one at a time."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from twinyoke.kernels.cpu.target import host_target
from twinyoke.planning.profiles import local_machine
from twinyoke.planning.report import check_count
from twinyoke.runtime import recording

from . import costs, running
from .lowering import lower
from .nodes import NAMES, cast, leaf, product
from .tiling import queue_shape

MAX_TILES = 1 << 18


@dataclass(frozen=True, eq=False)
class ProductTile:
    """`(a @ b)[rows, columns]`, not yet computed."""

    rows: slice
    columns: slice
    _left: Tensor = field(repr=False)
    _right: Tensor = field(repr=False)
    """Transposed and packed."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    @property
    def dtype(self) -> torch.dtype:
        return self._left.dtype

    def multiply(self, out: Tensor) -> None:
        """Write the tile to a buffer. It leaves one of torch's threads to the vector stage."""
        wanted = self.shape, self.dtype, "cpu"
        if not isinstance(out, Tensor) or (out.shape, out.dtype, out.device.type) != wanted:
            raise ValueError(
                f"out must be a {self.dtype} tensor of shape {list(self.shape)}, as allocate gives"
            )
        if not out.is_contiguous():
            raise ValueError("out must be contiguous, as allocate gives")
        left, right = self._left[self.rows], self._right[self.columns]
        if left.shape[1] and host_target():
            launch = lower([cast(product(leaf(left), leaf(right)), self.dtype)], out.device)
            running.run_on_cpu(launch, [out], max(1, torch.get_num_threads() - 1))
        else:
            torch.mm(left, right.T, out=out)


def matmul_tiles(a: Tensor, b: Tensor, *, shape: tuple[int, int] | None = None) -> list[ProductTile]:
    """The tiles of `a @ b`, row by row. By default they are as large as lets two stay in the cache."""
    if not isinstance(a, Tensor) or not isinstance(b, Tensor) or {a.layout, b.layout} != {torch.strided}:
        raise TypeError("a and b must be dense torch tensors")
    if not a.ndim == b.ndim == 2 or not a.is_cpu or not b.is_cpu:
        raise ValueError(
            f"a and b must be matrices on the CPU, not {list(a.shape)} and {list(b.shape)} on {a.device}"
        )
    if a.shape[1] != b.shape[0] or a.dtype != b.dtype:
        torch.mm(a, b)  # Raises torch's own error.
    if a.dtype not in NAMES or not a.dtype.is_floating_point:
        raise TypeError(f"a and b must be float32, bfloat16, float16 or float64, not {a.dtype}")
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        raise ValueError("tiles have no gradients: use torch.no_grad(), or fuse")
    if shape is not None and (not isinstance(shape, Sequence) or len(shape) != 2):
        raise ValueError(f"shape must be a tile's rows and columns, not {shape!r}")
    (m, _), n = a.shape, b.shape[1]
    height, width = shape or queue_shape(costs.host(local_machine(), 1), n, a.itemsize)
    check_count("a tile's rows", height, 1, 2**62)
    check_count("a tile's columns", width, 1, 2**62)
    tops, lefts = range(0, m, height), range(0, n, width)
    if len(tops) * len(lefts) > MAX_TILES:
        raise ValueError(f"tiles of {height} x {width} would be more than {MAX_TILES:,}: make them larger")
    if not host_target():
        recording.note(
            "tiles are multiplied by torch, because the kernels need a CPU with AVX2 or NEON", logging.WARNING
        )
    left, right = a.detach().resolve_neg(), running.along_depth(b.detach().resolve_neg().T)
    return [
        ProductTile(slice(top, min(top + height, m)), slice(first, min(first + width, n)), left, right)
        for top in tops
        for first in lefts
    ]
