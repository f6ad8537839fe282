"""Check a captured model against the model's own `forward`, on two sequences of random tokens.

The engine runs first, for a language model as a prefill and a decode step, and each kernel's result is kept.
Then `forward` runs. At each product and attention, what its own operands give is compared with the engine's
result, and it goes on from the engine's. So rounding does not build up, and each part is held to its own
format's error. Of a product only a few outputs are computed, so that mapped weights stay in their file.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from twinyoke.attention.kv_cache import KVCache

from ..attending import Extras, attend_layer
from ..families import family_of
from ..mapped import release, stored, stored_rows
from ..subclassing import stock_class
from ..wrappers import placeholder_tokens
from . import experts, mixers
from .base import BaseEngine
from .encoder import Batch, Encoder
from .graph import IS_REAL, POSITIONS, TOKENS, CannotCapture, ExpertProduct, Node, Projection
from .intercepting import Interceptor, Scoring
from .pages import PagedCache
from .running import Engine

_PREFILL, _SAMPLED_OUTPUTS = 9, 8
_EXACT, _INT8_PRODUCT, _INT8_ATTENTION = 2e-3, 0.1, 0.1
"""Relative errors that only a fault gives. An int8 product's is about 0.01."""
_SCORE_ERROR = 0.02
"""Of an int8 score, as a share of the typical score of a query and a key of those lengths."""


def check(model: Any, engine: Engine | Encoder) -> Any:
    """Returns the output of the model's `forward`."""
    shape, chance, results = (
        (2, _PREFILL + 1),
        np.random.default_rng(0),
        defaultdict[Node, list[Tensor]](list),
    )
    limits = {name: node.limit for name, node in engine.graph.inputs.items() if name != IS_REAL}
    inputs = {name: chance.integers(limit, size=shape) for name, limit in limits.items()}
    inputs[POSITIONS] = (np.arange(shape[1]) + np.array([[0], [5]])) % limits[POSITIONS]
    inputs[TOKENS][np.isin(inputs[TOKENS], placeholder_tokens(model.config))] = 0

    def observe(node: Node, rows: Any) -> None:
        results[node].append(torch.from_numpy(rows.copy()).unflatten(0, (shape[0], -1)))

    if isinstance(engine, Encoder):
        biases = family_of(model.config).distance_biases
        batch = Batch(
            inputs, np.ones(shape, bool), np.array([[0, shape[1]]] * 2), biases and partial(biases, model)
        )
        with torch.no_grad():
            found = engine.run(batch, observe=observe)
    else:
        cache, parts = PagedCache(engine.layout, shape[0]), (slice(_PREFILL), slice(_PREFILL, None))
        calls = [(inputs[TOKENS][:, part], inputs[POSITIONS][:, part], None, cache) for part in parts]
        found = torch.cat([engine.run(*call, observe=observe) for call in calls], 1)
    with torch.device("cpu"):
        checker = _Checker(model, engine, {node: torch.cat(rows, 1) for node, rows in results.items()})
        given = {name: torch.from_numpy(values) for name, values in inputs.items()}
        output = checker.run(partial(stock_class(model).forward, model), given)
    _compare("the result", found, output[0], _EXACT * output[0].norm())
    return output


def _compare(what: str, found: Tensor, expected: Tensor, tolerance: Tensor) -> None:
    if found.shape != expected.shape or not (found - expected).norm() <= tolerance + 1e-20:
        raise CannotCapture(f"the captured model differs from the model's own code at {what}")


class _Checker(Interceptor):
    def __init__(self, model: Any, engine: BaseEngine, results: dict[Node, Tensor]) -> None:
        super().__init__(model)
        self._plan, self._results, self._attentions = engine.plan, results, engine.graph.attentions
        self.layers = engine.layers
        self._waiting: dict[str, list[tuple[str, Tensor]]] = defaultdict(list)
        """By projection, for each time that it runs: its product's name, and its part of the result."""
        for product in engine.graph.products:
            rows, sizes = results[product].flatten(0, 1), [x.outputs for x in product.projections]
            parts = (
                [rows.unflatten(1, (-1, *sizes))]
                if isinstance(product, ExpertProduct)
                else rows.split(sizes, 1)
            )
            for projection, part in zip(product.projections, parts, strict=True):
                self._waiting[projection.name].append((product.name, part))

    def product(self, x: Tensor, projection: Projection) -> Tensor:
        if projection.name.startswith("pooler."):  # It is not captured.
            return x @ projection.weight.T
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
        return stored_rows(table, indices)

    def experts(self, module: Any, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        names = {key: f"{self.names[module]}.{key}" for key in experts.WEIGHTS}

        def multiply(_: Tensor, key: str) -> Tensor:
            return self._waiting[names[key]].pop(0)[1]

        with _disable_current_modes():
            found = experts.mixture(module, x, choices, weights, multiply, self.embedding)
            last = slice(-1, None)  # One token's experts are few, and so little of the file is read.
            expected = experts.stock_result(module, x[last], choices[last], weights[last])
        is_rounded = any(name in self._plan.formats for name in names.values())
        _compare(
            self.names[module],
            found[last],
            expected,
            (2 * _INT8_PRODUCT if is_rounded else _EXACT) * expected.norm(),
        )
        return found

    def mixer(self, module: Any, x: Tensor, run_stock: Callable[[], Tensor]) -> Tensor:
        """Its output layer then shows whether the engine's recurrences gave the same."""
        with mixers.as_yardstick():
            return run_stock()

    def attention(self, index: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        node, (scale, softcap, sink_logits, biases) = self._attentions[index], scoring
        found = self._results[node].unflatten(2, node.q.shape).transpose(1, 2)
        # The engine may run another plan than the one that the model has.
        routes, growth, local_window = self.layers[index].heads
        if self.layers[index].shape.is_causal:
            expected = KVCache(routes, growth).attend(q, k, v, None, scale, softcap, None, sink_logits)
        else:
            kinds = [growth.bidirectional(x.kind, k.shape[2]) if growth else x.kind for x in routes]
            extras = Extras(sink_logits, biases, bool(local_window))
            expected = attend_layer(q, k, v, kinds, False, scale, None, softcap, None, extras)
        relative, owner = _EXACT, (node.lender or node).name
        if owner in self._plan.formats:  # Large scores have large errors, which the softmax passes on.
            smoothing = torch.tensor(self._plan.smoothing.get(owner, np.ones(node.k.shape)))[:, None]
            queries, keys = q / smoothing.repeat_interleave(q.shape[1] // k.shape[1], 0), k * smoothing
            typical = scale * queries.norm(dim=3).max() * keys.norm(dim=3).max() / q.shape[3] ** 0.5
            relative = _INT8_ATTENTION + _SCORE_ERROR * float(typical)
        # Either side may have left out that share of the weight.
        relative += 2 * k.shape[2] * max(route.kind.skips_below for route in routes)
        _compare(node.name, found, expected, relative * v.norm() * (q.shape[1] / v.shape[1]) ** 0.5)
        return cast(Tensor, found)

    def other(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)
