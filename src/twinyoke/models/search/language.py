"""Score a language model's heads on text and probes, and try plans on others."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from twinyoke.headplan.kinds import Full, Head, Window
from twinyoke.headplan.plan import ModelPlan

from ..budget import Budget
from ..costs import work_share
from ..evaluate.metrics import Quality, compare, judged_hidden, summarise
from ..evaluate.probe_kinds import ALL_KINDS, SCORING_KINDS
from ..evaluate.probes import probe_samples
from ..evaluate.running import final_hidden, not_finite
from ..evaluate.sample import Sample
from ..integration import install
from ..learned import Learned
from ..progress import Progress
from . import sensitivity
from .candidates import Candidates, exact_plan, head_choices
from .sensitivity import SCORING_WORK
from .trials import AIM, search

SINKS = 4
SMALLEST_WINDOW = 32
SCORING_TOKENS = 4096
"""The tokens of text to score heads on. The probes have as many again."""
MOST_TEXTS = 8
"""The most samples of text in a set."""
ROUNDS = 4
"""The rounds of refining a plan. Each uses different text."""
_PROBES_WEIGHT = 0.1
"""The probes' weight in refining. Answers lose about ten times the KL of text, and would else dominate."""
_LEAST_SENSITIVITY = 0.3
"""Refining never lowers a sensitivity below this share of it: a gradient is right only for small changes."""
_WORST_OVER_MEAN = 20.0
"""The worst kind of probe, with its margin, loses 10 to 30 times the estimate. This aims the first trial."""


def texts_in(tokens: int, context: int, least: int = 1) -> int:
    return min(max(least, tokens // context), MOST_TEXTS)


def windows_for(context: int, halfway_too: bool = False) -> list[Window]:
    steps = range((context // (2 * SMALLEST_WINDOW)).bit_length())
    firsts = [SMALLEST_WINDOW, 3 * SMALLEST_WINDOW // 2][: 1 + halfway_too]
    return [Window(first << step, SINKS) for step in steps for first in firsts]


def _tokens_in(samples: Sequence[Sample]) -> int:
    return sum(len(sample.tokens) for sample in samples)


def _digest(*parts: object) -> str:
    plain = [part.tolist() if isinstance(part, Tensor) else part for part in parts]
    return hashlib.sha256(repr(plain).encode()).hexdigest()[:16]


class LanguageSearch:
    """Needs a model with frozen weights, and leaves the last plan that it tried installed.

    `remember` may serve a result from an earlier run. A `version` names the state of the learned weights.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: Any,
        scoring: Sequence[Sample],
        check: Sequence[Sample],
        questions: Sequence[Sample],
        budget: Budget,
        progress: Progress,
    ) -> None:
        self.model, self.context = model, len(check[0].tokens)
        self.remember: Callable[[str, Callable[[], Tensor]], Tensor] = lambda _, compute: compute()
        self._tokenizer, self._texts, self._budget, self._progress = tokenizer, scoring, budget, progress
        self._exact = exact_plan(model, self.context)
        self._check = [*probe_samples(tokenizer, check, ALL_KINDS, "check"), *questions]
        # Text loses far less KL than the worst probe, so with only a KL budget, trials skip it.
        if budget.max_loss is not None or budget.max_work is not None:
            self._check += check
        self._originals: dict[int, Tensor] = {}
        if budget.max_work is not None:
            least = next(iter(windows_for(self.context)), Full())
            cheapest = ModelPlan(tuple((least,) * len(x) for x in self._exact.layers))
            share = work_share(model, cheapest, self.context)
            if 100 * share > budget.max_work:
                raise ValueError(
                    f"no plan does as little as {budget.max_work:g}% of the work at {self.context} tokens: "
                    f"the least is {math.ceil(1000 * share) / 10}%"
                )

    def score(self, options: Sequence[Head], feature_maps: Learned, version: str = "") -> Candidates:
        """Score heads on probes and text together. The text is weighted by how tight its bound is."""
        on_probes, on_text = self._sensitivity(options, feature_maps, version, self._texts)
        probe_bound, text_bound = self._bounds()
        table = (on_probes + on_text * (probe_bound / max(text_bound, 1e-9))) / 2
        return self._candidates(options, table, feature_maps)

    def refine(self, max_work: float) -> Candidates:
        """A work budget fixes the plan's place on the frontier, so heads can be scored again under it."""
        options: list[Head] = [Full(), *windows_for(self.context, halfway_too=True)]
        model = self.model
        rounds = [self._texts[first::ROUNDS] or self._texts for first in range(ROUNDS)]
        self._progress.expect((SCORING_WORK + 1) * sum(map(_tokens_in, rounds)))
        on_probes, alone = self._sensitivity(options, {}, "", rounds[-1])
        on_probes, together = _PROBES_WEIGHT * on_probes, torch.zeros_like(alone)
        candidates = self._candidates(options, alone + on_probes, {})
        for done, samples in enumerate(rounds if max_work < 100 else []):
            number, found = candidates.frontier.first_costing(max_work / 100), []
            self._progress.start(f"Refining the plan, round {done + 1} of {ROUNDS}")
            for sample in samples:
                install(model, self._exact)
                with torch.no_grad():
                    original = final_hidden(model, sample)
                self._progress.advance(len(sample.tokens))
                install(model, candidates.plan(number))
                found.append(sensitivity.slopes(model, sample, original, options, self._advance))
            chosen = torch.tensor(candidates.frontier.choices(number)[: alone.shape[:2].numel()])
            together += sensitivity.interplay(alone, torch.stack(found).mean(0), chosen.view(alone.shape[:2]))
            # The mean over the plans so far, the original included, keeps the plan from swinging.
            corrected = (alone + together / (done + 2)).maximum(_LEAST_SENSITIVITY * alone)
            candidates = self._candidates(options, corrected + on_probes, {})
        return candidates

    def first_guess(self, candidates: Candidates) -> int:
        """The plan that would meet the budget if the estimates were right."""
        if self._budget.max_work is not None:
            return candidates.frontier.first_costing(self._budget.max_work / 100)
        return candidates.frontier.last_within(AIM * self._bounds()[0] / _WORST_OVER_MEAN)

    def select(self, candidates: Candidates, version: str = "") -> tuple[int, float]:
        """The number of the cheapest plan that passed, and its mean KL divergence over text and probes."""
        distances, guess = {0: 0.0}, self.first_guess(candidates)

        def trial(number: int) -> float:
            plan = candidates.plan(number)
            cost = f"{work_share(self.model, plan, self.context):.0%} of the attention scores"
            self._progress.expect_trial(_tokens_in(self._check))
            self._progress.start(f"Trying a plan with {cost}")
            quality = self._measure(plan, version)
            self._progress.tell(f"With {cost}, {self._budget.outcome(quality, with_margin=True)}")
            means = [mean.value for mean in quality.divergences.values()]
            distances[number] = sum(means) / len(means)
            return self._budget.spent(quality, with_margin=True)

        if self._budget.max_work is None:
            guess = search(candidates.frontier, candidates.frontier.estimate[guess], trial)
        elif guess and candidates.base.learned:  # Distilling must compare its results.
            trial(guess)
        return guess, distances.get(guess, math.nan)

    def _bounds(self) -> tuple[float, float]:
        """The bounds for probes and for text, in nats. A rise in loss is about as large as the KL."""
        max_kl, max_loss = self._budget.max_kl, self._budget.max_loss
        if max_kl is None:
            return 1.0, 1.0
        return max_kl, max_kl if max_loss is None else math.log1p(max_loss / 100)

    def _scoring_probes(self, texts: Sequence[Sample], seed: str) -> list[Sample]:
        return probe_samples(self._tokenizer, texts, SCORING_KINDS, seed, SCORING_TOKENS)

    def _advance(self, share: float) -> None:
        self._progress.advance(share * SCORING_WORK * self.context)

    def _sensitivity(
        self, options: Sequence[Head], feature_maps: Learned, version: str, texts: Sequence[Sample]
    ) -> tuple[Tensor, Tensor]:
        """The sensitivity on probes, and that on text."""

        def scored(sample: Sample) -> Tensor:
            compute = functools.partial(sensitivity.sensitivity, self.model, sample, options, self._advance)
            return self.remember(f"sensitivity/{version}/{_digest(sample.tokens)}", compute)

        sets = self._scoring_probes(texts, "scoring"), texts
        trial = _tokens_in(self._check) if self._budget.max_work is None else 0
        self._progress.expect(SCORING_WORK * sum(map(_tokens_in, sets)) + trial, trial=trial)
        self._progress.start("Scoring each head")
        install(self.model, dataclasses.replace(self._exact, learned=feature_maps))
        on_probes, on_text = (torch.stack([scored(sample) for sample in samples]).mean(0) for samples in sets)
        if on_text[..., 1:].isnan().all() and len(options) > 1:
            raise not_finite("gradient", self.model.dtype)
        return on_probes, on_text

    def _candidates(self, options: Sequence[Head], table: Tensor, learned: Learned) -> Candidates:
        heads = head_choices(self.model, options, table, self.context, self._budget.max_work is not None)
        return Candidates(dataclasses.replace(self._exact, learned=learned), (heads,))

    def _measure(self, plan: ModelPlan, version: str) -> Quality:
        def scores(index: int, sample: Sample) -> Tensor:
            if index not in self._originals:
                install(self.model, self._exact)
                self._originals[index] = judged_hidden(self.model, sample)
                self._progress.advance(len(sample.tokens))
            install(self.model, plan)
            hidden = judged_hidden(self.model, sample)
            self._progress.advance(len(sample.tokens))
            return compare(self.model, sample, self._originals[index], [hidden])[0]

        found: list[Tensor] = []
        for index, sample in enumerate(self._check):
            name = f"trial/{version}/{_digest(plan.layers, sample.tokens, sample.judged)}"
            found.append(self.remember(name, functools.partial(scores, index, sample)))
        return summarise(self._check, found)
