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

from ..cache import cache_bytes
from ..integration import plan_restored, switch_to
from ..progress import Progress
from .metrics import Quality, compare, judged_hidden, summarise
from .probe_kinds import ALL_KINDS, PASS_KEYS
from .running import continue_cache, evaluating, logits_of
from .sample import Sample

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
            "keys_found": probes[PASS_KEYS].right,
            "keys_asked": probes[PASS_KEYS].asked,
            "probes": {name: probes[name]._asdict() | {"kl": probes[name].kl.value} for name in order},
        }


@dataclass
class _Runs:
    """The measurements of one variant."""

    prefills: list[float] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)
    cache_bytes: int = 0
    weight_bytes: int = 0
    scores: list[Tensor] = field(default_factory=list)

    def figures(self, samples: Sequence[Sample]) -> Figures:
        seconds = min(self.prefills), statistics.median(self.steps)
        return Figures(*seconds, self.cache_bytes, self.weight_bytes, summarise(samples, self.scores))


@torch.no_grad()
def measure(
    model: PreTrainedModel,
    variants: Mapping[str, ModelPlan | None],
    samples: Sequence[Sample],
    progress: Progress,
) -> dict[str, Figures]:
    """Each variant is compared with the first. None is the stock model; variants with one plan run once."""
    by_identity = {_identity(plan): plan for plan in variants.values()}
    plans = list(by_identity)
    runs = [_Runs() for _ in plans]
    progress.expect_only(len(plans) * sum(len(sample.tokens) for sample in samples))
    with plan_restored(model), evaluating(model):
        for sample in samples:
            hidden = []
            for identity, record in zip(plans, runs, strict=True):
                switch_to(model, by_identity[identity])
                states = judged_hidden(model, sample) if sample.branches else _timed(model, sample, record)
                hidden.append(states)
                progress.advance(len(sample.tokens))
            for record, scores in zip(runs, compare(model, sample, hidden[0], hidden), strict=True):
                record.scores.append(scores)

    figures = [record.figures(samples) for record in runs]
    return {name: figures[plans.index(_identity(plan))] for name, plan in variants.items()}


def _identity(plan: ModelPlan | None) -> object:
    return plan and (plan.layers, tuple(map(id, plan.learned.values())))


def _timed(model: Any, sample: Sample, record: _Runs) -> Tensor:
    """The same result as `judged_hidden`, from a prefill and some decode steps whose times are recorded."""
    parts: list[Tensor] = []
    cache: Any = None
    for tokens in (sample.tokens[:-DECODE_STEPS], *sample.tokens[-DECODE_STEPS:].split(1)):
        elapsed = stopwatch()
        hidden, cache = continue_cache(model, tokens, cache)
        logits_of(model, hidden[-1])[0].item()  # This also waits for the device.
        (record.steps if parts else record.prefills).append(elapsed())
        parts.append(hidden)
    record.cache_bytes = cache_bytes(cache)
    record.weight_bytes = sum(weight.nbytes for weight in model.parameters())
    return torch.cat(parts)[sample.judged - 1]
