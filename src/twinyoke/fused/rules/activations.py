"""Activations."""

import math
from collections.abc import Callable

import torch.nn.functional as F

from ..nodes import BadOperands, Node, Operand, Unfusable, apply, operand, where
from .arithmetic import erf
from .registry import ALIASING, in_working_type, rule


def _clipped(x: Node, low: Operand, high: Operand) -> Node:
    return where(x <= low, low, where(x >= high, high, x))


def _softened(x: Node, threshold: Operand = 20.0) -> Node:
    """log(1 + e^x), with no overflow that could reach a gradient."""
    return where(x > threshold, x, apply("log1p", apply("exp", where(x > threshold, 0.0, x))))


def _exponential_unit(x: Node, alpha: Operand, exponent: Node) -> Node:
    return where(x > 0.0, x, apply("expm1", where(x > 0.0, 0.0, exponent)) * alpha)


def _leaky_relu(x: Node, negative_slope: float = 0.01) -> Node:
    return where(x > 0.0, x, x * operand(negative_slope, x.dtype))


def _hardtanh(x: Node, min_val: float = -1.0, max_val: float = 1.0) -> Node:
    if min_val > max_val:
        raise BadOperands("its limits are in the wrong order")
    return _clipped(x, operand(min_val, x.dtype), operand(max_val, x.dtype))


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":  # (1 + tanh y) / 2 is sigmoid(2y), which does not cancel.
        return x * apply("sigmoid", (x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    if approximate != "none":
        raise BadOperands("its approximation is unknown")
    return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1.0)


def _elu(x: Node, alpha: float = 1.0) -> Node:
    return _exponential_unit(x, operand(alpha, x.dtype), x)


def _celu(x: Node, alpha: float = 1.0) -> Node:
    if alpha == 0:
        raise BadOperands("its alpha is 0")
    scale = operand(alpha, x.dtype)
    return _exponential_unit(x, scale, x / scale)


def _softplus(x: Node, beta: float = 1.0, threshold: float = 20.0) -> Node:
    scale, limit = operand(beta, x.dtype), operand(threshold, x.dtype)
    return where(x * scale > limit, x, _softened(x * scale, limit) / scale)


_FORMULAS: dict[str, Callable[..., Node]] = {
    "relu": lambda x: where(x <= 0.0, 0.0, x),
    "relu6": lambda x: _clipped(x, 0.0, 6.0),
    "leaky_relu": _leaky_relu,
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _clipped(x + 3.0, 0.0, 6.0) / 6.0,
    "hardswish": lambda x: x * _clipped(x + 3.0, 0.0, 6.0) / 6.0,
    "gelu": _gelu,
    "silu": lambda x: x * apply("sigmoid", x),
    "mish": lambda x: x * apply("tanh", _softened(x)),
    "elu": _elu,
    "celu": _celu,
    "selu": lambda x: _exponential_unit(x, 1.6732632423543772, x) * 1.0507009873554805,
    "softplus": _softplus,
    "logsigmoid": lambda x: -_softened(-x, 40.0),
    "softsign": lambda x: x / (apply("abs", x) + 1.0),
}
for _name, _formula in _FORMULAS.items():
    rule(_name)(in_working_type(_formula))


@rule("dropout", spaces=[F])
def _dropout(input: Node, p: float = 0.5, training: bool = True) -> Node:
    if not 0 <= p <= 1 or (training and p):
        raise Unfusable("the kernels draw no random numbers")
    return input


ALIASING.add(_dropout)
