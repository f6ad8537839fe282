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

from ..budget import DEFAULT_KL, Budget
from ..costs import work_share
from ..engine.graph import CannotCapture
from ..evaluate.metrics import Quality, compare, summarise
from ..evaluate.probe_kinds import ALL_KINDS, SCORING_KINDS
from ..evaluate.probes import probe_samples
from ..evaluate.running import final_hidden, not_finite
from ..evaluate.sample import Sample
from ..evaluate.variant import Predictions, Variant
from ..integration import install
from ..learned import Learned
from ..progress import Progress
from . import sensitivity
from .candidates import Candidates, exact_plan, head_choices
from .formats import FormatPrices
from .int8 import SHORT_TOKENS, SPARSE_OPTIONS, Int8Scoring, heads_can_pay
from .rounding import calibrate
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
_LEAST_TEXT_SHARE = 0.25
"""With less of a plan's sensitivity on text, refining it would change next to nothing."""
_LEAST_SENSITIVITY = 0.3
"""Refining never lowers a sensitivity below this share of it: a gradient is right only for small changes."""
_WORST_OVER_MEAN = 20.0
"""The worst kind of probe, with its margin, loses 10 to 30 times the estimate. This aims the first trial."""
_ROUNDING_WORST_OVER_MEAN = 4.0
"""The same for number formats, whose errors fall on all tokens alike."""
_SPARSE_WORST_OVER_MEAN = 8.0
"""The same for sparse heads, which never leave out a key that matters much."""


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
        self._originals: dict[int, Predictions] = {}
        if budget.max_work is not None:
            least = next(iter(windows_for(self.context)), Full())
            cheapest = ModelPlan(tuple((least,) * len(x) for x in self._exact.layers))
            share = work_share(model, cheapest, self.context)
            if 100 * share > budget.max_work:
                raise ValueError(
                    f"no plan does as little as {budget.max_work:g}% of the work at {self.context} tokens: "
                    f"the least is {math.ceil(1000 * share) / 10}%"
                )

    def score_heads_and_formats(self) -> Candidates:
        """Offer whatever can pay for this model, context and device."""
        model, options = self.model, [Full(), *windows_for(self.context)]
        install(model, self._exact)
        try:
            prices = FormatPrices(model, self.context)
        except CannotCapture as reason:
            self._progress.tell(f"Int8 is not tried, because {reason}")
            tables = self._sensitivity(options, {}, "", self._texts)
            return self._refined_if_text_counts(options, *tables, lambda x: self._candidates(options, x, {}))
        options += SPARSE_OPTIONS
        texts = self._texts
        short = [Sample.of_text(text.tokens[:SHORT_TOKENS]) for text in texts]
        if not heads_can_pay(prices, self._bounds()[0] / DEFAULT_KL, self._progress):
            options, texts = options[:1], short
        self._progress.expect(_tokens_in(short))
        self._progress.start("Calibrating")
        smoothing = calibrate(model, prices.graph, short)
        self._progress.advance(_tokens_in(short))
        int8 = Int8Scoring(model, prices, smoothing, options)
        on_probes, on_text = self._sensitivity(options, {}, "", texts, int8)
        for_formats = _ROUNDING_WORST_OVER_MEAN / _WORST_OVER_MEAN
        weights = [_SPARSE_WORST_OVER_MEAN / _WORST_OVER_MEAN if x.skips_below else 1 for x in options]

        def candidates_for(table: Tensor) -> Candidates:
            return Candidates(
                self._exact, int8.choices(table * torch.tensor(weights), self.context, for_formats)
            )

        return self._refined_if_text_counts(options, on_probes, on_text, candidates_for)

    def _refined_if_text_counts(
        self, options: Sequence[Head], on_probes: Tensor, on_text: Tensor,
        candidates_for: Callable[[Tensor], Candidates],
    ) -> Candidates:  # fmt: skip
        """Refining corrects only the sensitivity on text. On the probes' few answers it would fit noise."""
        weight = self._text_weight()

        def with_text(table: Tensor) -> Candidates:
            return candidates_for((on_probes + table * weight) / 2)

        candidates = with_text(on_text)
        chosen = self._chosen(candidates, self.first_guess(candidates))[..., None]
        text, probes = (float(table.gather(2, chosen).nansum()) for table in (on_text * weight, on_probes))
        if text <= _LEAST_TEXT_SHARE * (text + probes):
            return candidates
        rounds = [self._texts[first::ROUNDS] for first in range(min(ROUNDS, len(self._texts)))]
        self._progress.expect((SCORING_WORK + 1) * _tokens_in(self._texts))
        return self._refined(options, on_text, with_text, rounds)

    def score(self, options: Sequence[Head], feature_maps: Learned, version: str = "") -> Candidates:
        """Score heads on probes and text together. The text is weighted by how tight its bound is."""
        on_probes, on_text = self._sensitivity(options, feature_maps, version, self._texts)
        return self._candidates(options, (on_probes + on_text * self._text_weight()) / 2, feature_maps)

    def _text_weight(self) -> float:
        probe_bound, text_bound = self._bounds()
        return probe_bound / max(text_bound, 1e-9)

    def refine(self, max_work: float) -> Candidates:
        """For a work budget. Sparse heads compute every score, so only windows are offered."""
        options: list[Head] = [Full(), *windows_for(self.context, halfway_too=True)]
        rounds = [self._texts[first::ROUNDS] or self._texts for first in range(ROUNDS)]
        self._progress.expect((SCORING_WORK + 1) * sum(map(_tokens_in, rounds)))
        on_probes, alone = self._sensitivity(options, {}, "", rounds[-1])

        def with_text(table: Tensor) -> Candidates:
            return self._candidates(options, table + _PROBES_WEIGHT * on_probes, {})

        return self._refined(options, alone, with_text, rounds if max_work < 100 else [])

    def _refined(
        self, options: Sequence[Head], alone: Tensor, with_text: Callable[[Tensor], Candidates],
        rounds: Sequence[Sequence[Sample]],
    ) -> Candidates:  # fmt: skip
        """Score the heads again under the plan that the budget points to. `alone` is their score on text."""
        model, together, candidates = self.model, torch.zeros_like(alone), with_text(alone)
        for done, samples in enumerate(rounds):
            number, found = self.first_guess(candidates), []
            self._progress.start(f"Refining the plan, round {done + 1} of {len(rounds)}")
            for sample in samples:
                install(model, self._exact)
                with torch.no_grad():
                    original = final_hidden(model, sample)
                self._progress.advance(len(sample.tokens))
                install(model, dataclasses.replace(candidates.plan(number), formats={}))
                found.append(sensitivity.slopes(model, sample, original, options, self._advance(sample)))
            together += sensitivity.interplay(
                alone, torch.stack(found).mean(0), self._chosen(candidates, number)
            )
            # The mean over the plans so far, the original included, keeps the plan from swinging.
            candidates = with_text((alone + together / (done + 2)).maximum(_LEAST_SENSITIVITY * alone))
        return candidates

    def _chosen(self, candidates: Candidates, number: int) -> Tensor:
        """The number of each head's option, as [layers, heads]."""
        layers, heads = len(self._exact.layers), len(self._exact.layers[0])
        return torch.tensor(candidates.frontier.choices(number)[: layers * heads]).view(layers, heads)

    def first_guess(self, candidates: Candidates) -> int:
        """The plan that would meet the budget if the estimates were right."""
        if self._budget.max_work is not None:
            return candidates.frontier.first_costing(self._budget.max_work / 100)
        return candidates.frontier.last_within(AIM * self._bounds()[0] / _WORST_OVER_MEAN)

    def select(self, candidates: Candidates, version: str = "") -> tuple[int, float]:
        """The number of the cheapest plan that passed, and its mean KL divergence over text and probes."""
        distances, guess = {0: 0.0}, self.first_guess(candidates)
        groups: dict[
            frozenset[str], list[int]
        ] = {}  # Two samples have the same kinds of probe, or share none.
        for index, sample in enumerate(self._check):
            groups.setdefault(frozenset(answer.probe for answer in sample.answers), []).append(index)
        passed_under = dict.fromkeys(groups, 0)

        def trial(number: int) -> float:
            plan = candidates.plan(number)
            cost = f"{work_share(self.model, plan, self.context):.0%} of the attention scores"
            if plan.formats:
                cost += f" and fewer bits in {len(plan.formats)} places"
            # What has passed is not measured under a safer plan. Distilling needs every figure.
            wanted = [kinds for kinds in groups if version or passed_under[kinds] < number]
            indices = sorted(index for kinds in wanted for index in groups[kinds])
            self._progress.expect_trial(_tokens_in([self._check[index] for index in indices]))
            self._progress.start(f"Trying a plan with {cost}")
            scores = self._measure(plan, indices, version)

            def quality_of(part: list[int]) -> Quality:
                return summarise([self._check[index] for index in part], [scores[index] for index in part])

            for kinds in wanted:
                if self._budget.spent(quality_of(groups[kinds]), with_margin=True) <= 1:
                    passed_under[kinds] = number
            quality = quality_of(indices)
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

    def _advance(self, sample: Sample) -> sensitivity.Advance:
        return lambda share: self._progress.advance(share * SCORING_WORK * len(sample.tokens))

    def _sensitivity(
        self, options: Sequence[Head], feature_maps: Learned, version: str, texts: Sequence[Sample],
        int8: Int8Scoring | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """The sensitivity on probes, and that on text. `int8` gets the weighted mean of its own."""

        def scored(sample: Sample, weight: float) -> Tensor:
            arguments = self.model, sample, options, self._advance(sample)
            if int8 is None:
                name = f"sensitivity/{version}/{_digest(sample.tokens)}"
                return self.remember(name, functools.partial(sensitivity.sensitivity, *arguments))
            with int8.rounding.summing(weight / sensitivity.gradient_scale(sample)):
                return sensitivity.sensitivity(*arguments, int8.watch)

        tokens = SCORING_TOKENS * len(texts[0].tokens) // self.context
        sets = probe_samples(self._tokenizer, texts, SCORING_KINDS, "scoring", tokens), texts
        trial = _tokens_in(self._check) if self._budget.max_work is None else 0
        self._progress.expect(SCORING_WORK * sum(map(_tokens_in, sets)) + trial, trial=trial)
        self._progress.start("Scoring each head" if len(options) > 1 else "Scoring each layer")
        install(self.model, dataclasses.replace(self._exact, learned=feature_maps))
        on_probes, on_text = (
            torch.stack([scored(sample, weight / 2 / len(samples)) for sample in samples]).mean(0)
            for samples, weight in zip(sets, (1.0, self._text_weight()), strict=True)
        )
        if on_text[..., 1:].isnan().all() and len(options) > 1:
            raise not_finite("gradient", self.model.dtype)
        return on_probes, on_text

    def _candidates(self, options: Sequence[Head], table: Tensor, learned: Learned) -> Candidates:
        heads = head_choices(self.model, options, table, self.context, self._budget.max_work is not None)
        return Candidates(dataclasses.replace(self._exact, learned=learned), (heads,))

    def _measure(self, plan: ModelPlan, indices: Sequence[int], version: str) -> dict[int, Tensor]:
        """The scores of some of the check's samples."""
        exact, variant = (
            functools.cache(functools.partial(Variant, self.model, x)) for x in (self._exact, plan)
        )

        def scores(index: int, sample: Sample) -> Tensor:
            if index not in self._originals:
                self._originals[index] = exact().predictions(sample)
                self._progress.advance(len(sample.tokens))
            if plan.formats and variant().engine is None:
                raise ValueError(f"int8 cannot be measured: {variant().numbers}. Convert with --lossless")
            predictions = variant().predictions(sample)
            self._progress.advance(len(sample.tokens))
            return compare(sample, self._originals[index], [predictions])[0]

        found = {}
        for index in indices:
            sample = self._check[index]
            name = f"trial/{version}/{_digest(plan.layers, sample.tokens, sample.judged)}"
            found[index] = self.remember(name, functools.partial(scores, index, sample))
        return found
