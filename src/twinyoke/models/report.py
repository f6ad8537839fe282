"""Measure a model with its stock attention and with its plan, in turns."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .cache import cache_bytes
from .conversion import Progress
from .integration import plan_of, plan_restored, switch_to
from .plan import Plan
from .quality import Quality, evaluating, score
from .stretches import Stretch, with_pass_keys


@dataclass(frozen=True)
class Figures:
    prefill_seconds: float
    """The fastest pass over one context, which fills the cache."""
    cache_bytes: int
    perplexity: float
    keys_found: int
    keys_asked: int


@dataclass(frozen=True)
class _Run:
    seconds: float
    cache_bytes: int
    quality: Quality


def before_and_after(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, stretches: list[Stretch], progress: Progress
) -> list[Figures]:
    """Of the original; with the plan, if there is one; and with its tails removed, if it has any.

    Perplexity is of the stretches as they are; pass keys are hidden in copies.
    """
    plan = plan_of(model)
    inputs = [
        *stretches,
        *(with_pass_keys(tokenizer, stretch, 300 + i) for i, stretch in enumerate(stretches)),
    ]
    plans: list[Plan | None] = [None, plan] if plan else [None]
    if plan and plan.without_tails() != plan:
        plans.append(plan.without_tails())
    runs: list[list[_Run]] = [[] for _ in plans]
    stage, steps = "Measuring before and after" if plan else "Measuring", len(inputs) * len(plans)
    progress(stage, 0, steps)
    with plan_restored(model), evaluating(model):
        for stretch in inputs:
            for variant, own in zip(plans, runs, strict=True):
                switch_to(model, variant)
                if not own:  # Keep compiling out of the timing.
                    _run(model, Stretch(stretch.tokens[:32], stretch.is_text[:32]))
                own.append(_run(model, stretch))
                progress(stage, sum(map(len, runs)), steps)

    def figures(own: list[_Run]) -> Figures:
        plain = Quality.total(run.quality for run in own[: len(stretches)])
        keyed = Quality.total(run.quality for run in own[len(stretches) :])
        seconds = min(run.seconds for run in own)
        return Figures(seconds, own[0].cache_bytes, plain.perplexity, keyed.keys_found, keyed.keys_asked)

    return [figures(own) for own in runs]


@torch.no_grad()
def _run(model: Any, stretch: Stretch) -> _Run:
    start = time.perf_counter()
    hidden, cache = model.base_model(stretch.tokens[None].to(model.device), use_cache=True, return_dict=True)[
        :2
    ]
    hidden[0, -1, 0].item()  # Waits for the device.
    return _Run(time.perf_counter() - start, cache_bytes(cache), score(model, hidden[0], stretch))
