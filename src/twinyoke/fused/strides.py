"""The strides that eager torch gives a result, which decide whether `view` works and `contiguous` copies.

Most ops order a result's dimensions as their operands' are ordered, but each has its exceptions. So torch is
asked, by running the op on stand-ins with at most two elements along each dimension.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .nodes import Shape

_ALWAYS_CONTIGUOUS = {
    "matmul", "__matmul__", "linalg_matmul", "mm", "bmm", "addmm", "baddbmm", "linear",
    "new_full", "new_zeros", "new_ones",
}  # fmt: skip
_NEED_WHOLE_ROWS = {"layer_norm", "rms_norm", "var", "std"}
"""Their other arguments depend on the length of a row."""


@functools.lru_cache(maxsize=1024)
def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def result_strides(
    function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], shape: Shape
) -> Shape:
    """Of `function(*args, **kwargs)`, which has `shape`. Only the tensors' layouts are read."""
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    if name in _ALWAYS_CONTIGUOUS or (
        name != "einsum" and all(x.stride() == contiguous_strides(x.shape) for x in tensors)
    ):
        return contiguous_strides(shape)

    def small(x: Any) -> Any:
        return (
            _stand_in(x.shape, x.stride(), x.dtype, name in _NEED_WHOLE_ROWS) if isinstance(x, Tensor) else x
        )

    if name == "to":  # Its arguments may name a device, and the stand-ins are on the CPU.
        sample = small(args[0]).clone()
    else:
        sample = function(
            *map(small, args), **{key: small(x) for key, x in kwargs.items() if key != "device"}
        )
    sampled = (sample if isinstance(sample, Tensor) else sample.values).stride()
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (sampled[dim], shape[dim])):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


@functools.lru_cache(maxsize=256)
def _stand_in(shape: Shape, strides: Shape, dtype: torch.dtype, whole_rows: bool) -> Tensor:
    """A small tensor whose strides have the same order, and leave gaps or are 0 in the same places."""
    sizes = [size if whole_rows and dim == len(shape) - 1 else min(size, 2) for dim, size in enumerate(shape)]
    small_strides, extent, small_extent = {0: 0}, 1, 1
    for stride, size, small_size in sorted(zip(strides, shape, sizes, strict=True)):
        small_stride = small_strides.setdefault(stride, small_extent + (stride != extent))
        if stride and size > 1:
            extent, small_extent = stride * size, small_stride * small_size
    memory = torch.ones(small_extent * 2, dtype=dtype, device="cpu")
    return memory.as_strided(sizes, [small_strides[stride] for stride in strides])
