"""Choose one request's tokens, with transformers' logits processors and a random generator of its own."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopPLogitsWarper,
)

from twinyoke.models.generation import LOWEST_TEMPERATURE, Sampling

_LIKELIEST = 1024


@dataclass(frozen=True)
class Adjustments:
    """OpenAI's additions to the logits. The penalties count only the answer's own tokens."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


class Sampler:
    def __init__(self, sampling: Sampling, adjustments: Adjustments) -> None:
        self._adjustments, self._counts = adjustments, Counter[int]()
        penalty, self._is_greedy = sampling.repetition_penalty, sampling.temperature <= LOWEST_TEMPERATURE
        self._repetition: Any = RepetitionPenaltyLogitsProcessor(float(penalty)) if penalty != 1 else None
        self._sampling = sampling
        self._chance = torch.Generator()
        self._chance.seed() if sampling.seed is None else self._chance.manual_seed(sampling.seed % 2**64)

    def choose(self, logits: Tensor, tokens: list[int]) -> int:
        """`tokens` are the prompt's and the answer's."""
        scores, extra = logits[None], self._adjustments
        if self._repetition:
            scores = self._repetition(torch.tensor([tokens]), scores)
        penalties = {
            x: -extra.presence_penalty - extra.frequency_penalty * n for x, n in self._counts.items()
        }
        for terms in filter(None, (penalties, extra.logit_bias)):
            scores = scores.index_add(
                1, torch.tensor(list(terms)), torch.tensor([list(terms.values())]).float()
            )
        # NumPy's argmax is several times as fast as torch's.
        chosen = int(scores.numpy().argmax()) if self._is_greedy else self._drawn(scores)
        if extra.presence_penalty or extra.frequency_penalty:
            self._counts[chosen] += 1
        return chosen

    def _drawn(self, scores: Any) -> int:
        """Sorting a whole vocabulary takes as long as a step, so the likeliest tokens serve where they
        suffice."""
        sampling, none, tokens, top_p = self._sampling, cast(Any, None), None, self._sampling.top_p
        scores = TemperatureLogitsWarper(float(sampling.temperature))(none, scores)
        if sampling.top_k or top_p < 1:
            likeliest, places = scores.topk(min(sampling.top_k or _LIKELIEST, scores.shape[1]))
            share = 1.0 if sampling.top_k else float((likeliest.logsumexp(1) - scores.logsumexp(1)).exp())
            if share >= top_p:
                scores, tokens, top_p = likeliest, places[0], top_p / share
        scores = TopPLogitsWarper(top_p)(none, scores) if top_p < 1 else scores
        scores = MinPLogitsWarper(sampling.min_p)(none, scores) if sampling.min_p else scores
        place = int(scores.softmax(1).multinomial(1, generator=self._chance))
        return place if tokens is None else int(tokens[place])
