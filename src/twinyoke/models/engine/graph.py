"""What a model computes for one token. Values are arrays of floats. Only a `Mixing` node mixes tokens."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from twinyoke.kernels.cpu.step.rows import Reduction

from .states import StateShape

TOKENS, POSITIONS, TYPES, IS_REAL = "input_ids", "position_ids", "token_type_ids", "is real"
"""The names of the `Input`s."""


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
    """A whole number that each token comes with. It is exact in float32."""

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
    reduction: Reduction | None = None
    """Along the last dimension, whose stride is then 0."""


@dataclass(eq=False)
class Computed(Node):
    parts: list[Part]
    """Several for a concatenation."""

    def reads(self) -> list[View]:
        return [operand for part in self.parts for operand in part.operands if isinstance(operand, View)]


@dataclass(eq=False)
class TopK(Node):
    """The largest elements of `x`, and after them their indices."""

    x: View

    def reads(self) -> list[View]:
        return [self.x]


@dataclass(eq=False)
class Embedding(Node):
    """A row of the table for each index. Those come from an `Input` or a `TopK`."""

    table: Tensor
    indices: View

    def reads(self) -> list[View]:
        return [self.indices]


class Projection(NamedTuple):
    name: str
    """Of its module."""
    weight: Tensor
    """A matrix, or one for each expert."""
    transposed: bool
    """Whether the weight is [inputs, outputs], as GPT-2's are."""

    @property
    def outputs(self) -> int:
        return self.weight.shape[-1 if self.transposed else -2]


@dataclass(eq=False)
class Product(Node):
    """The results of all the projections of one input, side by side."""

    x: View
    projections: list[Projection] = field(default_factory=list)
    is_router: bool = False
    """A rounding error could send the token to another expert, so a router stays exact."""

    @property
    def depth(self) -> int:
        return self.x.size

    @property
    def name(self) -> str:
        return self.projections[0].name

    def reads(self) -> list[View]:
        return [self.x]


@dataclass(eq=False, kw_only=True)
class ExpertProduct(Product):
    """One projection's result for each of the token's `choices`. `x` is [1 or choices, depth]."""

    choices: View

    @property
    def depth(self) -> int:
        return self.x.shape[1]

    def reads(self) -> list[View]:
        return [self.x, self.choices]


class Mixing(Node):
    """It depends on other tokens of the sequence."""


@dataclass(eq=False)
class Recurrence(Mixing):
    """A hybrid's convolution or delta rule. Its kernel reads the operands one after another in a row."""

    shape: StateShape
    operands: list[View]
    weight: Tensor | None = None

    def reads(self) -> list[View]:
        return self.operands


@dataclass(eq=False)
class Attention(Mixing):
    """Its views are [heads, head size]."""

    name: str
    layer: int
    q: View
    k: View
    v: View
    scale: float
    softcap: float
    sink_logits: Tensor | None = None
    has_biases: bool = False
    lender: Attention | None = None
    """An earlier layer with the same keys and values, whose pages and number format this one uses."""

    def reads(self) -> list[View]:
        return [self.q] if self.lender else [self.q, self.k, self.v]


@dataclass(eq=False)
class Unknown(Node):
    """What no kernel computes. It is harmless unless the logits depend on it."""

    reason: str


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]
    """In the order in which `forward` made them."""
    inputs: dict[str, Input]
    result: View
    """A language model's logits, or else the last hidden state."""
    is_language_model: bool

    @property
    def products(self) -> list[Product]:
        return [node for node in self.nodes if isinstance(node, Product)]

    @property
    def head(self) -> Product:
        """A language model's output layer."""
        return self.products[-1]

    @property
    def attentions(self) -> list[Attention]:
        return [node for node in self.nodes if isinstance(node, Attention)]

    @property
    def states(self) -> tuple[StateShape, ...]:
        return tuple(node.shape for node in self.nodes if isinstance(node, Recurrence))

    @property
    def roundable_products(self) -> list[Product]:
        """Those that a plan may give a number format."""
        return [node for node in self.products if not node.is_router]

    @property
    def roundable_attentions(self) -> list[Attention]:
        return [node for node in self.attentions if not node.lender]
