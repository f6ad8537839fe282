"""Make Triton's interpreter compute as a GPU does, check every address, and run faster.

As it comes, it multiplies bfloat16 as if the bits were integers, truncates where a GPU rounds, keeps all of
a TF32 operand's bits, and lets NaN win a maximum. Import this only with TRITON_INTERPRET=1.
"""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, TensorHandle

_extents = []
"""The first byte, and one past the last, of each tensor that the running kernel was given."""


def _widened(x):
    if x.dtype.scalar == tl.bfloat16:
        return (x.data.astype(np.uint32) << 16).view(np.float32)
    return x.data.astype(np.float32)


def _cast(self, source, to, stock=InterpreterBuilder.cast_impl):
    if source.dtype.scalar == tl.bfloat16:
        return stock(self, TensorHandle(_widened(source), tl.float32), to)
    if to.scalar == tl.bfloat16:
        rounded = torch.from_numpy(np.array(source.data, np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
    return stock(self, source, to)


def _dot(self, a, b, onto, precision, _):
    factors = [_widened(a), _widened(b)]
    if a.dtype.scalar == tl.float32 and precision == ir.INPUT_PRECISION.TF32:
        factors = [(x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in factors]
    return TensorHandle(factors[0] @ factors[1] + onto.data, tl.float32)


def _checked(access, mask_position):
    def checked(self, pointers, *rest):
        addresses = pointers.data[np.broadcast_to(rest[mask_position].data, pointers.data.shape)]
        if addresses.size:
            low, high = addresses.min(), addresses.max()
            assert any(start <= low and high < end for start, end in _extents), "out of bounds"
        return access(self, pointers, *rest)

    return checked


def _extents_of(argument):
    if isinstance(argument, tuple):
        return [extent for field in argument for extent in _extents_of(field)]
    if not isinstance(argument, torch.Tensor) or not argument.numel():
        return []
    last = sum((size - 1) * stride for size, stride in zip(argument.shape, argument.stride(), strict=True))
    return [(argument.data_ptr(), argument.data_ptr() + (last + 1) * argument.itemsize)]


def _launch(self, *arguments, stock=GridExecutor.__call__, **options):
    _extents[:] = _extents_of(arguments)
    with np.errstate(all="ignore"):
        stock(self, *arguments, **options)


def _patch_lang(function, stock=interpreter._patch_lang):
    """Patch `tl` and `tl.core` once per launch. Triton does so in every call, which is slow."""
    scope = stock(function)
    interpreter._patch_builtin(tl.core, interpreter.interpreter_builder, scope)
    interpreter._patch_lang_core(tl.core, scope)
    scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
    return scope


def _remembered_block_type(self, element, shape, stock=tl.block_type.__init__, known={}):  # noqa: B006
    """Triton builds several types for every op, which takes longer than the op."""
    key = element.name, *[getattr(extent, "value", extent) for extent in shape]
    if key not in known:
        stock(self, element, shape)
        known[key] = dict(vars(self))
    vars(self).update(known[key])


def _remembered_tensor(self, handle, type, stock=tl.tensor.__init__, known={}):  # noqa: B006
    if type.name not in known:
        stock(self, None, type)
        known[type.name] = dict(vars(self))
    vars(self).update(known[type.name], handle=handle)


def _numpy_dtype(type, stock=interpreter._get_np_dtype, known={}):  # noqa: B006
    return known[type.name] if type.name in known else known.setdefault(type.name, stock(type))


def _equal_types(self, other, stock=tl.dtype.__eq__):
    return self is other or stock(self, other)


def install():
    tl.block_type.__init__, tl.tensor.__init__ = _remembered_block_type, _remembered_tensor
    interpreter._get_np_dtype, tl.dtype.__eq__ = _numpy_dtype, _equal_types
    InterpreterBuilder.cast_impl = _cast
    InterpreterBuilder.create_dot = _dot
    InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    InterpreterBuilder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    InterpreterBuilder.create_masked_load = _checked(InterpreterBuilder.create_masked_load, 0)
    InterpreterBuilder.create_masked_store = _checked(InterpreterBuilder.create_masked_store, 1)
    GridExecutor.__call__ = _launch
    InterpretedFunction.__call__ = lambda self, *args, **options: self.rewrite()(*args, **options)
    interpreter._patch_lang = _patch_lang
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
