"""What `Engine` and `Encoder` share: a graph's weights and attention under one plan."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinyoke.headplan.formats import INT8_ATTENTION
from twinyoke.headplan.growth import Growth, confine
from twinyoke.headplan.plan import ModelPlan
from twinyoke.headplan.routes import routes_of
from twinyoke.kernels.cpu.codegen.code import round_up
from twinyoke.kernels.cpu.step.pages import PageFormat
from twinyoke.kernels.cpu.step.spans import LayerShape
from twinyoke.kernels.cpu.target import Target

from ..cache import LayerHeads
from ..families import Layer
from .graph import Attention, Graph
from .pages import CachedLayer
from .products import FloatWeights, Int8Weights, Packed, weights_of

CHUNK = 256
"""Tokens in a launch. Their activations stay in the CPU's cache, and each weight is read once."""


class BaseEngine:
    """Any number of threads may call an engine at once. It assumes that the model's tensors stay where they
    are."""

    def __init__(
        self,
        graph: Graph,
        plan: ModelPlan,
        layers: list[Layer],
        is_causal: bool,
        target: Target,
        packed: Packed,
    ) -> None:
        self.graph, self.plan, self.is_causal, self.target = graph, plan, is_causal, target
        self.layers = [self._cached_layer(*pair) for pair in zip(graph.attentions, layers, strict=True)]
        self.weights = weights_of(graph.products, plan.formats, plan.smoothing, target, packed)
        self.numbers = self._numbers_in_words()
        self.output_class: Any = None
        self.cache_key = ""
        """What the model's `forward` returns, and what it calls its cache. `capture` sets them."""

    def _cached_layer(self, node: Attention, layer: Layer) -> CachedLayer:
        local_window, owner = layer.local_window, node.lender or node
        plan, (heads, size), kv_heads = self.plan, node.q.shape, node.k.shape[0]
        routes = routes_of([confine(kind, local_window) for kind in plan.layers[node.layer]], kv_heads)
        growth = None if plan.grows_after is None else Growth(plan.grows_after, local_window)
        page = PageFormat(round_up(size, 16), plan.formats.get(owner.name) == INT8_ATTENTION)
        smoothing = plan.smoothing.get(owner.name) if page.is_int8 else None
        constants = np.ones((kv_heads, size)) if smoothing is None else smoothing
        is_sparse, has_sinks = any(route.kind.skips_below for route in routes), node.sink_logits is not None
        shape = LayerShape(
            page, heads, kv_heads, bool(node.softcap), is_sparse, has_sinks, self.is_causal, node.has_biases
        )
        heads_of_layer = LayerHeads(routes, growth, local_window)
        return CachedLayer(
            heads_of_layer, shape, size, constants.astype(np.float32).tobytes(), layer.place, owner.layer
        )

    def _numbers_in_words(self) -> str:
        formats, layers = self.plan.formats, self.layers
        if not formats:
            return "all in float32"
        counts = Counter(
            formats[product.name]
            if isinstance(weights, Int8Weights) or (isinstance(weights, FloatWeights) and weights.in_bf16)
            else "float32"
            for product, weights in self.weights.items()
        )
        products = ", ".join(f"{count} in {name}" for name, count in counts.most_common())
        int8_layers = sum(layer.shape.format.is_int8 for layer in layers)
        return f"of the products, {products}; attention in int8 in {int8_layers} of {len(layers)} layers"

    def accepts(self, inputs: Mapping[str, NDArray[np.int64]]) -> bool:
        """Whether they are within the embeddings. The kernels do not check."""
        return all(x.view(np.uint64).max() < self.graph.inputs[name].limit for name, x in inputs.items())
