"""Measure a task's model under several plans, in turns."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from twinyoke.headplan.plan import ModelPlan
from twinyoke.timing import stopwatch

from ..engine.dispatch import numbers_that_ran
from ..integration import plan_restored, switch_to
from ..progress import Progress
from ..tasks.classes import Classifier
from ..tasks.measures import Measure
from ..tasks.task import MAIN, Collector, ExampleSet, Task
from .running import evaluating

_TURNS = 2
"""Each turn captures the model again, so there are few."""
_WARM_UP_TOKENS = 64


@dataclass(frozen=True)
class Figures:
    seconds: float
    """For one example: the median over the batches."""
    examples: int
    numbers: str
    """The number formats that ran, in words."""
    measures: list[Measure]
    """Against the original."""
    right: int | None = None
    agreeing: int | None = None
    """Of a classifier's predictions: with the labels if there are any, and with the original's."""

    def as_json(self) -> dict[str, Any]:
        measures = {
            x.name: ({"cosine": 1 - x.loss} if x.is_cosine else {"changed": x.loss}) | {"count": x.size}
            for x in self.measures
        }
        counts = {} if self.agreeing is None else {"right": self.right, "agreeing": self.agreeing}
        common = {"seconds": self.seconds, "examples": self.examples, "numbers": self.numbers}
        return common | counts | {"measures": measures}


@torch.no_grad()
def measure(
    model: PreTrainedModel,
    variants: Mapping[str, ModelPlan | None],
    task: Task,
    examples: ExampleSet,
    progress: Progress,
) -> dict[str, Figures]:
    """Each variant is compared with the first. None is the stock model."""
    portions, numbers = list(task.portions(examples)), {}
    times: dict[str, list[float]] = {name: [] for name in variants}
    collectors = {name: Collector(task, model) for name in variants}
    warm_up = task.feeder.cut_to(_WARM_UP_TOKENS).batch(examples.parts[MAIN][:1])
    progress.expect_only(len(variants) * sum(portion.tokens for portion in portions))
    with plan_restored(model), evaluating(model):
        for turn in range(min(_TURNS, len(portions))):
            for name, plan in variants.items():
                switch_to(model, plan)
                task.run(model, warm_up)  # Keep compiling and capturing out of the timing.
                for portion in portions[turn::_TURNS]:
                    batch, elapsed = task.batch(examples, portion), stopwatch()
                    collectors[name].run(portion, batch)
                    times[name] += [elapsed() / len(portion.numbers)] if portion.part == MAIN else []
                    progress.advance(portion.tokens)
                numbers[name] = numbers_that_ran(model)
    original = next(iter(collectors.values())).outputs()

    def figures(name: str) -> Figures:
        found, right, agreeing = collectors[name].outputs(), None, None
        if isinstance(task, Classifier):
            classes, labels = found[MAIN].argmax(1), examples.labels
            right = None if labels is None else int((classes == torch.tensor(labels)).sum())
            agreeing = int((classes == original[MAIN].argmax(1)).sum())
        measures, count = task.compare(examples, original, found), len(examples.parts[MAIN])
        return Figures(statistics.median(times[name]), count, numbers[name], measures, right, agreeing)

    return {name: figures(name) for name in variants}
