"""What every Triton kernel here is written with: rows of strided tensors, and products."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl

INF = tl.constexpr(math.inf)
LOG2_E = tl.constexpr(math.log2(math.e))
FLOOR = tl.constexpr(-3e38)
"""Where a running maximum starts. It is finite, so that a masked score minus it is -inf and not NaN."""


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, except that a new value of an `int` or `tl.int64` argument compiles nothing.

    Triton compiles anew when an integer becomes 1, or a multiple of 16. That is wanted for strides, and
    cannot be turned off inside a tuple, so lengths are never passed in one. An `int` has 32 bits.
    """
    parameters = inspect.signature(function).parameters.values()
    lengths = [given.name for given in parameters if given.annotation is int or given.annotation is tl.int64]
    return triton.jit(function, do_not_specialize=lengths)


def launch(kernel: Any, programs: int, tile: Any, *arguments: object, **options: int) -> None:
    """On the current stream. `tile` is the kernel's last argument, and has its `warps` and `stages`."""
    kernel[(programs,)](*arguments, constants(tile), num_warps=tile.warps, num_stages=tile.stages, **options)


@functools.lru_cache(maxsize=None, typed=True)
def constants(tile: Any) -> Any:
    return tile._make(map(tl.constexpr, tile))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


End: TypeAlias = None
"""The last field of any record that holds a `Strided`. Triton 3.6 forgets the constants of an inner tuple,
such as a stride of 1, unless a constant of the outer one follows them. Nor can it compare such a record
with None, so one that is not needed is passed with its fields None."""


class Strided(NamedTuple):
    """A tensor of [batch, heads, tokens, columns], with its strides in elements."""

    data: Any
    batch: int
    head: int
    token: int
    column: int
    columns: int


def strided(x: torch.Tensor) -> Strided:
    return Strided(x, *x.stride(), x.shape[3])  # type: ignore[call-arg]


@triton.jit
def _addresses(
    x: Strided, batch: tl.tensor, head: tl.tensor, tokens: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> Any:
    rows = batch.to(tl.int64) * x.batch + head.to(tl.int64) * x.head + tokens.to(tl.int64) * x.token
    columns = tl.arange(0, WIDTH)[None, :]
    return x.data + rows[:, None] + columns.to(tl.int64) * x.column, live[:, None] & (columns < x.columns)


@triton.jit
def load_rows(
    x: Strided, batch: tl.tensor, head: tl.tensor, tokens: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """[tokens, WIDTH], with zeros in rows that are not `live`. `head` is a scalar or a vector."""
    addresses, inside = _addresses(x, batch, head, tokens, live, WIDTH)
    return tl.load(addresses, inside, 0.0)


@triton.jit
def store_rows(
    x: Strided, batch: tl.tensor, head: tl.tensor, tokens: tl.tensor, live: tl.tensor, rows: tl.tensor
) -> None:
    addresses, inside = _addresses(x, batch, head, tokens, live, rows.shape[1])
    tl.store(addresses, rows.to(x.data.dtype.element_ty), inside)


@triton.jit
def flat(
    batch: tl.tensor, heads: tl.tensor, head: tl.tensor, length: tl.tensor, index: tl.tensor
) -> tl.tensor:
    """An offset into a contiguous [batch, heads, length]."""
    return (batch.to(tl.int64) * heads + head) * length + index


@triton.jit
def real_keys(
    mask: tl.tensor, batch: tl.tensor, keys: tl.tensor, tokens: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Which of the `live` tokens are not padding. `mask` is contiguous [batch, keys], or None."""
    if mask is not None:
        live = tl.load(mask + batch.to(tl.int64) * keys + tokens, live, 0) != 0
    return live


@triton.jit
def product(a: tl.tensor, b: tl.tensor, onto: tl.tensor = None) -> tl.tensor:
    """onto + a b on the matrix units, with `a` rounded to b's type and sums in float32.

    Those units keep 11 bits of a float32, so each factor is split in two and three products are summed.
    """
    return tl.dot(a.to(b.dtype), b, onto, input_precision="tf32x3")
