"""Measure a language model under several plans, in turns: speed, memory and quality."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from twinyoke.headplan.plan import ModelPlan
from twinyoke.timing import stopwatch

from ..integration import plan_restored
from ..progress import Progress
from .metrics import Quality, compare, summarise
from .probe_kinds import ALL_KINDS, PASS_KEYS
from .running import evaluating
from .sample import Sample
from .variant import Predictions, Variant

DECODE_STEPS = 8
"""The last tokens of each sample are fed one at a time."""


@dataclass(frozen=True)
class Figures:
    prefill_seconds: float
    """The fastest pass over one context, which fills the cache."""
    decode_seconds: float
    """The median step at the end of that context."""
    cache_bytes: int
    weight_bytes: int
    numbers: str
    """The number formats that ran, in words."""
    quality: Quality

    def as_json(self) -> dict[str, Any]:
        text, probes = self.quality.text, self.quality.probes
        assert text
        order = sorted(probes, key=lambda name: [*ALL_KINDS, name].index(name))
        return {
            **{name: value for name, value in vars(self).items() if name != "quality"},
            "kl": text.kl.value,
            "agreement": text.agreement,
            "perplexity": text.perplexity,
            "keys_found": probes[PASS_KEYS].right if probes else None,
            "keys_asked": probes[PASS_KEYS].asked if probes else None,
            "probes": {name: probes[name]._asdict() | {"kl": probes[name].kl.value} for name in order},
        }


@dataclass
class _Runs:
    """The measurements of one variant."""

    variant: Variant
    prefills: list[float] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)
    cache_bytes: int = 0
    weight_bytes: int = 0
    scores: list[Tensor] = field(default_factory=list)

    def figures(self, samples: Sequence[Sample]) -> Figures:
        seconds = min(self.prefills), statistics.median(self.steps)
        sizes = self.cache_bytes, self.weight_bytes
        return Figures(*seconds, *sizes, self.variant.numbers, summarise(samples, self.scores))


@torch.no_grad()
def measure(
    model: PreTrainedModel,
    variants: Mapping[str, ModelPlan | None],
    samples: Sequence[Sample],
    progress: Progress,
    text_only: str | None = None,
) -> dict[str, Figures]:
    """Each variant is compared with the first. None is the stock model; variants with one plan run once.

    The variant named `text_only` is not given the probes, unless another has its plan.
    """
    by_identity = {_identity(plan): plan for plan in variants.values()}
    plans = list(by_identity)
    probed = {_identity(plan) for name, plan in variants.items() if name != text_only}
    given = [[x for x in samples if identity in probed or not x.answers] for identity in plans]
    progress.expect_only(sum(len(sample.tokens) for part in given for sample in part))
    with plan_restored(model), evaluating(model):
        runs = [_Runs(Variant(model, plan)) for plan in by_identity.values()]
        for sample in samples:
            found, taking = (
                [],
                [x for x, key in zip(runs, plans, strict=True) if key in probed or not sample.answers],
            )
            for record in taking:
                found.append(
                    record.variant.predictions(sample) if sample.branches else _timed(sample, record)
                )
                progress.advance(len(sample.tokens))
            for record, scores in zip(taking, compare(sample, found[0], found), strict=True):
                record.scores.append(scores)

    figures = [record.figures(part) for record, part in zip(runs, given, strict=True)]
    return {name: figures[plans.index(_identity(plan))] for name, plan in variants.items()}


def _identity(plan: ModelPlan | None) -> object:
    return plan and (plan.layers, tuple(plan.formats.items()), tuple(map(id, plan.learned.values())))


def _timed(sample: Sample, record: _Runs) -> Predictions:
    """As `Variant.predictions`, from a prefill and some decode steps whose times are recorded."""
    parts: list[Tensor] = []
    variant, cache = record.variant, None
    variant.activate()
    for tokens in (sample.tokens[:-DECODE_STEPS], *sample.tokens[-DECODE_STEPS:].split(1)):
        elapsed = stopwatch()
        hidden, cache = variant.extend(tokens, cache)
        variant.logits_of(hidden[-1:])[0, 0].item()  # This also waits for the device.
        (record.steps if parts else record.prefills).append(elapsed())
        parts.append(hidden)
    record.weight_bytes, record.cache_bytes = variant.memory(cache)
    return Predictions(torch.cat(parts)[sample.judged - 1], variant.logits_of)
