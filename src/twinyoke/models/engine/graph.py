"""What a decoder computes for one token. Each value is an array of floats. Only attention mixes tokens."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor


class CannotCapture(Exception):
    """The message completes "the model is not captured, because ..."."""


@dataclass(eq=False)
class Node:
    size: int

    def reads(self) -> list[View]:
        return []

    def whole(self) -> View:
        return View(self, 0, (self.size,), (1,))


class View(NamedTuple):
    """Elements of a node, as torch's strides give them."""

    node: Node
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        dense = contiguous_strides(self.shape)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, dense, strict=True))


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(eq=False)
class Input(Node):
    """A token's id or its position. Both are exact in float32."""

    name: str
    limit: int = 1 << 24
    """It must be below this, and not negative."""


@dataclass(eq=False)
class Shared(Node):
    """A float32 tensor of the model, such as a norm's weight. It is read where it lies."""

    tensor: Tensor


class Part(NamedTuple):
    """An elementwise function of views of one `shape`, written to the node at `offset` and `strides`."""

    function: str | None
    """None for a copy."""
    operands: tuple[View | float, ...]
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]
    sums: bool = False
    """Whether it is summed along the last dimension, whose stride is then 0."""


@dataclass(eq=False)
class Computed(Node):
    parts: list[Part]
    """Several for a concatenation."""

    def reads(self) -> list[View]:
        return [operand for part in self.parts for operand in part.operands if isinstance(operand, View)]


@dataclass(eq=False)
class Embedding(Node):
    table: Tensor
    index: Input


class Projection(NamedTuple):
    name: str
    """Of its module."""
    weight: Tensor
    transposed: bool
    """Whether the weight is [inputs, outputs], as GPT-2's are."""

    @property
    def outputs(self) -> int:
        return self.weight.shape[self.transposed]


@dataclass(eq=False)
class Product(Node):
    """The results of all the projections of one input, side by side."""

    x: View
    projections: list[Projection] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.projections[0].name

    def reads(self) -> list[View]:
        return [self.x]


@dataclass(eq=False)
class Attention(Node):
    """Its views are [heads, head size]."""

    name: str
    layer: int
    q: View
    k: View
    v: View
    scale: float
    softcap: float

    def reads(self) -> list[View]:
        return [self.q, self.k, self.v]


@dataclass(eq=False)
class Unknown(Node):
    """What no kernel computes. It is harmless unless the logits depend on it."""

    reason: str


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]
    """In the order in which `forward` made them."""
    tokens: Input
    positions: Input
    head: Product
    logits: View
    output_class: Any
    cache_key: str
    """What `forward` and its output call the cache. transformers has renamed it."""

    @property
    def products(self) -> list[Product]:
        return [node for node in self.nodes if isinstance(node, Product)]

    @property
    def attentions(self) -> list[Attention]:
        return [node for node in self.nodes if isinstance(node, Attention)]
