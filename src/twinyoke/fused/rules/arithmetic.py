"""Arithmetic and elementary functions."""

import math
from collections.abc import Callable
from functools import partial

import torch

from ..nodes import (
    BadOperands,
    Node,
    Operand,
    Unfusable,
    apply,
    as_type,
    cast,
    operand,
    promoted,
    where,
    working,
)
from .masks import filling
from .registry import NEEDS_DEVICE, quotient_type, real, rule


def _arithmetic(name: str, a: Operand, b: Operand, alpha: float = 1, *, on_cpu: bool = False) -> Node:
    """Beside a 16-bit float, torch keeps some scalars in float32 and rounds others to 16 bits first.

    On a GPU it keeps Python numbers. On the CPU it keeps only the second operand of mul and div, if that is
    a number or has one element. So there `x * torch.tensor(65536.0)` can be finite in float16.
    """
    dtype = quotient_type(promoted(a, b)) if name == "div" else promoted(a, b)
    has_bool = any(isinstance(x, bool) or getattr(x, "dtype", None) == torch.bool for x in (a, b))
    if dtype == torch.bool or (name == "sub" and has_bool):
        raise BadOperands("it is not fused for bools")
    if isinstance(alpha, float) and not dtype.is_floating_point:
        raise BadOperands("its alpha is no integer")

    def widened(x: Operand) -> Node:
        return operand(as_type(x, dtype) if on_cpu else x, dtype)

    is_kept = on_cpu and name in ("mul", "div") and (not isinstance(b, Node) or b.rows * b.width == 1)
    right = as_type(b, working(dtype)) if is_kept else widened(b)
    return cast(apply(name, widened(a), right if alpha == 1 else right * widened(alpha)), dtype)


@rule("add", "__add__", "__radd__")
def _add(device: torch.device, input: Operand, other: Operand, *, alpha: float = 1) -> Node:
    return _arithmetic("add", input, other, alpha, on_cpu=device.type == "cpu")


@rule("sub", "subtract", "__sub__")
def _sub(device: torch.device, input: Operand, other: Operand, *, alpha: float = 1) -> Node:
    return _arithmetic("sub", input, other, alpha, on_cpu=device.type == "cpu")


@rule("rsub", "__rsub__")
def _rsub(device: torch.device, input: Operand, other: Operand) -> Node:
    return _sub(device, other, input)


@rule("mul", "multiply", "__mul__", "__rmul__")
def _mul(device: torch.device, input: Operand, other: Operand) -> Node:
    return _arithmetic("mul", input, other, on_cpu=device.type == "cpu")


@rule("div", "divide", "true_divide", "__truediv__", "__div__")
def _div(device: torch.device, input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode:
        raise Unfusable("it is not fused with a rounding mode")
    return _arithmetic("div", input, other, on_cpu=device.type == "cpu")


@rule("__rtruediv__", "__rdiv__")
def _rdiv(device: torch.device, input: Node, other: Operand) -> Node:
    """torch multiplies by the reciprocal, which it has rounded."""
    return _mul(device, _elementary(lambda x: 1.0 / x, input), other)


NEEDS_DEVICE.update([_add, _sub, _rsub, _mul, _div, _rdiv])


def quotient(a: Node, b: Node) -> Node:
    return _arithmetic("div", a, b)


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
    return _arithmetic("mul", input, input)


@rule("clamp", "clip", "clamp_min")
def clamp(input: Node, min: "Operand | None" = None, max: "Operand | None" = None) -> Node:
    if min is None and max is None:
        raise BadOperands("it has no limit")
    for limit, name in ((min, "maximum"), (max, "minimum")):
        if limit is not None:
            dtype = promoted(input, limit)
            if dtype == torch.bool:
                raise BadOperands("it is not fused for bools")
            x, bound = operand(input, dtype), operand(filling(limit, dtype), dtype)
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
