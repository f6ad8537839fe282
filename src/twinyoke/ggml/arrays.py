"""ggml's memory as NumPy arrays. Types that NumPy lacks are decoded to float32."""

import ctypes

import numpy as np

from twinyoke.arrays import Array

from .bindings import Ggml
from .devices.device import Tensor, Window

NATIVE = {"f32": "float32", "f16": "float16", "i8": "int8", "i16": "int16", "i32": "int32", "i64": "int64"}
WRITABLE = frozenset({*NATIVE, "bf16"})
_DECODE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


def is_readable(ggml: Ggml, tensor: Tensor) -> bool:
    return tensor.type in NATIVE or bool(ggml.traits[ggml.types[tensor.type]].to_float)


def stored(tensor: Tensor, address: int) -> Array:
    """A view of the tensor as it lies at `address`. A quantized block is one opaque item."""
    dtype = NATIVE.get(tensor.type, "uint16" if tensor.type == "bf16" else f"V{tensor.block_bytes}")
    raw = np.frombuffer(memoryview((ctypes.c_char * tensor.span).from_address(address)), np.uint8)
    return np.ndarray(tensor.blocks, dtype, raw, 0, tensor.strides)


def decoded(ggml: Ggml, tensor: Tensor, address: int) -> Array:
    """A view where the type is NumPy's, and otherwise a copy."""
    items = stored(tensor, address)
    if tensor.type in NATIVE:
        return items
    dense, result = np.ascontiguousarray(items), np.empty(tensor.shape, np.float32)
    _DECODE(ggml.traits[ggml.types[tensor.type]].to_float)(dense.ctypes.data, result.ctypes.data, result.size)
    return result


def blank(tensor: Tensor) -> Array:
    return np.empty(tensor.shape, NATIVE.get(tensor.type, "float32"))


def bf16_bits(x: Array) -> Array:
    """float32 rounded to the nearest bfloat16, ties to even, as uint16."""
    bits = x.view(np.uint32)
    return np.where(np.isnan(x), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)


def window_of(view: Tensor) -> Window | None:
    """Where a view lies among its root's elements; None if it cuts across them."""
    root, size = view.root, view.block_bytes
    if root is None or root.type != view.type or not root.is_contiguous:
        return None
    offset = view.address - root.address
    is_aligned = all(stride % size == 0 for stride in (offset, *view.strides))
    if not is_aligned or (view.block > 1 and not view.has_dense_rows):
        return None
    *outer, last = (stride // size for stride in view.strides)
    return Window(view.shape, (*(stride * view.block for stride in outer), last), offset // size * view.block)
