"""Multiply by a weight: `matmul(x, Weight.pack(data, "q8_0"))`, or `matmul_jobs` for memory at an address."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..codegen import jit
from ..target import Target
from ..threads import Job, run, token_span
from .floating import FloatProduct
from .formats import BLOCK_FORMATS
from .integer import IntegerProduct
from .panels import MAX_SPAN, Product, Shape, Stack


class Format(jit.Source, Protocol):
    """A way to store weights, and the kernel that multiplies by them. Its arguments are a `Product`."""

    @property
    def block(self) -> tuple[int, int, int]:
        """The unit of storage: how many rows are interleaved, and each row's weights and bytes."""

    def best_target(self) -> Target | None: ...

    def tile(self, target: Target) -> tuple[int, int]:
        """The register tile: tokens, and vectors of weight rows."""

    def prepare(
        self, x: Stack, shape: Shape, target: Target, workspace: Callable[[int], int]
    ) -> tuple[list[Job], Stack]:
        """The jobs that put float32 activations in the kernel's form, and where they leave them."""


FORMATS: dict[str, Format] = {
    **{dtype: FloatProduct(dtype) for dtype in ("float32", "float16", "bfloat16")},
    **{name: IntegerProduct(name) for name in BLOCK_FORMATS},
}


@dataclass(frozen=True)
class Weight:
    """[outer, inner, row, depth]: matrices in `nn.Linear`'s layout, each row a contiguous run of blocks."""

    format: Format
    target: Target
    shape: Shape
    data: Stack
    keep: object = None
    """Whatever must stay alive for the address in `data` to hold."""

    @staticmethod
    def pack(data: NDArray[Any], name: str, target: Target | None = None) -> Weight:
        """From [..., row, depth] floats, or from [..., row, byte] uint8 in any format. NumPy has no bfloat16.

        Contiguous data is in the layout that the kernels read, so it is shared and not copied.
        """
        if name not in FORMATS:
            raise ValueError(f"there is no kernel for {name} weights, only for {', '.join(FORMATS)}")
        if (target := target or FORMATS[name].best_target()) is None:
            raise ValueError(f"this CPU lacks the instructions for {name} weights")
        if data.dtype.name not in (name, "uint8") or not 2 <= data.ndim <= 4:
            raise ValueError(f"{name} weights cannot be {data.dtype} of shape {data.shape}")
        stored = _four_dimensional(data).view(np.uint8)
        (outer, inner, rows, row_bytes), (interleaved, block, block_bytes) = stored.shape, FORMATS[name].block
        if not stored.size or rows % interleaved or row_bytes % block_bytes:
            raise ValueError(f"{rows} rows of {row_bytes} bytes are not whole blocks of {name}")
        shape = outer, inner, rows, row_bytes // block_bytes * block
        return Weight(FORMATS[name], target, shape, _stack(stored), stored)


def matmul_jobs(
    x: Stack, shape: Shape, weight: Weight, out: Stack, threads: int, workspace: Callable[[int], int]
) -> list[Job]:
    """out = x @ weight^T in float32, as jobs to run one after another. `shape` is that of `x`.

    Where the weight has fewer matrices along a dimension, consecutive ones of `x` share each.
    `workspace` gives the address of so many bytes.
    """
    (outer, inner, tokens, depth), rows, target = shape, weight.shape[2], weight.target
    height, vectors = weight.format.tile(target)
    jobs, prepared = weight.format.prepare(x, shape, target, workspace)
    panels = outer * inner * -(-rows // (vectors * target.lanes))
    span = token_span(tokens, height, MAX_SPAN, panels, threads)
    sharing = outer // weight.shape[0], inner // weight.shape[1]
    product = Product(weight.data, prepared, out, inner, *sharing, rows, tokens, depth, span)
    return [*jobs, Job(jit.load(weight.format, target), panels * -(-tokens // span), product, weight)]


def matmul(x: NDArray[np.float32], weight: Weight, threads: int = 1) -> NDArray[np.float32]:
    """[..., token, depth] @ weight^T, as [..., token, row]. `x` has at most four dimensions."""
    stored, buffers = _four_dimensional(np.asarray(x, np.float32)), []
    outer, inner, tokens, depth = stored.shape[-4:]
    if x.ndim > 4 or depth != weight.shape[3] or outer % weight.shape[0] or inner % weight.shape[1]:
        raise ValueError(f"x of shape {x.shape} does not fit a weight of shape {weight.shape}")

    def workspace(size: int) -> int:
        buffers.append(np.empty(size, np.uint8))
        return buffers[-1].ctypes.data

    out = np.empty((*x.shape[:-1], weight.shape[2]), np.float32)
    if out.size:
        into = _stack(out.reshape(outer, inner, tokens, -1))
        for job in matmul_jobs(_stack(stored), stored.shape, weight, into, threads, workspace):
            run([job], threads)
    return out


def _four_dimensional(array: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(array).reshape((1,) * (4 - array.ndim) + array.shape)


def _stack(array: NDArray[Any]) -> Stack:
    return Stack(array.ctypes.data, *array.strides[:3])
