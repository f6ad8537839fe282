"""From expressions to a launch: an operator, which holds no sizes, and the tensors and numbers to give it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinyoke.kernels.operator import PRODUCTS, LaunchLayout, Op, Operator

from .nodes import NAMES, Node, Shape
from .strides import contiguous_strides


class Launch(NamedTuple):
    operator: Operator
    widths: tuple[int, ...]
    tensors: list[Tensor]
    numbers: list[float]
    nodes: list[Node]
    """The node that each op came from."""
    roots: Sequence[Node]
    """The outputs, which all have the same leading dimensions."""
    device: torch.device
    strides: tuple[Shape, ...]
    """Of each output."""

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(root.shape for root in self.roots)


_shared = functools.lru_cache(maxsize=256)(Operator)
"""Equal operators are one object, so that its sweeps are found once."""


class _Numbering:
    """Numbers the nodes. A recursive closure would be a reference cycle, and keep the tensors alive."""

    def __init__(self) -> None:
        self.places: dict[tuple[Op, int], int] = {}
        self.tensors: dict[tuple[int, str], tuple[int, Tensor]] = {}
        self.numbers: list[float] = []
        self.nodes: dict[int, Node] = {}
        self._done: dict[tuple[Node, bool], int] = {}

    def visit(self, node: Node, is_weight: bool) -> int:
        place = self._done.get((node, is_weight))
        if place is not None:
            return place
        name, width, is_product = node.name, node.width, node.name in PRODUCTS
        value: Any = node.value
        args = [self.visit(arg, is_weight or (is_product and i == 1)) for i, arg in enumerate(node.args)]
        if name == "input":
            name = "weight" if is_weight else "input" if len(node.shape) > 1 else "shared"
            value, _ = self.tensors.setdefault((id(value), name), (len(self.tensors), value))
        elif name == "number":
            self.numbers.append(value)
            value = len(self.numbers) - 1
        op = Op(name, NAMES[node.dtype], tuple(args), is_product or width > 1, value)
        self._done[node, is_weight] = place = self.places.setdefault((op, width), len(self.places))
        self.nodes.setdefault(place, node)
        return place


def lower(roots: Sequence[Node], device: torch.device, strides: Sequence[Shape] = ()) -> Launch:
    """The outputs are contiguous, unless their `strides` are given."""
    found = _Numbering()
    outputs = tuple([found.visit(root, False) for root in roots])
    ops, widths = zip(*found.places, strict=True)
    tensors, nodes = [x for _, x in found.tensors.values()], list(found.nodes.values())
    strides = tuple(strides or (contiguous_strides(root.shape) for root in roots))
    return Launch(_shared(ops, outputs), widths, tensors, found.numbers, nodes, roots, device, strides)


def layout_of(launch: Launch) -> LaunchLayout:
    views = tuple((x.shape, x.stride()) for x in launch.tensors)
    return _layout(
        launch.operator, launch.widths, views, tuple(zip(launch.shapes, launch.strides, strict=True))
    )


@functools.lru_cache(maxsize=1024)
def _layout(
    operator: Operator,
    widths: tuple[int, ...],
    views: tuple[tuple[Shape, Shape], ...],
    outputs: tuple[tuple[Shape, Shape], ...],
) -> LaunchLayout:
    leading = (1, *max((shape for shape, _ in outputs), key=len)[:-1])
    all_strides = []
    for shape, strides in (*views, *outputs):
        broadcast = [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
        all_strides.append([0] * (len(leading) + 1 - len(broadcast)) + broadcast[-len(leading) - 1 :])
    weights = {int(operator.ops[i].value) for i in operator.named(["weight"])}

    # Dimensions merge where every tensor allows. The last is the rows, if no weight changes along it.
    merged: list[tuple[int, list[int]]] = []
    for dim, size in enumerate(leading):
        is_rows = dim == len(leading) - 1
        along = [0 if is_rows and i in weights else strides[dim] for i, strides in enumerate(all_strides)]
        if merged and merged[-1][1] == [stride * size for stride in along]:
            merged[-1] = (merged[-1][0] * size, along)
        elif size > 1:
            merged.append((size, along))
    if not merged or any(merged[-1][1][i] for i in weights):
        merged.append((1, [0] * len(all_strides)))
    *batch, (rows, row_strides) = merged
    final = [
        (*(along[i] for _, along in batch), strides[-2] if i in weights else row_strides[i], strides[-1])
        for i, strides in enumerate(all_strides)
    ]
    return LaunchLayout(tuple(size for size, _ in batch), rows, widths, tuple(final))
