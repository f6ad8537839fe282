"""Choose one request's tokens, with transformers' logits processors and a random generator of its own."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from twinyoke.models.generation import LOWEST_TEMPERATURE, Sampling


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
        settings: list[tuple[Any, float, float]] = [
            (TemperatureLogitsWarper, float(sampling.temperature), 1),
            (TopKLogitsWarper, sampling.top_k, 0),
            (TopPLogitsWarper, sampling.top_p, 1),
            (MinPLogitsWarper, sampling.min_p, 0),
        ]
        self._warpers = [] if self._is_greedy else [kind(x) for kind, x, neutral in settings if x != neutral]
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
        for warper in self._warpers:
            scores = warper(None, scores)
        # NumPy's argmax is ten times as fast as torch's, which would take 3% of a small model's step.
        chosen = (
            scores.numpy().argmax()
            if self._is_greedy
            else scores.softmax(1).multinomial(1, generator=self._chance)
        )
        if extra.presence_penalty or extra.frequency_penalty:
            self._counts[int(chosen)] += 1
        return int(chosen)
