"""Arithmetic and elementary functions."""

import math
from collections.abc import Callable
from functools import partial

import torch

from ..nodes import BadOperands, Node, Operand, Unfusable, apply, cast, operand, promoted, where
from .registry import quotient_type, real, rule


def _arithmetic(name: str, a: Operand, b: Operand, alpha: float = 1) -> Node:
    dtype = quotient_type(promoted(a, b)) if name == "div" else promoted(a, b)
    has_bool = any(isinstance(x, bool) or getattr(x, "dtype", None) == torch.bool for x in (a, b))
    if dtype == torch.bool or (name == "sub" and has_bool):
        raise BadOperands("it is not fused for bools")
    if isinstance(alpha, float) and not dtype.is_floating_point:
        raise BadOperands("its alpha is no integer")
    right = operand(b, dtype) if alpha == 1 else operand(b, dtype) * operand(alpha, dtype)
    return cast(apply(name, operand(a, dtype), right), dtype)


@rule("add", "__add__", "__radd__")
def _add(input: Operand, other: Operand, *, alpha: float = 1) -> Node:
    return _arithmetic("add", input, other, alpha)


@rule("sub", "subtract", "__sub__")
def _sub(input: Operand, other: Operand, *, alpha: float = 1) -> Node:
    return _arithmetic("sub", input, other, alpha)


@rule("rsub", "__rsub__")
def _rsub(input: Operand, other: Operand) -> Node:
    return _arithmetic("sub", other, input)


@rule("mul", "multiply", "__mul__", "__rmul__")
def _mul(input: Operand, other: Operand) -> Node:
    return _arithmetic("mul", input, other)


@rule("div", "divide", "true_divide", "__truediv__", "__div__")
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode:
        raise Unfusable("it is not fused with a rounding mode")
    return _arithmetic("div", input, other)


@rule("__rtruediv__", "__rdiv__")
def _rdiv(input: Operand, other: Operand) -> Node:
    return _arithmetic("div", other, input)


@rule()
def maximum(input: Node, other: Node) -> Node:
    return _arithmetic("maximum", input, other)


@rule()
def minimum(input: Node, other: Node) -> Node:
    return _arithmetic("minimum", input, other)


@rule("pow", "__pow__")
def _pow(input: Node, exponent: float) -> Node:
    if not isinstance(input, Node) or not isinstance(exponent, (int, float)) or not 0 < abs(exponent) <= 64:
        raise Unfusable("it is fused only for a Python number from -64 to 64, other than 0, as the exponent")
    x, size = real(input), abs(exponent)
    if size == 0.5:
        result = apply("sqrt", x)
    elif size % 1:
        base = where(apply("eq", x, -math.inf), math.inf, x)
        at_zero = apply("eq", x, 0.0)
        result = apply("exp", apply("log", where(at_zero, 1.0, base)) * operand(size, x.dtype))
        result = where(at_zero, 0.0, result)
    else:
        result = x
        for bit in f"{int(size):b}"[1:]:
            result = result * result * x if bit == "1" else result * result
    return cast(result if exponent > 0 else 1.0 / result, input.dtype)


@rule()
def _square(input: Node) -> Node:
    return _mul(input, input)


@rule("clamp", "clip", "clamp_min")
def clamp(input: Node, min: "Operand | None" = None, max: "Operand | None" = None) -> Node:
    if min is None and max is None:
        raise BadOperands("it has no limit")
    for limit, name in ((min, "maximum"), (max, "minimum")):
        if limit is not None:
            dtype = promoted(input, limit)
            if dtype == torch.bool:
                raise BadOperands("it is not fused for bools")
            x, bound = operand(input, dtype), operand(limit, dtype)
            inside = x >= bound if name == "maximum" else x <= bound
            input = cast(where(inside, x, apply(name, x, bound)), dtype)
    return input


@rule()
def _clamp_max(input: Node, max: Operand) -> Node:
    return clamp(input, max=max)


def _signed(name: str, input: Node) -> Node:
    if input.dtype == torch.bool:
        raise BadOperands("it is not fused for bools")
    return cast(apply(name, operand(input, input.dtype)), input.dtype)


def _elementary(formula: Callable[[Node], Node], input: Node) -> Node:
    """Integers are promoted to the default float type, as in torch."""
    dtype = quotient_type(input.dtype)
    return cast(formula(operand(input, dtype)), dtype)


def _rounded(name: str, input: Node) -> Node:
    return cast(apply(name, real(input)), input.dtype)


def erf(x: Node) -> Node:
    if x.dtype == torch.float64:
        raise Unfusable("the kernels' erf has only float32's precision")
    return apply("erf", x)


rule("neg", "negative", "__neg__")(partial(_signed, "neg"))
rule("abs", "absolute", "__abs__")(partial(_signed, "abs"))
rule("erf")(partial(_elementary, erf))
rule("rsqrt")(partial(_elementary, lambda x: 1.0 / apply("sqrt", x)))
rule("reciprocal")(partial(_elementary, lambda x: 1.0 / x))
for _name in ("floor", "ceil", "round"):
    rule(_name)(partial(_rounded, _name))
for _name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid"):
    rule(_name)(partial(_elementary, partial(apply, _name)))
