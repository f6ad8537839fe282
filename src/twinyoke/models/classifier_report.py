"""Measure a classifier with its stock attention and with its plan, in turns."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .classifiers import logits_for
from .conversion import Progress
from .examples import Example, Feeder
from .integration import plan_of, plan_restored, switch_to
from .quality import evaluating


@dataclass(frozen=True)
class Figures:
    seconds: float
    """For one example: the median over the batches."""
    right: int | None
    """None if there are no labels."""
    agreeing: int
    """With the original's predictions."""
    examples: int


@torch.no_grad()
def before_and_after(
    model: PreTrainedModel,
    feeder: Feeder,
    examples: Sequence[Example],
    labels: Sequence[int] | None,
    progress: Progress,
) -> tuple[Figures, Figures | None]:
    plan, batches = plan_of(model), feeder.batches(examples, feeder.tokens(examples))
    plans = [None, plan] if plan else [None]
    times: list[list[float]] = [[] for _ in plans]
    predictions: list[list[Tensor]] = [[] for _ in plans]
    stage = "Measuring before and after" if plan else "Measuring"
    progress(stage, 0, len(batches))
    with plan_restored(model), evaluating(model):
        for done, batch in enumerate(batches):
            inputs = feeder.batch(batch)
            for variant, seconds, own in zip(plans, times, predictions, strict=True):
                switch_to(model, variant)
                if not done:  # Keep compiling out of the timing.
                    logits_for(model, inputs)
                start = time.perf_counter()
                own.append(logits_for(model, inputs).argmax(1).cpu())
                seconds.append((time.perf_counter() - start) / len(batch))
            progress(stage, done + 1, len(batches))

    def figures(number: int) -> Figures:
        own, original = torch.cat(predictions[number]), torch.cat(predictions[0])
        right = None if labels is None else int((own == torch.tensor(labels)).sum())
        return Figures(
            float(torch.tensor(times[number]).median()), right, int((own == original).sum()), len(own)
        )

    return figures(0), figures(1) if plan else None
