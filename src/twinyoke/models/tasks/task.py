"""What the search and the report know about a task. A new one is a subclass, listed in `finding.py`."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from twinyoke.headplan.plan import TaskName

from ..evaluate.examples import Batch, Example, Feeder
from ..evaluate.running import not_finite
from .measures import Measure, TaskBudget

MAIN = "main"
"""The part of a set that is like the user's inputs. It is the one that is scored and timed."""
QUERIES = "queries"
"""The part that takes a model's prompt for queries."""
_BATCH_TOKENS = 2048

Outputs: TypeAlias = Mapping[str, Tensor]
"""For each part of a set: the rows of all its examples, in their order."""


@dataclass(frozen=True)
class ExampleSet:
    parts: Mapping[str, Sequence[Example]]
    """`MAIN`, and whatever else the task's measures need."""
    labels: Sequence[int] | None = None
    """The right class of each main example, if that is known."""
    answers: Sequence[int] = field(default_factory=list)
    """For each of the `QUERIES`: the number of the main example that answers it."""


class Portion(NamedTuple):
    """The examples of one batch."""

    part: str
    numbers: list[int]
    tokens: int


@dataclass(frozen=True)
class Task(ABC):
    feeder: Feeder

    name: ClassVar[TaskName]
    default_budget: ClassVar[TaskBudget]
    """Only the bounds that it has apply to the task."""
    default_context: ClassVar[int] = 4096
    """For running text, unless the model's limit is lower."""
    check_tokens: ClassVar[int | None] = 32768
    """About how many of the user's tokens a trial takes. With None, their length does not matter."""
    takes_running_text: ClassVar[bool] = True
    has_random_gradient: ClassVar[bool] = True
    """Whether `watched` gives an example more than one number."""

    @abstractmethod
    def run(self, model: Any, batch: Batch) -> Sequence[Tensor]:
        """Each example's rows: one row, or one for each real token. Gradients pass through."""

    def watched(self, rows: Tensor) -> Tensor:
        """Of one example. Sensitivity estimates half the squared change in a row of this, on average."""
        return rows

    @abstractmethod
    def compare(self, examples: ExampleSet, original: Outputs, found: Outputs) -> list[Measure]: ...

    @abstractmethod
    def allowed_sensitivity(self, examples: ExampleSet, original: Outputs, budget: TaskBudget) -> float:
        """A guess at the summed sensitivity of a plan that just meets the budget. It aims the first trial."""

    def from_examples(
        self, examples: Sequence[Example], labels: Sequence[int] | None, chance: random.Random
    ) -> ExampleSet:
        return ExampleSet({MAIN: examples}, labels)

    def from_text(self, samples: Sequence[list[int]], chance: random.Random) -> ExampleSet:
        """`samples` are runs of tokens, each about as long as the feeder's limit."""
        return ExampleSet({MAIN: [self.feeder.text_of(tokens) for tokens in samples]})

    def portions(self, examples: ExampleSet) -> Iterator[Portion]:
        """Batches of examples of like lengths, the longest first."""
        for part, items in examples.parts.items():
            lengths = self.feeder.lengths(items)
            numbers = sorted(range(len(items)), key=lambda number: -lengths[number])
            while numbers:
                size = max(1, _BATCH_TOKENS // lengths[numbers[0]]) if self.feeder.can_pad else 1
                taken, numbers = numbers[:size], numbers[size:]
                yield Portion(part, taken, sum(lengths[number] for number in taken))

    def batch(self, examples: ExampleSet, portion: Portion) -> Batch:
        items = examples.parts[portion.part]
        return self.feeder.batch([items[number] for number in portion.numbers], portion.part == QUERIES)


class Collector:
    """Runs the portions of one set, in any order, and puts their rows together."""

    def __init__(self, task: Task, model: Any) -> None:
        self._task, self._model = task, model
        self._rows: dict[str, dict[int, Tensor]] = {}

    @torch.no_grad()
    def run(self, portion: Portion, batch: Batch) -> None:
        found = [rows.cpu() for rows in self._task.run(self._model, batch)]
        if not all(rows.isfinite().all() for rows in found):
            raise not_finite("output", self._model.dtype)
        self._rows.setdefault(portion.part, {}).update(zip(portion.numbers, found, strict=True))

    def outputs(self) -> Outputs:
        return {part: torch.cat([rows[n] for n in sorted(rows)]) for part, rows in self._rows.items()}


def real_tokens(values: Tensor, batch: Batch) -> list[Tensor]:
    """Each example's part of [batch, tokens, ...], without its padding."""
    if "attention_mask" not in batch:
        return list(values)
    return [
        rows[mask]
        for rows, mask in zip(values, batch["attention_mask"].bool().to(values.device), strict=True)
    ]
