"""Casts and constants."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..nodes import (
    Node,
    Unfusable,
    cast,
    expand,
    promoted,
)
from .masks import filling
from .registry import ALIASING, NEEDS_DEVICE, rule


@rule("to", spaces=[Tensor])
def _to(own_device: torch.device, input: Node, *args: Any, dtype: Any = None, device: Any = None) -> Node:
    for item in (*args, device):
        if isinstance(item, (Node, torch.dtype)):
            dtype = getattr(item, "dtype", item)
        elif item is not None and item != own_device and item != str(own_device):
            raise Unfusable("it moves or copies the tensor")
    return cast(input, dtype or input.dtype)


@rule("type", "type_as", spaces=[Tensor])
def _type(input: Node, other: Any) -> Node:
    if not isinstance(other, (Node, torch.dtype)):
        raise Unfusable("it is fused only for a dtype")
    return cast(input, other.dtype if isinstance(other, Node) else other)


def _casting(dtype: torch.dtype) -> Callable[[Node], Node]:
    return lambda input: cast(input, dtype)


for _name in ("float", "double", "half", "bfloat16", "bool", "short", "int", "long"):
    ALIASING.add(rule(_name, spaces=[Tensor])(_casting(getattr(torch, _name))))
rule("clone")(lambda input: input)


@rule("full", spaces=[torch])
def _full(size: Sequence[int], fill_value: float, *, dtype: Any = None, device: Any = None) -> Node:
    if not size or not all(isinstance(own, int) and own > 0 for own in size):
        raise Unfusable("it has no elements")
    return expand(filling(fill_value, dtype or promoted(fill_value, fill_value)), tuple(size))


def _constant(name: str, number: float) -> None:
    def filled(*size: Any, dtype: Any = None, device: Any = None) -> Node:
        return _full(size[0] if size and not isinstance(size[0], int) else size, number, dtype=dtype)

    rule(name, spaces=[torch])(filled)
    rule(f"{name}_like")(lambda input, *, dtype=None: _full_like(input, number, dtype=dtype))


@rule()
def _full_like(input: Node, fill_value: float, *, dtype: Any = None) -> Node:
    return expand(filling(fill_value, dtype or input.dtype), input.shape)


_constant("zeros", 0.0)
_constant("ones", 1.0)


ALIASING.update([_to, _type])
NEEDS_DEVICE.add(_to)
