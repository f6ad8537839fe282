"""Comparisons, masks and integers."""

import math
from functools import partial

import torch
from torch import Tensor

from ..nodes import (
    BadOperands,
    Node,
    Operand,
    Unfusable,
    apply,
    as_type,
    cast,
    leaf,
    promoted,
    where,
    working,
)
from .registry import NEEDS_DEVICE, rule


def _compare(name: str, input: Node, other: Operand) -> Node:
    dtype = promoted(input, other)
    compared_as = torch.int32 if dtype == torch.bool else working(dtype)
    left, right = (cast(as_type(x, dtype), compared_as) for x in (input, other))
    swapped = {"gt": "lt", "ge": "le"}.get(name)  # The kernels have no gt and no ge.
    return apply(swapped, right, left) if swapped else apply(name, left, right)


def _bitwise(name: str, input: Node, other: Operand) -> Node:
    dtype = promoted(input, other)
    if dtype.is_floating_point:
        raise BadOperands("it is not for floats")
    if "shift" in name and (dtype == torch.bool or other not in range(8 * dtype.itemsize)):
        raise Unfusable("it is fused only for a shift by a Python number below the type's width")
    return apply(name, as_type(input, dtype), as_type(other, dtype))


def _logical(name: str, input: Node, other: Node) -> Node:
    return apply(name, cast(input, torch.bool), cast(other, torch.bool))


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    rule(_name, f"__{_name}__")(partial(_compare, _name))
for _name in ("and", "or", "xor"):
    rule(f"bitwise_{_name}", f"__{_name}__", f"__r{_name}__")(partial(_bitwise, f"bitwise_{_name}"))
    rule(f"logical_{_name}")(partial(_logical, f"bitwise_{_name}"))
for _name in ("left", "right"):
    rule(f"bitwise_{_name}_shift", f"__{_name[0]}shift__")(partial(_bitwise, f"bitwise_{_name}_shift"))


@rule("bitwise_not", "__invert__")
def _bitwise_not(input: Node) -> Node:
    if input.dtype.is_floating_point:
        raise BadOperands("it is not for floats")
    return apply("bitwise_not", input)


@rule()
def _logical_not(input: Node) -> Node:
    return apply("bitwise_not", cast(input, torch.bool))


def filling(value: Operand, dtype: torch.dtype) -> Node:
    if isinstance(value, (int, float)) and dtype != torch.bool:
        limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
        if not limits.min <= value <= limits.max and (math.isfinite(value) or not dtype.is_floating_point):
            raise BadOperands(f"its value does not fit {dtype}")
    return as_type(value, dtype)


@rule("where", spaces=[torch])
def _where(condition: Node, input: Operand, other: Operand) -> Node:
    if condition.dtype != torch.bool:
        raise BadOperands("its condition is not boolean")
    dtype = promoted(input, other)
    return where(condition, filling(input, dtype), filling(other, dtype))


@rule("where", spaces=[Tensor])
def _where_else(input: Node, condition: Node, other: Operand) -> Node:
    return _where(condition, input, other)


@rule()
def _masked_fill(input: Node, mask: Node, value: Operand) -> Node:
    if mask.dtype != torch.bool or (isinstance(value, Node) and value.shape):
        raise BadOperands("its mask is not boolean, or its value is no number")
    return where(mask, filling(value, input.dtype), input)


def _triangle(name: str, device: torch.device, input: Node, diagonal: int = 0) -> Node:
    if len(input.shape) < 2:
        raise BadOperands("it needs two dimensions")
    rows, columns = (torch.arange(size, device=device) for size in input.shape[-2:])
    offset, limit = leaf(columns) - leaf(rows[:, None]), as_type(diagonal, torch.int64)
    return where(offset <= limit if name == "tril" else offset >= limit, input, as_type(0, input.dtype))


NEEDS_DEVICE.update(rule(name)(partial(_triangle, name)) for name in ("tril", "triu"))
