"""Casts and constants."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..nodes import Node, Unfusable, cast, expand, promoted
from .masks import filling
from .registry import ALIASING, NEEDS_DEVICE, rule


@rule("to", spaces=[Tensor])
def _to(
    current: torch.device,
    input: Node,
    *args: Any,
    dtype: Any = None,
    device: Any = None,
    non_blocking: bool = False,
) -> Node:
    for target in (*args, device):
        if isinstance(target, (Node, torch.dtype)):
            dtype = getattr(target, "dtype", target)
        elif target is not None and target != current and target != str(current):
            raise Unfusable("it moves or copies the tensor")
    return cast(input, dtype or input.dtype)


@rule("cpu", spaces=[Tensor])
def _cpu(current: torch.device, input: Node) -> Node:
    return _to(current, input, "cpu")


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
    if not all(isinstance(extent, int) and extent > 0 for extent in size):
        raise Unfusable("")
    return expand(filling(fill_value, dtype or promoted(fill_value, fill_value)), tuple(size))


@rule()
def _new_full(
    current: torch.device, input: Node, size: Any, fill_value: float, *, dtype: Any = None, device: Any = None
) -> Node:
    return _full(size, fill_value, dtype=_to(current, input, dtype=dtype, device=device).dtype)


@rule()
def _full_like(current: torch.device, input: Node, fill_value: float, **options: Any) -> Node:
    return _new_full(current, input, input.shape, fill_value, **options)


def _constant(name: str, number: float) -> None:
    def shape(size: Sequence[Any]) -> Any:
        return size[0] if size and not isinstance(size[0], int) else size

    def new(current: torch.device, input: Node, *size: Any, **options: Any) -> Node:
        return _new_full(current, input, shape(size), number, **options)

    def like(current: torch.device, input: Node, **options: Any) -> Node:
        return _full_like(current, input, number, **options)

    rule(name, spaces=[torch])(lambda *size, **options: _full(shape(size), number, **options))
    NEEDS_DEVICE.update([rule(f"new_{name}")(new), rule(f"{name}_like")(like)])


_constant("zeros", 0.0)
_constant("ones", 1.0)


ALIASING.update([_to, _cpu, _type])
NEEDS_DEVICE.update([_to, _cpu, _new_full, _full_like])
