"""The SVD's reflectors on the host: making them, and applying them. Each call is on one thread."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from twinyoke.arrays import Array
from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.codegen.code import CACHE_LINE, round_up
from twinyoke.kernels.cpu.linalg import chase, diamonds
from twinyoke.kernels.cpu.linalg.panel import ROW_MULTIPLE, Panel
from twinyoke.kernels.cpu.target import Target, host_target
from twinyoke.kernels.cpu.threads import run_here

from . import host, products
from .products import parts_of


def _target() -> Target:
    target = host_target()
    assert target is not None
    return target


def planes_of(a: Array) -> tuple[Array, ...]:
    return (a.real, a.imag) if a.dtype.kind == "c" else (a,)


@functools.cache
def _kernel(source: Any, dtype: np.dtype[Any], *more: int) -> jit.Kernel:
    parts = 2 if dtype.kind == "c" else 1
    return jit.load(source(host.PRECISIONS[dtype.char.lower()], parts, *more), _target())


def _lanes(real: Array) -> int:
    return _target().lanes * 4 // real.itemsize


def _odd_lines(count: int, itemsize: int) -> int:
    """At least `count`. Rows an odd number of cache lines apart spread over all of a cache's sets."""
    line = CACHE_LINE // itemsize
    return (-(-count // line) | 1) * line


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any], make: Callable[..., Array] = np.empty) -> Array:
    size = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    memory = make(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)


def workspace(rows: int, columns: int, dtype: np.dtype[Any]) -> Array:
    """Zeros, in rows that start on cache lines."""
    return _aligned((rows, _odd_lines(columns, dtype.itemsize)), dtype, np.zeros)[:, :columns]


def load(into: Array, source: Array, *, scale: float = 1.0) -> None:
    host.copy(into[:, : source.shape[1]], source, scale=scale)


def factor_rows(panel: Array, *, left: int = 0) -> None:
    """Turn the rows in V's place, from column `left` on, into a panel."""
    v, t, lower = parts_of(panel)
    v = v[:, left:]
    (height, length), parts = v.shape, planes_of(v)
    lanes, rows = _lanes(parts[0]), round_up(height, ROW_MULTIPLE)
    padded, side = round_up(max(length, rows), lanes), round_up(rows, lanes)
    stride = _odd_lines(padded + 3 * side, parts[0].itemsize)
    planes = _aligned((len(parts), rows, stride), parts[0].dtype)
    planes[:, :, length:] = planes[:, height:] = 0
    for plane, part in zip(planes, parts, strict=True):
        plane[:height, :length] = part
    run_here(_kernel(Panel, panel.dtype), (planes.ctypes.data, rows * stride, stride, rows, padded, side))
    for into, first in ((v, 0), (t, padded), (lower, padded + side)):
        for plane, part in zip(planes, planes_of(into), strict=True):
            part[:] = plane[:height, first : first + into.shape[1]]


def factor_columns(panel: Array, *sides: Array, top: int) -> None:
    """The same for the columns that `products.project` left in `sides`, from row `top` of the first."""
    first = 0
    for side in (sides[0][top:], *sides[1:]):
        host.copy(panel[:, first : first + len(side)], side[:, len(panel) :].conj().T)
        first += len(side)
    factor_rows(panel)


def add_up(pair: Array, right: Array, *partials: Array, left: int) -> None:
    """pair = [V; the sum of the strips' shares]"""
    total = pair[len(right) :, left:]
    pair[: len(right), left:] = parts_of(right)[0]
    if len(partials) == 1:
        total[:] = partials[0][:, left:]
        return
    np.add(partials[0][:, left:], partials[1][:, left:], out=total)
    for partial in partials[2:]:
        total += partial[:, left:]


def regroup(group: Array) -> None:
    """Make one panel of several, whose V lie one above the other."""
    v, t, _ = parts_of(group)
    gram = np.zeros(t.shape, t.dtype)
    host.update(gram, v, v, triangle=True)
    t[:] = np.eye(len(t))
    host.solve(t, -gram, unit=True)


def stack_triangle(into: Array, *panels: Array) -> None:
    """The whole L of an LQ factorization by panels. `into` holds zeros."""
    top = 0
    for panel in panels:
        rows = slice(top, top + len(panel))
        into[rows, :top], into[rows, rows] = panel[:, :top], parts_of(panel)[2]
        top += len(panel)


class Band:
    """A lower band matrix, with room for the bulges that chasing it makes."""

    def __init__(self, size: int, band: int, dtype: np.dtype[Any]) -> None:
        self.size, self.band, self.dtype = size, band, dtype
        parts = planes_of(np.empty(0, dtype))
        real, self._vectors = parts[0].dtype, -(-band // _lanes(parts[0]))
        self._stride = _odd_lines(2 * band + self._vectors * _lanes(parts[0]), real.itemsize)
        # Each row starts one place further right than the last, so the storage looks like a dense matrix.
        rows = size + band
        memory = _aligned((len(parts), round_up((rows + 1) * (self._stride + 1), CACHE_LINE)), real, np.zeros)
        strides = memory.strides[0], self._stride * real.itemsize, real.itemsize
        self._planes = np.lib.stride_tricks.as_strided(memory, (len(parts), rows, rows), strides)
        self._counters: dict[int, Array] = {}

    def put(self, top: int, left: int, block: Array) -> None:
        for plane, part in zip(self._planes, planes_of(block), strict=True):
            plane[top : top + len(block), left : left + block.shape[1]] = part

    def diagonal(self, offset: int) -> Array:
        real, *imaginary = self._planes[:, : self.size, : self.size].diagonal(offset, 1, 2).astype(float)
        entries: Array = real + 1j * imaginary[0] if imaginary else real
        return entries

    def chase(self, _: Array, *kept: Array, sweeps: tuple[int, int], together: int) -> None:
        """Threads that call this with the same sweeps share them. `kept` get each side's reflectors."""
        first, count, together = sweeps[0], sweeps[1] - sweeps[0], min(together, chase.MAX_GROUP)
        counters = self._counters.setdefault(first, np.zeros((count + 1, chase.COUNTER_STRIDE), np.int64))
        planes, (left, right) = self._planes, [side.ctypes.data for side in kept] or (0, 0)
        words = chase.ChaseArguments(
            planes.ctypes.data, planes.strides[0] // planes.itemsize, self._stride, self.size, self.band,
            first, count, together, counters.ctypes.data,
            left, right, kept[0].strides[0] // kept[0].itemsize if kept else 0, _sched_yield(),
        )  # fmt: skip
        run_here(_kernel(chase.Chase, self.dtype, self._vectors), words)


@functools.cache
def _sched_yield() -> int:
    return (
        (ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0) if os.name == "posix" else 0
    )


def unchase(x: Array, *chunks: Array, first: int, size: int, band: int) -> None:
    """Apply to the rows of x the reflectors that `Band.chase` kept, of consecutive sweeps from `first`."""
    length, parts = size - first - 1, planes_of(x)
    x = x[:, first + 1 : size].view(parts[0].dtype)
    width = _target().tile_vectors * _lanes(x) // len(parts)
    rows = (length + band + diamonds.OVERHANG) * len(parts)
    panels = _aligned((-(-len(x) // width), rows, width), x.dtype)
    panels[:, x.shape[1] :] = panels[-1] = 0
    pairs = [
        (vectors := x[i * width : (i + 1) * width], panel[: x.shape[1], : len(vectors)])
        for i, panel in enumerate(panels)
    ]
    for vectors, panel in pairs:
        host.copy(panel, vectors.T)
    skipped = sum(map(len, chunks))
    for chunk in reversed(chunks):
        skipped -= len(chunk)
        words = diamonds.DiamondArguments(
            panels[0, skipped * len(parts)].ctypes.data, rows * width, len(panels), length - skipped, band,
            chunk.ctypes.data, chunk.strides[0] // chunk.itemsize, len(chunk),
        )  # fmt: skip
        run_here(_kernel(diamonds.Diamonds, chunk.dtype), words)
    for vectors, panel in pairs:
        host.copy(vectors, panel.T)


_ALGEBRA = products.Algebra(lambda like, *shape: np.zeros(shape, like.dtype), host.subtract)
OPERATIONS: dict[str, Callable[..., None]] = {
    **{name: functools.partial(product, _ALGEBRA) for name, product in products.OPERATIONS.items()},
    **{
        function.__name__: function
        for function in (load, factor_rows, factor_columns, add_up, regroup, stack_triangle, unchase)
    },
}
