"""Check a captured model against the model's own `forward`, on two sequences of random tokens.

The engine runs first, as a prefill and a decode step, and the result of each product and attention is kept.
Then `forward` runs. At each product and attention, what its own operands give is compared with the engine's
result, and it goes on from the engine's. So rounding does not build up, and each part is held to its own
format's error. Of a product only a few outputs are computed, so that mapped weights stay in their file.
"""

from collections import defaultdict
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from twinyoke.attention.kv_cache import KVCache

from ..mapped import release, stored
from .graph import CannotCapture, Node, Projection
from .intercepting import Interceptor
from .pages import PagedCache
from .running import Engine

_PREFILL, _SAMPLED_OUTPUTS = 9, 8
_EXACT, _INT8_PRODUCT, _INT8_ATTENTION = 2e-3, 0.1, 0.1
"""Relative errors that only a fault gives. An int8 product's is about 0.01."""
_SCORE_ERROR = 0.02
"""Of an int8 score, as a share of the typical score of a query and a key of those lengths."""


def check(model: Any, engine: Engine) -> None:
    graph, shape = engine.graph, (2, _PREFILL + 1)
    tokens = np.random.default_rng(0).integers(graph.tokens.limit, size=shape)
    positions = (np.arange(shape[1]) + np.array([[0], [5]])) % graph.positions.limit
    results: dict[Node, list[Tensor]] = defaultdict(list)

    def observe(node: Node, rows: Any) -> None:
        results[node].append(torch.from_numpy(rows.copy()).unflatten(0, (len(tokens), -1)))

    cache, parts = PagedCache(engine.layout, len(tokens)), (slice(_PREFILL), slice(_PREFILL, None))
    logits = [engine.run(tokens[:, part], positions[:, part], None, cache, observe=observe) for part in parts]
    with torch.device("cpu"):
        checker = _Checker(model, engine, {node: torch.cat(found, 1) for node, found in results.items()})
        expected = checker.run(torch.from_numpy(tokens), torch.from_numpy(positions)).logits
    _compare("the logits", torch.cat(logits, 1), expected, _EXACT * expected.norm())


def _compare(what: str, found: Tensor, expected: Tensor, tolerance: Tensor) -> None:
    if found.shape != expected.shape or not (found - expected).norm() <= tolerance + 1e-20:
        raise CannotCapture(f"the captured model differs from the model's own code at {what}")


class _Checker(Interceptor):
    def __init__(self, model: Any, engine: Engine, results: dict[Node, Tensor]) -> None:
        super().__init__(model)
        self._plan, self._results, self._attentions = engine.plan, results, engine.graph.attentions
        self.layers = engine.layout.layers
        self._waiting: dict[str, list[tuple[str, Tensor]]] = defaultdict(list)
        """By projection, for each time that it runs: its product's name, and its part of the result."""
        for product in engine.graph.products:
            parts = results[product].flatten(0, 1).split([x.outputs for x in product.projections], 1)
            for projection, part in zip(product.projections, parts, strict=True):
                self._waiting[projection.name].append((product.name, part))

    def product(self, x: Tensor, projection: Projection) -> Tensor:
        if not self._waiting[projection.name]:
            raise CannotCapture(f"{projection.name} runs only for some inputs")
        name, found = self._waiting[projection.name].pop(0)
        outputs = slice(projection.outputs // 2, projection.outputs // 2 + _SAMPLED_OUTPUTS)
        weight = stored(projection.weight)
        weight = (weight.T if projection.transposed else weight)[outputs].to(torch.float32, copy=True)
        if name in self._plan.formats:
            release(projection.weight)
        smoothing = torch.tensor(self._plan.smoothing.get(name, 1.0), dtype=torch.float32)
        typical = (x / smoothing).norm() * (weight * smoothing).norm() / x.shape[1] ** 0.5
        expected = x.double() @ weight.double().T  # A user's setting may lower float32's precision.
        tolerance = (_INT8_PRODUCT if name in self._plan.formats else _EXACT) * typical.maximum(
            expected.norm()
        )
        _compare(projection.name, found[:, outputs], expected, tolerance)
        return found.clone(memory_format=torch.contiguous_format)

    def embedding(self, table: Tensor, indices: Tensor) -> Tensor:
        return stored(table)[indices].float()

    def attention(
        self, index: int, q: Tensor, k: Tensor, v: Tensor, scale: float, softcap: float | None
    ) -> Tensor:
        node = self._attentions[index]
        found = self._results[node].unflatten(2, node.q.shape).transpose(1, 2)
        # The engine may run another plan than the one that the model has.
        routes, growth = self.layers[index].heads[:2]
        expected = KVCache(routes, growth).attend(q, k, v, None, scale, softcap, None)
        relative = _EXACT
        if node.name in self._plan.formats:  # Large scores have large errors, which the softmax passes on.
            smoothing = torch.tensor(self._plan.smoothing.get(node.name, np.ones(node.k.shape)))[:, None]
            queries, keys = q / smoothing.repeat_interleave(q.shape[1] // k.shape[1], 0), k * smoothing
            typical = scale * queries.norm(dim=3).max() * keys.norm(dim=3).max() / q.shape[3] ** 0.5
            relative = _INT8_ATTENTION + _SCORE_ERROR * float(typical)
        # Either side may have left out that share of the weight.
        relative += 2 * k.shape[2] * max(route.kind.skips_below for route in routes)
        _compare(node.name, found, expected, relative * v.norm() * (q.shape[1] / v.shape[1]) ** 0.5)
        return cast(Tensor, found)

    def other(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)
