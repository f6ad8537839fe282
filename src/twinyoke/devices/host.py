"""The operations of `device.py` on NumPy views, each on one thread.

The tile that changes has contiguous rows; the others may have any strides.
"""

import functools
import logging
import struct
from typing import Any

import numpy as np
import scipy.linalg

from twinyoke.arrays import Array
from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.codegen.values import Precision
from twinyoke.kernels.cpu.linalg import dense
from twinyoke.kernels.cpu.matmul.update import MAX_THIN_SIDE, MIN_LONG_SIDE, Narrow, Short, Update
from twinyoke.kernels.cpu.target import host_target
from twinyoke.kernels.cpu.threads import run_here

from . import blas
from .device import NotPositiveDefinite

log = logging.getLogger("twinyoke")

PRECISIONS: dict[str, Precision] = {"f": "float32", "d": "float64"}
_LAPACK_LEAF = 63
"""The largest factor given to LAPACK. Below 64 OpenBLAS uses one thread, whatever its global setting."""


@functools.cache
def has_kernels() -> bool:
    if host_target() is None:
        log.warning("twinyoke: tiles go to NumPy and SciPy, because the kernels need AVX2 or NEON")
    return host_target() is not None


@functools.cache
def _kernel(source: Any, *kinds: str) -> jit.Kernel:
    target = host_target()
    assert target is not None
    return jit.load(source(*map(PRECISIONS.get, kinds)), target)


def _view(a: Array) -> tuple[int, int, int]:
    """The words of a `packing.View`."""
    (rows, columns), size = a.strides, a.itemsize
    return a.ctypes.data, rows // size, columns // size


def _half(size: int) -> int:
    """Near the middle, in whole register tiles."""
    return (size + 32) // 64 * 32


def copy(into: Array, source: Array, *, diagonal: int | None = None, scale: float = 1.0) -> None:
    """With `diagonal`, the column where the diagonal meets the first row, nothing right of it is written."""
    if diagonal:
        copy(into[:, :diagonal], source[:, :diagonal], scale=scale)
        into, source = into[:, diagonal:], source[:, diagonal:]
    rows, columns = into.shape
    if source.dtype.char in PRECISIONS and into.dtype.char in PRECISIONS and has_kernels():
        (bits,) = struct.unpack("q", struct.pack("d", scale))
        slope = columns if diagonal is None else 1
        kernel = _kernel(dense.Copy, source.dtype.char, into.dtype.char)
        run_here(kernel, (*_view(into), *_view(source), rows, columns, slope, bits))
        return
    with np.errstate(all="ignore"):
        wanted = True if diagonal is None else np.tri(rows, columns, dtype=np.bool_)
        np.copyto(into, source if scale == 1 else source * scale, casting="unsafe", where=wanted)


def _as_real_pairs(b: Array) -> Array:
    """Rows b and ib in turn, as reals: their dot products with a are the two parts of a conj(b)."""
    pairs = np.empty((len(b), 2, b.shape[1]), b.dtype)
    pairs[:, 0] = b
    with np.errstate(all="ignore"):
        np.multiply(pairs[:, 0], 1j, out=pairs[:, 1])
    return pairs.reshape(2 * len(b), -1).view(b.real.dtype)


def _product_for(c: Array, a: Array, b: Array) -> Any:
    rows, columns = c.shape
    if rows <= MAX_THIN_SIDE and columns >= max(rows, MIN_LONG_SIDE) and b.strides[0] == b.itemsize:
        return Short
    if columns <= MAX_THIN_SIDE and rows >= MIN_LONG_SIDE and a.strides[1] == a.itemsize:
        return Narrow
    return Update


def update(c: Array, a: Array, b: Array, *, triangle: bool = False, any_shape: bool = False) -> None:
    """`any_shape` chooses among three kernels, which repays compiling them only if many products are thin."""
    if not has_kernels():
        with np.errstate(all="ignore"):
            wanted = np.tri(len(c), len(b), dtype=np.bool_) if triangle else True
            np.subtract(c, a @ b.conj().T, out=c, where=wanted)
        return
    slope = 1
    if c.dtype.kind == "c":
        b, slope = _as_real_pairs(b), 2
        c, a = c.view(b.dtype), a.view(b.dtype)
    rows, columns = c.shape
    sizes = rows, columns, a.shape[1], slope if triangle else columns
    source = _product_for(c, a, b) if any_shape else Update
    run_here(_kernel(source, c.dtype.char), (*_view(c), *_view(a), *_view(b), *sizes))


def subtract(c: Array, a: Array, b: Array) -> None:
    """c -= a b, for any strides of a and b."""
    if not (c.size and b.size):
        return
    if c.dtype.kind != "c":
        update(c, a, b.T, any_shape=True)
        return
    if len(a) < len(b) and b.strides[1] == b.itemsize:
        # The parts of a, one above the other, so that the larger b is not copied.
        parts = np.zeros((2, *c.shape), c.dtype)
        real = c.real.dtype
        subtract(parts.reshape(2 * len(c), -1).view(real), np.concatenate([a.real, a.imag]), b.view(real))
        parts[1] *= 1j
        c += parts[0]
        c += parts[1]
        return
    a = a if a.strides[1] == a.itemsize else a.copy()
    if b.strides[1] != b.itemsize:
        update(c, a, b.T.conj(), any_shape=True)
    else:
        pairs = _as_real_pairs(b)
        update(c.view(pairs.dtype), a.view(pairs.dtype), pairs.T, any_shape=True)


def solve(x: Array, t: Array, *, lower: bool = True, unit: bool = False) -> None:
    rows, size = x.shape
    if not has_kernels():
        x[...] = scipy.linalg.solve_triangular(t.conj(), x.T, 0, lower, unit, check_finite=False).T
    elif size > dense.MAX_TRIANGLE // (2 if x.dtype.kind == "c" else 1):
        first, second = slice(_half(size)), slice(_half(size), size)
        if not lower:
            first, second = second, first
        solve(x[:, first], t[first, first], lower=lower, unit=unit)
        update(x[:, second], x[:, first], t[second, first])
        solve(x[:, second], t[second, second], lower=lower, unit=unit)
    elif not lower:
        backwards = x[:, ::-1].copy()
        solve(backwards, t[::-1, ::-1], unit=unit)
        x[:, ::-1] = backwards
    elif x.dtype.kind == "f":
        run_here(_kernel(dense.Solve, x.dtype.char), (*_view(x), *_view(t), rows, size, unit))
    elif unit or not t.diagonal().imag.any():
        # With a real diagonal, the pairs form a real triangle of twice the size.
        pairs = _as_real_pairs(t)
        if unit:
            np.fill_diagonal(pairs[1::2, ::2], 0)
        solve(x.view(pairs.dtype), pairs, unit=unit)
    else:
        with np.errstate(all="ignore"):
            phases = np.exp(1j * np.angle(t.diagonal()))
            turned = t * phases.conj()
            np.fill_diagonal(turned, np.abs(t.diagonal()))
            solve(x, turned)
            x *= phases


def factor(a: Array, *, offset: int = 0) -> None:
    """`offset` is the tile's first row in the whole matrix."""
    size, has_kernel = len(a), a.dtype.kind == "f" and has_kernels()
    if size > (dense.MAX_TRIANGLE if has_kernel else _LAPACK_LEAF):
        half = _half(size)
        first, below, second = a[:half, :half], a[half:, :half], a[half:, half:]
        factor(first, offset=offset)
        solve(below, first)
        update(second, below, below, triangle=True)
        factor(second, offset=offset + half)
        return
    failure = np.zeros(1, np.int64)
    if has_kernel:
        run_here(_kernel(dense.Factor, a.dtype.char), (*_view(a), size, failure.ctypes.data))
    else:
        blas.call("potrf", a.dtype, "U", size, a, max(size, a.strides[0] // a.itemsize), failure)
    if failure[0]:
        raise NotPositiveDefinite(offset + int(failure[0]))
