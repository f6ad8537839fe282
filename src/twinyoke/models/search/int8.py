"""What scoring also finds out where int8 is offered: the formats' sensitivity, and the sparse heads' cost."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from twinyoke.headplan.kinds import Head, Sparse

from ..families import family_of, head_counts, layers_of
from ..progress import Progress
from .candidates import Choices, head_choices
from .density import Density
from .formats import FormatPrices
from .rounding import Rounding, Smoothing
from .sensitivity import Attended

SPARSE_OPTIONS = tuple(map(Sparse, (1e-4, 4e-4, 2e-3, 1e-2)))
SHORT_TOKENS = 1024
"""Enough for calibrating, and for scoring number formats alone."""
_HEADS_SAVE = 0.3
"""The share of attention's time that sparse heads and windows save at the default budget. It grows as
the budget's root."""
_LEAST_SAVING = 0.05
"""The share of the whole time that they must be able to save, to be worth scoring."""


def heads_can_pay(prices: FormatPrices, budget_over_default: float, progress: Progress) -> bool:
    if min(1.0, _HEADS_SAVE * math.sqrt(budget_over_default)) * prices.attention_share >= _LEAST_SAVING:
        return True
    cause = f"attention is {prices.attention_share:.0%} of the time"
    progress.tell(f"Sparse heads and windows are not tried: {cause}")
    return False


class Int8Scoring:
    """Score inside `rounding.summing`, and pass `watch` each layer's operands."""

    def __init__(
        self, model: Any, prices: FormatPrices, smoothing: Smoothing, options: Sequence[Head]
    ) -> None:
        self._model, self._prices, self._smoothing, self._options = model, prices, smoothing, options
        self.rounding = Rounding(model, prices.graph, smoothing)
        local_windows, heads = (
            [layer.local_window for layer in layers_of(model)],
            head_counts(model.config)[0],
        )
        self._density = Density(
            local_windows, heads, options, prices.sparse_tile, family_of(model.config).causal
        )

    def watch(self, attended: Attended) -> None:
        self.rounding.add_attention(attended)
        self._density.add(attended)

    def choices(self, table: Tensor, context: int, rounding_weight: float) -> tuple[Choices, ...]:
        """The heads, whose sensitivity is `table`, at their cost in int8; and then the formats."""
        heads = head_choices(self._model, self._options, table, context)
        shares = self._density.shares().flatten(0, 1).numpy() / self._prices.attention_speedup
        formats = self._prices.choices(self.rounding, self._smoothing, rounding_weight)
        return dataclasses.replace(heads, costs=heads.costs * shares), *formats
