"""A language model under one plan, run as a user's call would be: captured if it can be."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from twinyoke.headplan.plan import ModelPlan

from ..cache import cache_bytes
from ..engine.capture import capture
from ..engine.graph import POSITIONS, TOKENS, CannotCapture
from ..engine.pages import PagedCache
from ..engine.running import Engine
from ..integration import switch_to
from .running import continue_cache, final_hidden, logits_of
from .sample import Sample


class Predictions(NamedTuple):
    """For a sample's judged tokens. Logits take too much memory to keep."""

    hidden: Tensor
    logits_of: Callable[[Tensor], Tensor]


class Variant:
    """It changes the plan that the model has. With None for a plan, it is the stock model."""

    def __init__(self, model: Any, plan: ModelPlan | None) -> None:
        self._model, self._installed = model, plan and dataclasses.replace(plan, formats={})
        self.engine: Engine | None = None
        self.numbers = f"all in {str(model.dtype).removeprefix('torch.')}"
        """The number formats that run, in words."""
        if plan:
            switch_to(model, self._installed)
            try:
                self.engine = cast(Engine, capture(model, plan))
                self.numbers = self.engine.numbers
            except CannotCapture as reason:
                self.numbers += f"; the model is not captured, because {reason}"

    def activate(self) -> None:
        """Call it before `extend`, if another variant has run."""
        if self.engine is None:
            switch_to(self._model, self._installed)

    def extend(self, tokens: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        """As `continue_cache`."""
        if self.engine is None:
            return continue_cache(self._model, tokens, cache)
        cache = PagedCache(self.engine.layout, 1) if cache is None else cache
        ids, positions = tokens[None].cpu().numpy(), np.arange(len(tokens))[None] + cache.tokens
        if not self.engine.accepts({TOKENS: ids, POSITIONS: positions}):
            raise ValueError("the text has tokens or positions that the model has no embedding for")
        return self.engine.run(ids, positions, None, cache, "hidden")[0], cache

    def logits_of(self, hidden: Tensor) -> Tensor:
        return self.engine.logits_of(hidden) if self.engine else logits_of(self._model, hidden)

    @torch.no_grad()
    def predictions(self, sample: Sample) -> Predictions:
        self.activate()
        hidden = final_hidden(self._model, sample, self.extend if self.engine else None)
        return Predictions(hidden[sample.judged - 1], self.logits_of)

    def memory(self, cache: Any) -> tuple[int, int]:
        """The bytes of the weights that it reads, and of `cache`."""
        if self.engine is None:
            return sum(weight.nbytes for weight in self._model.parameters()), cache_bytes(cache)
        return sum(weights.nbytes for weights in self.engine.weights.values()), cache.nbytes
