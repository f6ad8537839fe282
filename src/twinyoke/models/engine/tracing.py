"""Trace a decoder's `forward` for one token. A tensor is known by its storage, so views need no rules."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from twinyoke.kernels.cpu.step.rows import FUNCTIONS

from ..families import layers_of
from ..mapped import source_of
from .graph import (
    Attention,
    CannotCapture,
    Computed,
    Embedding,
    Graph,
    Input,
    Node,
    Part,
    Product,
    Projection,
    Shared,
    Unknown,
    View,
)
from .intercepting import Interceptor, aten

_MOST_DIMENSIONS = 2


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    if len(shape) != 1:
        return NotImplemented
    mean = x.mean(-1, keepdim=True)
    centred = x - mean
    inverse = (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
    result = centred * inverse if weight is None else centred * inverse * weight
    return result if bias is None else result + bias, mean, inverse


def _mean(x: Tensor, dims: Any, keepdim: bool = False, dtype: None = None) -> Any:
    total = x.sum(dims, keepdim)
    return total * (total.numel() / x.numel())


def _power(x: Tensor, exponent: float) -> Any:
    powers = {2: lambda: x * x, 3: lambda: x * x * x, 0.5: x.sqrt, -0.5: x.rsqrt}
    return powers[exponent]() if exponent in powers else NotImplemented


_REWRITES: dict[Any, Callable[..., Any]] = {
    aten.native_layer_norm.default: _layer_norm,
    aten.mean.dim: _mean,
    aten.pow.Tensor_Scalar: _power,
    aten.rsub.Scalar: lambda x, other: -x + other,
    aten.bmm.default: lambda a, b: a * b if a.shape[-1] == 1 else NotImplemented,  # RoPE's outer product.
}
"""Ops in terms of others."""


def trace(model: Any) -> Graph:
    """`model` is a causal language model that has a plan."""
    with torch.device("cpu"):
        tracer = _Tracer(model)
        tokens, positions = torch.zeros(1, 1, dtype=torch.long), torch.zeros(1, 1, dtype=torch.long)
        inputs = tracer.tokens, tracer.positions = Input(1, "tokens"), Input(1, "positions")
        tracer.define(tokens, inputs[0])
        tracer.define(positions, inputs[1])
        output = tracer.run(tokens, positions)
    if set(output.keys()) != {"logits", tracer.cache_key}:
        raise CannotCapture(f"it returns {', '.join(output.keys())}")
    logits = tracer.view(output.logits)
    nodes = _needed(tracer.nodes, logits.node)
    if unknown := next((node for node in nodes if isinstance(node, Unknown)), None):
        raise CannotCapture(unknown.reason)
    if [node.layer for node in nodes if isinstance(node, Attention)] != list(range(len(layers_of(model)))):
        raise CannotCapture("its layers do not each attend once, in order")
    head = [node for node in nodes if isinstance(node, Product)][-1]
    if [x.weight is getattr(model.get_output_embeddings(), "weight", None) for x in head.projections] != [
        True
    ]:
        raise CannotCapture("its last product is not the output layer")
    return Graph(nodes, *inputs, head, logits, type(output), tracer.cache_key)


def _needed(nodes: list[Node], result: Node) -> list[Node]:
    needed = {result}
    for node in reversed(nodes):
        if node in needed:
            needed.update(view.node for view in node.reads())
    return [node for node in nodes if node in needed]


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _squeezed(shape: Sequence[int], values: Sequence[int]) -> tuple[int, ...]:
    """`values` without those of the dimensions of size 1."""
    return tuple(value for size, value in zip(shape, values, strict=True) if size != 1)


class _Tracer(Interceptor):
    tokens: Input
    positions: Input

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.nodes: list[Node] = []
        self._defined: dict[int, tuple[Node, int, Tensor]] = {}
        """For each storage: its node, where in that it starts, and a tensor that keeps the storage alive."""
        self._products: dict[View, Product] = {}
        self._names = {module: name for name, module in model.named_modules()}
        self._layers = layers_of(model)
        self._state = {_storage(x): x for x in itertools.chain(model.parameters(), model.buffers())}

    def define(self, tensor: Tensor, node: Node, start: int = 0) -> Tensor:
        if not start:
            self.nodes.append(node)
        self._defined[_storage(tensor)] = node, start, tensor
        return tensor

    def view(self, tensor: Tensor) -> View:
        shape, strides = (_squeezed(tensor.shape, values) for values in (tensor.shape, tensor.stride()))
        if (key := _storage(tensor)) in self._defined:
            node, start, _ = self._defined[key]
            return View(node, start + int(tensor.storage_offset()), shape, strides)
        if tensor.dtype != torch.float32 or source_of(self._state.get(key, tensor)):
            raise CannotCapture(f"it uses a {tensor.dtype} constant of shape {list(tensor.shape)}")
        return View(Shared(tensor.numel(), tensor), 0, shape, strides)

    def product(self, x: Tensor, projection: Projection) -> Tensor:
        if len(x) != 1:
            raise CannotCapture(f"{projection.name} is applied to several rows for one token")
        view = self.view(x)
        node = self._products.setdefault(view, Product(0, view))
        start, node.size = node.size, node.size + projection.outputs
        node.projections.append(projection)
        return self.define(x.new_zeros(1, projection.outputs), node, start)

    def embedding(self, table: Tensor, indices: Tensor) -> Tensor:
        index = self.view(indices).node
        if not isinstance(index, Input) or indices.numel() != 1:
            raise CannotCapture("an embedding is indexed by neither the token nor its position")
        index.limit = min(index.limit, len(table))
        result = torch.zeros(*indices.shape, table.shape[1], dtype=table.dtype)
        return self.define(result, Embedding(table.shape[1], table, index))

    def attention(
        self, index: int, q: Tensor, k: Tensor, v: Tensor, scale: float, softcap: float | None
    ) -> Tensor:
        if q.shape[3] != v.shape[3] or q.shape[3] == 1 or scale <= 0:
            raise CannotCapture("its attention has an unusual head size or scale")
        queries, keys, values = [
            self.view(x)._replace(shape=(x.shape[1], x.shape[3]), strides=x.stride()[1::2]) for x in (q, k, v)
        ]
        name = self._names[self._layers[index].attention]
        return self.define(
            q.new_zeros(q.shape),
            Attention(q.numel(), name, index, queries, keys, values, scale, softcap or 0.0),
        )

    def other(self, func: Any, args: Any, kwargs: Any) -> Any:
        storages = [_storage(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        is_traced = any(key in self._defined or key in self._state for key in storages)
        if func._schema.is_mutable and is_traced:
            raise CannotCapture(f"it calls {func}, which works in place")
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise CannotCapture(f"it calls {func}, which is random")
        if is_traced and func in _REWRITES:
            with self:
                if (rewritten := _REWRITES[func](*args, **kwargs)) is not NotImplemented:
                    return rewritten
        result = func(*args, **kwargs)
        if not is_traced:
            return result
        outputs = tree_leaves(result)
        if not all(isinstance(output, Tensor) for output in outputs):
            raise CannotCapture("what it does depends on the values of its input")
        if all(_storage(output) in storages for output in outputs):
            return result
        try:
            if not isinstance(result, Tensor) or result.dtype != torch.float32 or not result.numel():
                raise CannotCapture(f"no kernel computes {func} in {outputs[0].dtype}")
            result = torch.zeros(result.shape, dtype=result.dtype)
            return self.define(result, Computed(result.numel(), self._parts(func, args, kwargs, result)))
        except CannotCapture as reason:
            for output in tree_leaves(result):
                self.define(output, Unknown(output.numel(), str(reason)))
            return result

    def _parts(self, func: Any, args: Any, kwargs: Any, result: Tensor) -> list[Part]:
        name = func.overloadpacket.__name__
        if name == "cat":
            dim = args[1] if len(args) > 1 else 0
            pieces = result.split([x.shape[dim] for x in args[0]], dim)
            return [self._part(None, [x], into) for x, into in zip(args[0], pieces, strict=True) if x.numel()]
        if (
            func is aten.sum.dim_IntList
            and list(args[1] or ()) in ([-1], [args[0].ndim - 1])
            and args[0].shape[-1] > 1
        ):
            into = result.view(*args[0].shape[:-1], 1).expand(args[0].shape)
            return [self._part(None, args[:1], into)._replace(sums=True)]
        if name in ("clone", "_to_copy"):
            return [self._part(None, args[:1], result)]
        if name == "gelu" and kwargs == {"approximate": "tanh"}:
            name, kwargs = "gelu_tanh", {}
        if name not in FUNCTIONS or kwargs or len(args) > 2:
            raise CannotCapture(f"no kernel computes {func}")
        return [self._part(name, args, result)]

    def _part(self, function: str | None, operands: Sequence[Any], into: Tensor) -> Part:
        views = tuple(
            self.view(x.expand(into.shape)) if isinstance(x, Tensor) else float(x) for x in operands
        )
        shape, strides = (_squeezed(into.shape, values) for values in (into.shape, into.stride()))
        if len(shape) > _MOST_DIMENSIONS:
            raise CannotCapture(f"it works on a token as a tensor of shape {list(shape)}")
        return Part(function, views, shape, int(into.storage_offset()), strides)
