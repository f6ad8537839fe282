"""Reductions, softmax and norms along the row."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..nodes import BadOperands, Node, Unfusable, apply, cast, operand, reduce, where
from .arithmetic import clamp, maximum, minimum, quotient
from .registry import Extreme, Squeezed, real, rule


def _along_row(input: Node, dim: Any, dtype: Any = None) -> Node:
    """`input` in its working type, if `dim` is its last dimension."""
    dims = dim if isinstance(dim, (tuple, list)) else [dim]
    if any(isinstance(axis, int) and not -len(input.shape) <= axis < len(input.shape) for axis in dims):
        raise BadOperands("it has no such dimension")
    if len(dims) != 1 or dims[0] not in (-1, len(input.shape) - 1):
        raise Unfusable("only reductions over the last dimension are fused")
    return real(cast(input, dtype or input.dtype))


def _reduced(x: Node, dtype: torch.dtype, keepdim: bool) -> Node | Squeezed:
    return cast(x, dtype) if keepdim else Squeezed(cast(x, dtype), -1)


def _average(x: Node, correction: float = 0) -> Node:
    return reduce("sum", x) / operand(max(x.width - correction, 0), x.dtype)


@rule()
def _sum(input: Node, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Node | Squeezed:
    return _reduced(reduce("sum", _along_row(input, dim, dtype)), dtype or input.dtype, keepdim)


@rule()
def _mean(input: Node, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Node | Squeezed:
    return _reduced(_average(_along_row(input, dim, dtype)), dtype or input.dtype, keepdim)


@rule()
def _amax(input: Node, dim: Any = (), keepdim: bool = False) -> Node | Squeezed:
    return _reduced(reduce("amax", _along_row(input, dim)), input.dtype, keepdim)


@rule()
def _amin(input: Node, dim: Any = (), keepdim: bool = False) -> Node | Squeezed:
    return _reduced(-reduce("amax", -_along_row(input, dim)), input.dtype, keepdim)


@rule()
def _max(input: Node, dim: Any = None, keepdim: bool = False) -> Node | Extreme:
    return maximum(input, dim) if isinstance(dim, Node) else Extreme(_amax(input, dim, keepdim))


@rule()
def _min(input: Node, dim: Any = None, keepdim: bool = False) -> Node | Extreme:
    return minimum(input, dim) if isinstance(dim, Node) else Extreme(_amin(input, dim, keepdim))


def _root(x: Node) -> Node:
    """A square root whose gradient is 0 at 0, as in torch's norms."""
    return where(apply("eq", x, 0.0), 0.0, apply("sqrt", where(apply("eq", x, 0.0), 1.0, x)))


def _spread(finish: Callable[[Node, Node], Node]) -> Callable[..., Node | Squeezed]:
    """torch takes a variance in float64. To match it in float32, each row is first mapped onto [-1, 1].

    Then no large mean cancels, and no square overflows or underflows. `finish` takes the variance of the
    mapped row, and the scale that it was divided by.
    """

    def spread(
        input: Node, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
    ) -> Node | Squeezed:
        x = _along_row(input, None if isinstance(dim, bool) else dim)
        high, low = reduce("amax", x) * 0.5, reduce("amax", -x) * -0.5
        scale = where(apply("eq", high, low), 1.0, high - low)
        x = (x - (high + low)) / scale
        centred = x - _average(x)
        variance = _average(centred * centred, unbiased if correction is None else correction)
        return _reduced(finish(variance, scale), input.dtype, keepdim)

    return spread


rule("var")(_spread(lambda variance, scale: variance * scale * scale))
rule("std")(_spread(lambda variance, scale: _root(variance) * scale))


@rule("norm", spaces=[torch, Tensor])
def _norm(
    input: Node, p: Any = "fro", dim: Any = None, keepdim: bool = False, out: Any = None, dtype: Any = None
) -> Node | Squeezed:
    if p not in (2, "fro") or out is not None:
        raise Unfusable("only the Euclidean norm is fused")
    x = _along_row(input, dim, dtype)
    return _reduced(_root(reduce("sum", x * x)), dtype or input.dtype, keepdim)


@rule("norm", "vector_norm", spaces=[torch.linalg])
def _linalg_norm(
    input: Node, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Node | Squeezed:
    if ord == "fro":
        raise Unfusable("only the Euclidean norm of a row is fused")
    return _norm(input, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


@rule()
def _normalize(input: Node, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Any = None) -> Node:
    norm = _norm(input, p, dim, True, out)
    assert isinstance(norm, Node)
    return quotient(input, clamp(norm, eps))


@rule()
def _logsumexp(input: Node, dim: Any, keepdim: bool = False) -> Node | Squeezed:
    x = _along_row(input, dim)
    top = reduce("amax", x)
    top = where(apply("eq", apply("abs", top), math.inf), 0.0, top)
    return _reduced(apply("log", reduce("sum", apply("exp", x - top))) + top, input.dtype, keepdim)


@rule()
def _softmax(input: Node, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Node:
    x = _along_row(input, dim, dtype)
    weights = apply("exp", x - reduce("amax", x))
    result = weights / reduce("sum", weights)
    result.scores = x
    return cast(result, dtype or input.dtype)


@rule()
def _log_softmax(input: Node, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Node:
    x = _along_row(input, dim, dtype)
    x = x - reduce("amax", x)
    return cast(x - apply("log", reduce("sum", apply("exp", x))), dtype or input.dtype)


def _centred(x: Node) -> tuple[Node, Node]:
    """`x` less its mean, and its variance, by the corrected two-pass method.

    The first mean has a rounding error, which can exceed the row's spread. The sweep that sums the squares
    also measures that error.
    """
    count = operand(x.width, x.dtype)
    x = x - reduce("sum", x) / count
    error, squares = reduce("sum", x) / count, reduce("sum", x * x) / count
    # The limit keeps the variance from being negative, or NaN where both terms overflow.
    limit = apply("minimum", squares, torch.finfo(x.dtype).max)
    return x - error, squares - apply("minimum", error * error, limit)


def _normed(input: Node, centre: bool, shape: Sequence[int], eps: float, *affine: Node | None) -> Node:
    if len(shape) > 1:
        raise Unfusable("only norms over the last dimension are fused")
    x = _along_row(input, -1)
    given = [param for param in affine if param is not None]
    if tuple(shape) != x.shape[-1:] or any(param.shape != tuple(shape) for param in given):
        raise BadOperands("its shapes do not fit")
    dtypes = {param.dtype for param in given}
    if len(dtypes) > 1 or not dtypes <= {input.dtype, x.dtype}:
        raise BadOperands("its types differ")
    x, variance = _centred(x) if centre else (x, _average(x * x))
    x = x * (1.0 / apply("sqrt", variance + operand(eps, x.dtype)))
    for name, param in zip(("mul", "add"), affine, strict=False):
        x = x if param is None else apply(name, x, cast(param, x.dtype))
    return cast(x, input.dtype)


@rule()
def _layer_norm(
    input: Node, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Node:
    return _normed(input, True, normalized_shape, eps, weight, bias)


@rule()
def _rms_norm(input: Node, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Node:
    eps = torch.finfo(real(input).dtype).eps if eps is None else eps
    return _normed(input, False, normalized_shape, eps, weight)
