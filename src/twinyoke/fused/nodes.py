"""Expressions over tensors, in the ops of `kernels/operator.py`, with torch's shapes and type promotion."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from twinyoke.kernels.operator import DTYPES, PRODUCTS, REDUCTIONS

Shape: TypeAlias = tuple[int, ...]
Operand: TypeAlias = "Node | float"
NAMES = {getattr(torch, name): name for name in DTYPES}


class Unfusable(Exception):
    """An op cannot be fused. The message says why."""


class BadOperands(Unfusable):
    """Operands that torch probably refuses too, in which case its error is the one to show."""


class NeedsMemory(Exception):
    """A node must be computed by a kernel of its own first."""

    def __init__(self, node: Node) -> None:
        self.node = node


def _operator(name: str, *, swapped: bool = False) -> Callable[[Node, Operand], Node]:
    return lambda x, other: apply(name, other, x) if swapped else apply(name, x, other)


class Node:
    """An expression. Its Python operators take nodes of one dtype, or numbers, which are compiled in."""

    __slots__ = ("args", "call", "depth", "dtype", "has_product", "is_pointwise", "name", "requires_grad",
                 "scores", "shape", "value")  # fmt: skip

    def __init__(
        self,
        name: str,
        dtype: torch.dtype,
        shape: Shape,
        args: Sequence[Node] = (),
        value: Tensor | float = 0,
    ) -> None:
        self.name, self.dtype, self.shape, self.args, self.value = name, dtype, shape, args, value
        self.call: str | None = None
        """The torch function whose result this is."""
        self.scores: Node | None = None
        """If this node is a softmax, its input. A product with it then becomes flash attention."""
        self.has_product: bool = name in PRODUCTS
        self.is_pointwise: bool = not self.has_product and name not in REDUCTIONS
        self.requires_grad: bool = name == "input" and isinstance(value, Tensor) and value.requires_grad
        self.depth: int = 0
        for arg in args:
            self.has_product |= arg.has_product
            self.is_pointwise &= arg.is_pointwise
            self.requires_grad |= arg.requires_grad and dtype.is_floating_point
            self.depth = max(self.depth, arg.depth + 1)

    def read_from(self, result: Tensor) -> None:
        """Become a leaf, so that what was built on this node has `result` in its autograd graph."""
        self.name, self.args, self.value, self.scores, self.call = "input", (), result, None, None

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    __add__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = _operator("mul")
    __truediv__ = _operator("div")
    __rtruediv__ = _operator("div", swapped=True)
    __lt__ = _operator("lt")
    __le__ = _operator("le")
    __gt__ = _operator("lt", swapped=True)
    __ge__ = _operator("le", swapped=True)

    def __neg__(self) -> Node:
        return apply("neg", self)


def leaf(tensor: Tensor) -> Node:
    return Node("input", tensor.dtype, tuple(tensor.shape), value=tensor)


@functools.lru_cache(maxsize=1024)
def broadcast(a: Shape, b: Shape) -> Shape:
    if a == b or not b:
        return a
    if len(a) < len(b):
        return broadcast(b, a)
    extra = len(a) - len(b)
    if any(x != y and 1 not in (x, y) for x, y in zip(a[extra:], b, strict=True)):
        raise BadOperands("its shapes do not broadcast")
    return (*a[:extra], *map(max, a[extra:], b))


def apply(name: str, *operands: Operand) -> Node:
    shape: Shape = ()
    for x in operands:
        if isinstance(x, Node):
            dtype = x.dtype  # The last node's, since the condition of `where` does not give the type.
            shape = broadcast(x.shape, shape)
    args = [x if isinstance(x, Node) else Node("constant", dtype, (), value=x) for x in operands]
    return Node(name, torch.bool if name in ("lt", "le", "eq", "ne") else dtype, shape, args)


def where(condition: Node, yes: Operand, no: Operand) -> Node:
    return apply("where", condition, yes, no)


def cast(x: Node, dtype: torch.dtype) -> Node:
    if x.dtype == dtype:
        return x
    if dtype not in NAMES:
        raise Unfusable(f"there are no kernels for {dtype}")
    result = Node("cast", dtype, x.shape, [x])
    result.scores = x.scores if dtype.is_floating_point else None
    return result


def expand(x: Node, shape: Shape) -> Node:
    return Node("cast", x.dtype, shape, [x])


def working(dtype: torch.dtype) -> torch.dtype:
    """The type that torch does arithmetic in: float32 for the 16-bit floats."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def as_type(x: Operand, dtype: torch.dtype) -> Node:
    """A Python number becomes an argument of the launch, so another value compiles nothing."""
    if isinstance(x, Node):
        return cast(x, dtype)
    if not isinstance(x, (int, float)) or (isinstance(x, int) and not -(2**63) <= x < 2**63):
        raise BadOperands(f"it has an operand of type {type(x).__name__}")
    if dtype.is_floating_point:
        value = float(x) if dtype == torch.float64 else ctypes.c_float(x).value
        return cast(Node("number", working(dtype), (), value=value), dtype)
    return cast(Node("number", torch.int64, (), value=int(bool(x) if dtype == torch.bool else x)), dtype)


def operand(x: Operand, dtype: torch.dtype) -> Node:
    """Convert `x` to the working type of arithmetic whose result has `dtype`."""
    return as_type(cast(x, dtype) if isinstance(x, Node) else x, working(dtype))


def promoted(a: Operand, b: Operand) -> torch.dtype:
    if isinstance(a, Node) and a.dtype.is_floating_point and not isinstance(b, Node):
        return a.dtype
    kinds: list[Any] = [(x.dtype, min(len(x.shape), 1)) if isinstance(x, Node) else type(x) for x in (a, b)]
    return _promoted(kinds[0], kinds[1], torch.get_default_dtype())


@functools.cache
def _promoted(a: object, b: object, default: torch.dtype) -> torch.dtype:
    def sample(kind: object) -> Tensor | float:
        if isinstance(kind, tuple):
            return torch.empty((1,) * kind[1], dtype=kind[0], device="cpu")
        if not isinstance(kind, type) or not issubclass(kind, (int, float)):
            raise BadOperands(f"it has an operand of type {getattr(kind, '__name__', kind)}")
        return kind(1)

    return torch.result_type(sample(a), sample(b))


def reduce(name: str, x: Node) -> Node:
    return x if x.width == 1 else Node(name, x.dtype, (*x.shape[:-1], 1), [x])


def transposed(x: Node, done: dict[Node, Node] | None = None) -> Node:
    """Swap the last two dimensions of a pointwise expression, by transposing its leaves."""
    if not x.is_pointwise:
        raise NeedsMemory(x)
    done = {} if done is None else done
    if x not in done:
        *batch, rows, columns = (1, 1, *x.shape)[-max(2, len(x.shape)) :]
        value = torch.atleast_2d(x.value).mT if isinstance(x.value, Tensor) else x.value
        args = [transposed(arg, done) for arg in x.args]
        done[x] = Node(x.name, x.dtype, (*batch, columns, rows), args, value)
        done[x].call = x.call
    return done[x]


def regrouped(x: Node, before: Shape, after: Shape, done: dict[tuple[Node, Shape], Node]) -> Node:
    """Reshape the leading dimensions of `x` from `before` to `after`, by reshaping its leaves.

    `done` caches both directions, so that a product reshaped there and back is computed once.
    """
    if len(x.shape) < 2 or before == after:
        return x
    if (x, after) not in done:
        rows, weights = x.rows, x.args[1:] if x.name in PRODUCTS else ()
        if rows not in (1, math.prod(before)) or (weights and len(weights[0].shape) > 2):
            raise NeedsMemory(x)
        shape = (*(after if rows > 1 else (1,) * len(after)), x.width)
        args = [regrouped(arg, before, after, done) for arg in x.args[: len(x.args) - len(weights)]]
        value = x.value.reshape(shape) if isinstance(x.value, Tensor) else x.value
        done[x, after] = new = Node(x.name, x.dtype, shape, [*args, *weights], value)
        new.call, new.scores = x.call, x.scores and regrouped(x.scores, before, after, done)
        if x.shape[:-1] == before:
            done[new, before] = x
    return done[x, after]


def product(left: Node, right: Node) -> Node:
    """left right^T, in the working type. `right` has two dimensions or more, or is a single column."""
    if not left.shape or not right.shape or left.width != right.width or left.dtype != right.dtype:
        raise BadOperands("its operands do not fit")
    if not left.dtype.is_floating_point:
        raise Unfusable("the kernels multiply only floats")
    if not right.is_pointwise:
        raise NeedsMemory(right)
    batch = broadcast(left.shape[:-2], right.shape[:-2])
    rows = left.shape[-2:-1] or ((1,) if batch else ())
    shape = (*batch, *rows, right.shape[-2] if len(right.shape) > 1 else 1)
    name, source = ("attend", left.scores) if left.scores and left.width > 1 else ("product", left)
    result = Node(name, working(left.dtype), shape, [source, right])
    # Kernels never broadcast a product along the row, but do a sum. So wrap a single column in one.
    return Node("sum", result.dtype, shape, [result]) if result.width == 1 else result
