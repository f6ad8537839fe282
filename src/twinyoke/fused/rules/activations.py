"""Activations."""

import math
from collections.abc import Callable

import torch.nn.functional as F

from ..nodes import BadOperands, Node, Operand, Unfusable, apply, cast, operand, where
from .arithmetic import erf
from .registry import ALIASING, real, rule


def _clipped(x: Node, low: Operand, high: Operand) -> Node:
    return where(x <= low, low, where(x >= high, high, x))


def _softened(x: Node, threshold: Operand = 20.0) -> Node:
    """log(1 + e^x), with no overflow that could reach a gradient."""
    return where(x > threshold, x, apply("log1p", apply("exp", where(x > threshold, 0.0, x))))


def _exponential_unit(x: Node, alpha: Operand, exponent: Node) -> Node:
    return where(x > 0.0, x, apply("expm1", where(x > 0.0, 0.0, exponent)) * alpha)


@rule()
def _relu(input: Node) -> Node:
    x = real(input)
    return cast(where(x <= 0.0, 0.0, x), input.dtype)


@rule()
def _leaky_relu(input: Node, negative_slope: float = 0.01) -> Node:
    x = real(input)
    return cast(where(x > 0.0, x, x * operand(negative_slope, x.dtype)), input.dtype)


@rule()
def _hardtanh(input: Node, min_val: float = -1.0, max_val: float = 1.0) -> Node:
    if min_val > max_val:
        raise BadOperands("its limits are in the wrong order")
    x = real(input)
    return cast(_clipped(x, operand(min_val, x.dtype), operand(max_val, x.dtype)), input.dtype)


@rule()
def _gelu(input: Node, approximate: str = "none") -> Node:
    x = real(input)
    if approximate == "tanh":  # (1 + tanh y) / 2 is sigmoid(2y), which does not cancel.
        return cast(x * apply("sigmoid", (x + x * x * x * 0.044715) * math.sqrt(8 / math.pi)), input.dtype)
    if approximate != "none":
        raise BadOperands("its approximation is unknown")
    return cast(x * 0.5 * (erf(x * math.sqrt(0.5)) + 1.0), input.dtype)


@rule()
def _elu(input: Node, alpha: float = 1.0) -> Node:
    x = real(input)
    return cast(_exponential_unit(x, operand(alpha, x.dtype), x), input.dtype)


@rule()
def _celu(input: Node, alpha: float = 1.0) -> Node:
    if alpha == 0:
        raise BadOperands("its alpha is 0")
    x = real(input)
    scale = operand(alpha, x.dtype)
    return cast(_exponential_unit(x, scale, x / scale), input.dtype)


@rule()
def _softplus(input: Node, beta: float = 1.0, threshold: float = 20.0) -> Node:
    x = real(input)
    scale = operand(beta, x.dtype)
    limit = operand(threshold, x.dtype)
    return cast(where(x * scale > limit, x, _softened(x * scale, limit) / scale), input.dtype)


def _activation(name: str, formula: Callable[[Node], Node]) -> None:
    rule(name)(lambda input: cast(formula(real(input)), input.dtype))


_activation("silu", lambda x: x * apply("sigmoid", x))
_activation("mish", lambda x: x * apply("tanh", _softened(x)))
_activation("selu", lambda x: _exponential_unit(x, 1.6732632423543772, x) * 1.0507009873554805)
_activation("relu6", lambda x: _clipped(x, 0.0, 6.0))
_activation("hardsigmoid", lambda x: _clipped(x + 3.0, 0.0, 6.0) / 6.0)
_activation("hardswish", lambda x: x * _clipped(x + 3.0, 0.0, 6.0) / 6.0)
_activation("logsigmoid", lambda x: -_softened(-x, 40.0))
_activation("softsign", lambda x: x / (apply("abs", x) + 1.0))


@rule("dropout", spaces=[F])
def _dropout(input: Node, p: float = 0.5, training: bool = True) -> Node:
    if not 0 <= p <= 1 or (training and p):
        raise Unfusable("the kernels draw no random numbers")
    return input


ALIASING.add(_dropout)
