"""From expressions to a launch: an operator, which holds no sizes, and the tensors and numbers to give it."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from twinyoke.kernels.operator import PRODUCTS, Layout, Op, Operator

from .nodes import NAMES, Node, Shape


class Launch(NamedTuple):
    operator: Operator
    widths: tuple[int, ...]
    tensors: list[Tensor]
    numbers: list[float]
    nodes: list[Node]
    """The one that each op came from."""
    roots: Sequence[Node]
    """They have the same rows."""
    device: torch.device

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(root.shape for root in self.roots)


_shared = functools.lru_cache(maxsize=256)(Operator)
"""Equal operators are one object, so that its sweeps are found once."""


def lower(roots: Sequence[Node], device: torch.device) -> Launch:
    places: dict[tuple[Op, int], int] = {}
    done: dict[tuple[Node, bool], int] = {}
    tensors: dict[tuple[int, str], tuple[int, Tensor]] = {}
    numbers: list[float] = []
    nodes: dict[int, Node] = {}

    def visit(node: Node, is_weight: bool) -> int:
        if (node, is_weight) not in done:
            name, value, is_product = node.name, node.value, node.name in PRODUCTS
            args = tuple(
                [visit(arg, is_weight or (is_product and i == 1)) for i, arg in enumerate(node.args)]
            )
            if isinstance(value, Tensor):
                name = "weight" if is_weight else "input" if len(node.shape) > 1 else "shared"
                value, _ = tensors.setdefault((id(value), name), (len(tensors), value))
            elif name == "number":
                numbers.append(value)
                value = len(numbers) - 1
            op = Op(name, NAMES[node.dtype], args, is_product or node.width > 1, value)
            done[node, is_weight] = places.setdefault((op, node.width), len(places))
            nodes.setdefault(done[node, is_weight], node)
        return done[node, is_weight]

    outputs = tuple([visit(root, False) for root in roots])
    del visit  # It refers to itself, and that cycle would keep the tensors until the collector ran.
    ops, widths = zip(*places, strict=True)
    given = [x for _, x in tensors.values()]
    return Launch(_shared(ops, outputs), widths, given, numbers, list(nodes.values()), roots, device)


def layout_of(launch: Launch) -> Layout:
    views = tuple((x.shape, x.stride()) for x in launch.tensors)
    return _layout(launch.operator, launch.widths, views, launch.shapes)


@functools.lru_cache(maxsize=1024)
def _layout(
    operator: Operator,
    widths: tuple[int, ...],
    views: tuple[tuple[Shape, Shape], ...],
    shapes: tuple[Shape, ...],
) -> Layout:
    leading = (1, *max(shapes, key=len)[:-1])
    outputs = [(shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))) for shape in shapes]
    steps = []
    for shape, strides in (*views, *outputs):
        own = [stride * (size > 1) for size, stride in zip(shape, strides, strict=True)]
        steps.append([0] * (len(leading) + 1 - len(own)) + own[-len(leading) - 1 :])
    weights = {int(operator.ops[i].value) for i in operator.named(["weight"])}

    # Dimensions merge where every tensor allows. The last is the rows, if no weight changes along it.
    merged: list[tuple[int, list[int]]] = []
    for dim, size in enumerate(leading):
        is_rows = dim == len(leading) - 1
        along = [0 if is_rows and i in weights else own[dim] for i, own in enumerate(steps)]
        if merged and merged[-1][1] == [step * size for step in along]:
            merged[-1] = (merged[-1][0] * size, along)
        elif size > 1:
            merged.append((size, along))
    if not merged or any(merged[-1][1][i] for i in weights):
        merged.append((1, [0] * len(steps)))
    *batch, (rows, row_steps) = merged
    final = [
        (*(along[i] for _, along in batch), own[-2] if i in weights else row_steps[i], own[-1])
        for i, own in enumerate(steps)
    ]
    return Layout(tuple(size for size, _ in batch), rows, widths, tuple(final))
