"""Trace a model's `forward` for one token. A tensor is known by its storage, so views need no rules."""

import functools
import inspect
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import GenerationMixin

from twinyoke.kernels.cpu.step.convolution import CausalConvolution
from twinyoke.kernels.cpu.step.delta import GatedDelta
from twinyoke.kernels.cpu.step.rows import FUNCTIONS

from ..evaluate.running import logits_of
from ..families import layers_of, state_places
from ..mapped import source_of
from ..subclassing import stock_class
from ..wrappers import is_multimodal, text_model
from . import experts, mixers
from .graph import (
    IS_REAL,
    POSITIONS,
    TOKENS,
    TYPES,
    Attention,
    CannotCapture,
    Computed,
    Embedding,
    ExpertProduct,
    Graph,
    Input,
    Node,
    Part,
    Product,
    Projection,
    Recurrence,
    Shared,
    TopK,
    Unknown,
    View,
)  # fmt: skip
from .intercepting import Interceptor, Scoring, aten
from .rewrites import REWRITES
from .states import StateShape

_MOST_DIMENSIONS = 2
_ROUTER = re.compile(r"\.(gate|router)(\.|$)")
"""Such a projection gets a product of its own. A router of another name keeps its whole product exact."""


def trace(model: Any) -> Graph:
    """`model` has a plan. It is a language model, or a base model that takes tokens."""
    is_language_model = isinstance(model, GenerationMixin)
    with torch.device("cpu"):
        tracer = _Tracer(model)
        takes_types = not is_language_model and TYPES in inspect.signature(type(model).forward).parameters
        given = {name: tracer.input(name, torch.long) for name in (TOKENS, POSITIONS, *[TYPES] * takes_types)}
        try:
            output = tracer.run(_text_forward(model), given)
        except (IndexError, RuntimeError) as error:  # Its code meets stand-ins, which have no true values.
            raise CannotCapture(f"tracing it failed: {error}") from error
    wanted = "logits" if is_language_model else "last_hidden_state"
    if output.keys() - {"pooler_output"} != {wanted}:
        raise CannotCapture(f"it returns {', '.join(output.keys())}")
    result = tracer.view(output[wanted])
    graph = Graph(_needed(tracer.nodes, result.node), tracer.inputs, result, is_language_model)
    if unknown := next((node for node in graph.nodes if isinstance(node, Unknown)), None):
        raise CannotCapture(unknown.reason)
    if [node.layer for node in graph.attentions] != list(range(len(layers_of(model)))):
        raise CannotCapture("its layers do not each attend once, in order")
    if sorted({shape.place for shape in graph.states}) != state_places(model.config):
        raise CannotCapture("no kernel computes its layers that have a state")
    output_weight = getattr(model.get_output_embeddings(), "weight", None)
    if is_language_model and [x.weight is output_weight for x in graph.head.projections] != [True]:
        raise CannotCapture("its last product is not the output layer")
    return graph


def _text_forward(model: Any) -> Callable[..., Any]:
    """A multimodal model's own looks for images in the tokens. The check shows that it adds nothing else."""
    if not is_multimodal(model.config):
        return functools.partial(stock_class(model).forward, model)
    if not isinstance(model, GenerationMixin):
        raise CannotCapture("it is a multimodal model without an output layer")
    return lambda **inputs: {"logits": logits_of(model, text_model(model)(**inputs)[0])}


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
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.nodes: list[Node] = []
        self._defined: dict[int, tuple[Node, int, Tensor]] = {}
        """For each storage: its node, where in that it starts, and a tensor that keeps the storage alive."""
        self._products: dict[tuple[View, bool], Product] = {}
        self._lenders: dict[tuple[View, View], Attention] = {}
        self.inputs: dict[str, Input] = {}
        self._layers = layers_of(model)
        self._state = {_storage(x): x for x in itertools.chain(model.parameters(), model.buffers())}
        self._is_real = self.input(IS_REAL, torch.float32) if state_places(model.config) else torch.ones(())

    def input(self, name: str, dtype: torch.dtype) -> Tensor:
        self.inputs[name] = Input(1, name)
        return self.define(torch.zeros(1, 1, dtype=dtype), self.inputs[name])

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

    def _matrix(self, x: Tensor) -> View:
        """Of the last two dimensions, whatever their sizes."""
        return self.view(x)._replace(shape=tuple(x.shape[-2:]), strides=x.stride()[-2:])

    def _result(self, node: Node, *shape: int) -> Tensor:
        with _disable_current_modes():
            return self.define(torch.zeros(shape, dtype=torch.float32), node)

    def product(self, x: Tensor, projection: Projection) -> Tensor:
        if len(x) != 1:
            raise CannotCapture(f"{projection.name} is applied to several rows for one token")
        view, is_router = self.view(x), bool(_ROUTER.search(projection.name))
        node = self._products.setdefault((view, is_router), Product(0, view))
        start, node.size = node.size, node.size + projection.outputs
        node.projections.append(projection)
        return self.define(x.new_zeros(1, projection.outputs), node, start)

    def embedding(self, table: Tensor, indices: Tensor) -> Tensor:
        view, shape = self._indices(indices, len(table)), (*indices.shape, *table.shape[1:])
        if view is None:
            return self._result(
                Unknown(0, "a table is indexed by neither an input nor a router's choices"), *shape
            )
        return self._result(Embedding(math.prod(shape), table, view), *shape)

    def _indices(self, indices: Tensor, limit: int) -> View | None:
        """If they can be known to lie below `limit`. The kernels do not check."""
        view = self.view(indices) if _storage(indices) in self._defined else None
        if view and isinstance(view.node, Input) and view.size == 1:
            view.node.limit = min(view.node.limit, limit)
            return view
        is_choices = view and isinstance(view.node, TopK) and view.node.x.size <= limit
        return view if view and is_choices and view.is_contiguous and indices.dtype == torch.long else None

    def attention(self, index: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        scale, softcap, sink_logits, biases = scoring
        if q.shape[3] != v.shape[3] or q.shape[3] == 1 or scale <= 0:
            raise CannotCapture("its attention has an unusual head size or scale")
        if sink_logits is not None and self._state.get(_storage(sink_logits)) is not sink_logits:
            raise CannotCapture("its attention sinks are not a parameter")
        queries, keys, values = [self._matrix(x[0, :, 0]) for x in (q, k, v)]
        name, lender = self.names[self._layers[index].attention], self._lenders.get((keys, values))
        settings = scale, softcap or 0.0, sink_logits, biases is not None, lender
        node = Attention(q.numel(), name, index, queries, keys, values, *settings)
        self._lenders.setdefault((keys, values), node)
        return self._result(node, *q.shape)

    def experts(self, module: Any, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        if (view := self._indices(choices, len(module.down_proj))) is None or len(x) != 1:
            raise CannotCapture("its experts are not chosen as the largest of a router's scores")

        def multiply(inputs: Tensor, name: str) -> Tensor:
            projection = experts.projection_of(module, self.names[module], name)
            node = ExpertProduct(
                view.size * projection.outputs, self._matrix(inputs), [projection], choices=view
            )
            return self._result(node, 1, view.size, projection.outputs)

        return experts.mixture(module, x, choices, weights, multiply, self.embedding)

    def mixer(self, module: Any, x: Tensor, run_stock: Callable[[], Tensor]) -> Tensor:
        return mixers.mix(module, x * self._is_real, self)

    def convolution(self, place: int, x: Tensor, weight: Tensor) -> Tensor:
        if len(x) % 16 or not weight.is_contiguous():
            raise CannotCapture(f"the kernel of a convolution takes multiples of 16 channels, not {len(x)}")
        shape = StateShape(place, CausalConvolution(len(x), weight.shape[2]))
        return self._result(Recurrence(len(x), shape, [self.view(x)], weight), len(x))

    def delta_rule(
        self, place: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor
    ) -> Tensor:
        if k.shape[1] % 16 or v.shape[1] % 16:
            raise CannotCapture("the kernel of the delta rule takes head sizes that are multiples of 16")
        shape = StateShape(place, GatedDelta(len(k), len(v), k.shape[1], v.shape[1]))
        operands = [self.view(x) for x in (q, k, v, log_decay, rate)]
        return self._result(Recurrence(v.numel(), shape, operands), *v.shape)

    def _in_place(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        """From here on, the tensor's storage stands for a new node."""
        target, name = args[0], func.overloadpacket.__name__.removesuffix("_")
        if (
            _storage(target) not in self._defined
            or not func._schema.name.endswith("_")
            or not hasattr(aten, name)
        ):
            raise CannotCapture(f"it calls {func}, which works in place")
        node, start, whole = self._defined[_storage(target)]
        try:
            if target.dtype != torch.float32:
                raise CannotCapture(f"no kernel computes {func} in {target.dtype}")
            with self:
                value = args[1] if name == "copy" else getattr(aten, name)(*args, **kwargs)
            size, parts = whole.numel(), [self._part(None, [value], target)]
            if target.numel() != size or not target.is_contiguous():
                parts.insert(0, Part(None, (View(node, start, (size,), (1,)),), (size,), 0, (1,)))
            self.define(whole, Computed(size, parts))
        except CannotCapture as reason:
            self.define(whole, Unknown(0, str(reason)))
        return cast(Tensor, target)

    def _top_k(
        self, x: Tensor, count: int, dim: int = -1, largest: bool = True, is_sorted: bool = True
    ) -> Any:
        if not largest or x.numel() != x.shape[dim] or x.dtype != torch.float32 or count > x.numel():
            raise CannotCapture("no kernel computes its topk")
        sources = [self.view(x).node]
        for source in sources:
            if isinstance(source, Product):
                source.is_router = True
            elif isinstance(source, Computed):
                sources += {view.node for view in source.reads()} - set(sources)
        node, shape = TopK(2 * count, self.view(x)), [count if size > 1 else 1 for size in x.shape]
        return self._result(node, *shape), self.define(torch.arange(count).view(shape), node, count)

    def other(self, func: Any, args: Any, kwargs: Any) -> Any:
        storages = [_storage(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        is_traced = any(key in self._defined or key in self._state for key in storages)
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise CannotCapture(f"it calls {func}, which is random")
        if is_traced and func._schema.is_mutable:
            return self._in_place(func, args, kwargs)
        if is_traced and func is aten.topk.default:
            return self._top_k(*args)
        if func is aten.index.Tensor and self._state.get(_storage(args[0])) is args[0] and len(args[1]) == 1:
            return self.embedding(cast(Tensor, args[0]), args[1][0])
        if is_traced and func in REWRITES:
            with self:
                if (rewritten := REWRITES[func](*args, **kwargs)) is not NotImplemented:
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
            func in (aten.sum.dim_IntList, aten.amax.default)
            and len(args) > 1
            and list(args[1] or ()) in ([-1], [args[0].ndim - 1])
            and args[0].shape[-1] > 1
        ):
            into = result.view(*args[0].shape[:-1], 1).expand(args[0].shape)
            return [self._part(None, args[:1], into)._replace(reduction=name)]
        if name in ("clone", "_to_copy") or (
            name in ("sum", "amax") and result.numel() == args[0].numel() == 1
        ):
            return [self._part(None, args[:1], result)]
        if name == "gelu" and kwargs == {"approximate": "tanh"}:
            name, kwargs = "gelu_tanh", {}
        if name not in FUNCTIONS or kwargs or len(args) > (1 if name == "softplus" else 2):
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
