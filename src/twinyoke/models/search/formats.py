"""Number formats as choices for the knapsack, priced for a prefill of the context and an answer after it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinyoke.headplan.formats import BF16, INT8_ATTENTION, PASSES, PRODUCT_FORMATS, Format
from twinyoke.headplan.kinds import Full
from twinyoke.headplan.plan import ModelPlan
from twinyoke.kernels.cpu.step.pages import PageFormat
from twinyoke.kernels.cpu.step.prefill import PagedPrefill
from twinyoke.kernels.cpu.step.spans import LayerShape
from twinyoke.kernels.cpu.target import host_int8_target
from twinyoke.planning.cost import Work

from ..costs import head_seconds, host_seconds
from ..engine.capture import capture
from ..engine.dispatch import captured_part
from ..engine.graph import CannotCapture, Graph, Product
from ..engine.products import takes_bf16
from .candidates import Choices, exact_plan
from .rounding import Rounding, Smoothing

_ANSWER_SHARE = 1 / 8
"""The tokens that are decoded, as a share of the context."""
_SPEEDUPS = {"vpmaddubsw": (2.3, 1.5), "vpdpbusd": (3.5, 2.3), "sdot": (3.5, 2.3)}
"""Of int8 over float32, for products and for attention. The first pair is measured on Zen 3; the others are
predicted from the instructions' rates."""
_BF16_SPEEDUP = 2.0
"""The instruction's rate on Zen 4."""
_EXACT_BYTES = 2
"""Of a weight in most checkpoints, which is what an exact product reads."""
_PRODUCT_OPTIONS: list[Format | None] = [None, *PRODUCT_FORMATS]


class FormatPrices:
    """Predicted seconds on one core."""

    def __init__(self, model: Any, context: int) -> None:
        """Raises `CannotCapture` if formats would not apply to the model as it runs now."""
        target = host_int8_target()
        if target is None or target.byte_dot is None:
            raise CannotCapture("this CPU has no instructions that multiply bytes")
        self.graph: Graph = capture(captured_part(model), exact_plan(model)).graph
        self._target, self._context, self._answer = (
            target,
            context,
            context * _ANSWER_SHARE * self.graph.is_language_model,
        )
        self.sparse_tile = (
            PagedPrefill(LayerShape(PageFormat(16, True), 1, 1, False, True)).tiling(target).tile_columns
        )
        """How many queries share one list of keys."""
        self._product_speedup, self.attention_speedup = _SPEEDUPS[target.byte_dot]
        self.products = np.array([self._product(product) for product in self.graph.roundable_products])
        """[products, options]"""
        heads = np.array([node.q.shape[0] for node in self.graph.attentions])
        floats = heads * head_seconds(model, [Full()], context)[:, 0]
        self.int8_heads = floats / self.attention_speedup
        """Each layer's attention in the prefill. Heads are priced in int8, which costs little quality."""
        reads = np.array([self._reading(2 * context * node.k.size) for node in self.graph.attentions])
        self.attentions = by_owner(self.graph, np.stack([floats - self.int8_heads + 4 * reads, reads], 1))
        """[layers that own their keys, options]: what each format costs besides `int8_heads`."""

    def _reading(self, size: float) -> float:
        return host_seconds(Work("matmul", "float32", 0, 1, self._answer * size))

    def _product(self, product: Product) -> list[float]:
        weights = product.size * product.depth
        tokens = 1 if self.graph.is_language_model and product is self.graph.head else self._context
        prefill, reading = (
            host_seconds(Work("matmul", "float32", 2 * weights * tokens, 256)),
            self._reading(weights),
        )
        int8 = [passes * prefill / self._product_speedup + reading for passes in PASSES.values()]
        # An option that saves nothing is never chosen.
        in_bf16 = prefill / _BF16_SPEEDUP if tokens > 1 and takes_bf16(product, self._target) else prefill
        return [prefill + _EXACT_BYTES * reading, in_bf16 + _EXACT_BYTES * reading, *int8]

    @property
    def attention_share(self) -> float:
        """Of the time of a plan that is all int8 and has no windows."""
        heads = self.int8_heads.sum()
        return float(heads / (heads + self.products[:, -1].sum() + self.attentions[:, -1].sum()))

    def choices(self, rounding: Rounding, smoothing: Smoothing, weight: float) -> tuple[Choices, Choices]:
        """`weight` multiplies the sensitivities."""
        in_bf16, weights, inputs = weight * rounding.products.numpy().T
        products = np.stack([np.zeros_like(weights), in_bf16, weights, weights + inputs], 1)
        attentions = by_owner(self.graph, np.outer(weight * rounding.attentions.numpy(), [0, 1]))
        return (
            _choices(self.graph.roundable_products, _PRODUCT_OPTIONS, self.products, products, smoothing),
            _choices(
                self.graph.roundable_attentions,
                [None, INT8_ATTENTION],
                self.attentions,
                attentions,
                smoothing,
            ),
        )


def by_owner(graph: Graph, by_layer: NDArray[np.float64]) -> NDArray[np.float64]:
    """A layer that borrows its keys has its lender's format, so its row is added to the lender's."""
    owners = [node.lender or node for node in graph.attentions]
    return np.array([by_layer[[x is node for x in owners]].sum(0) for node in graph.roundable_attentions])


def _choices(
    nodes: Sequence[Any], options: Sequence[Format | None],
    costs: NDArray[np.float64], sensitivity: NDArray[np.float64], smoothing: Smoothing,
) -> Choices:  # fmt: skip
    names = [node.name for node in nodes]

    def assign(plan: ModelPlan, chosen: Sequence[int]) -> ModelPlan:
        added = {
            name: option for name, number in zip(names, chosen, strict=True) if (option := options[number])
        }
        formats = {**plan.formats, **added}
        return dataclasses.replace(
            plan,
            formats=formats,
            smoothing={name: smoothing[name] for name in formats if formats[name] != BF16},
        )

    return Choices(costs, sensitivity, assign)
