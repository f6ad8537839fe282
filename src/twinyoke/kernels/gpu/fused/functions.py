"""What generated kernels call. Triton's own `libdevice` would not run under its interpreter."""

import triton
import triton.language as tl

from ..language import INF


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def row_maximum(x: tl.tensor) -> tl.tensor:
    """NaN if the row has one, as in torch. `tl.max` ignores NaN, so a sum carries it."""
    nans = tl.sum(tl.where(x != x, x, 0.0), 1, keep_dims=True)
    return tl.max(tl.where(x != x, -INF, x), 1, keep_dims=True) + nans


@triton.jit
def rounded(x: tl.tensor) -> tl.tensor:
    """To the nearest integer, ties to even. Adding 2^23 leaves a float32 no bits for a fraction."""
    size = (tl.abs(x) + 8388608.0) - 8388608.0
    return tl.where(tl.abs(x) < 8388608.0, tl.where(x > 0, size, tl.where(x < 0, size * -1.0, x)), x)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = x * (x * (x * (x * (x * (x * (1 / 720) + 1 / 120) + 1 / 24) + 1 / 6) + 0.5) + 1.0)
    return tl.where(tl.abs(x) < 0.25, series, tl.exp(x) - 1.0)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The quotient makes up for the rounding of 1 + x."""
    shifted = x + 1.0
    return tl.where((shifted == 1.0) | (x == INF), x, tl.log(shifted) * (x / (shifted - 1.0)))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    exp_minus_one = expm1(tl.where(x > 30.0, 30.0, x) * 2.0)
    return exp_minus_one / (exp_minus_one + 2.0)
