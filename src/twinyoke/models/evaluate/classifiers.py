"""Measure a classifier under several plans, in turns."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from twinyoke.headplan.plan import ModelPlan
from twinyoke.timing import stopwatch

from ..integration import plan_restored, switch_to
from ..progress import Progress
from .examples import Example, Feeder
from .running import evaluating, not_finite


@dataclass(frozen=True)
class Figures:
    seconds: float
    """For one example: the median over the batches."""
    right: int | None
    """None if there are no labels."""
    agreeing: int
    """With the original's predictions."""
    examples: int

    @property
    def changed(self) -> float:
        return (self.examples - self.agreeing) / self.examples


def check_classifies(name: str, config: Any) -> None:
    """`name` is that of the model's class."""
    if not name.endswith(("ForImageClassification", "ForSequenceClassification")) or config.num_labels < 2:
        raise ValueError(
            f"{name} picks no class for an input, so there are no predictions to keep: "
            "give a model that is fine-tuned to classify, or choose the heads yourself with apply"
        )
    if getattr(config, "problem_type", None) == "multi_label_classification":
        raise ValueError(
            f"{name} gives an input several labels, and the budget would guard only the first: "
            "choose the heads yourself with apply"
        )


def logits_for(model: Any, batch: dict[str, Tensor]) -> Tensor:
    inputs = {name: tensor.to(model.device) for name, tensor in batch.items()}
    extra = {"interpolate_pos_encoding": True} if "pixel_values" in batch else {}
    logits: Tensor = model(**inputs, **extra, return_dict=True).logits.float()
    if not logits.isfinite().all():
        raise not_finite("output", model.dtype)
    return logits


@torch.no_grad()
def measure(
    model: PreTrainedModel,
    variants: Mapping[str, ModelPlan | None],
    feeder: Feeder,
    examples: Sequence[Example],
    labels: Sequence[int] | None,
    progress: Progress,
) -> dict[str, Figures]:
    """Each variant is compared with the first. None is the stock model."""
    context = feeder.tokens(examples)
    times: dict[str, list[float]] = {name: [] for name in variants}
    predictions: dict[str, list[Tensor]] = {name: [] for name in variants}
    progress.expect_only(len(variants) * len(examples) * context)
    with plan_restored(model), evaluating(model):
        for batch in feeder.batches(examples, context):
            inputs = feeder.batch(batch)
            for name, plan in variants.items():
                switch_to(model, plan)
                if not times[name]:  # Keep compiling out of the timing.
                    logits_for(model, inputs)
                elapsed = stopwatch()
                predictions[name].append(logits_for(model, inputs).argmax(1).cpu())
                times[name].append(elapsed() / len(batch))
                progress.advance(len(batch) * context)

    def figures(name: str) -> Figures:
        found, original = torch.cat(predictions[name]), torch.cat(next(iter(predictions.values())))
        right = None if labels is None else int((found == torch.tensor(labels)).sum())
        return Figures(statistics.median(times[name]), right, int((found == original).sum()), len(found))

    return {name: figures(name) for name in variants}
