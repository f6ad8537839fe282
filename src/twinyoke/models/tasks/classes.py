"""Classifiers, which give each input a class; and taggers, which give each token one."""

import random
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..evaluate.examples import Batch
from ..search.sensitivity import log_odds
from .facts import facts, with_ending
from .measures import Measure, TaskBudget, changed_classes, leads, variance_that_overturns
from .task import MAIN, ExampleSet, Outputs, Task, real_tokens

_TOKENS_FOR_A_FACT = 64


class Classifier(Task):
    name = "classifier"
    default_budget = TaskBudget(max_loss=1.0)
    check_tokens = None
    takes_running_text = False
    has_random_gradient = False

    def run(self, model: Any, batch: Batch) -> Sequence[Tensor]:
        return list(self.feeder.logits(model, batch)[:, None])

    def watched(self, rows: Tensor) -> Tensor:
        return log_odds(rows, rows.argmax(1, keepdim=True))

    def compare(self, examples: ExampleSet, original: Outputs, found: Outputs) -> list[Measure]:
        return [changed_classes("predictions", original[MAIN], found[MAIN], len(original[MAIN]))]

    def allowed_sensitivity(self, examples: ExampleSet, original: Outputs, budget: TaskBudget) -> float:
        return _allowed_sensitivity(original[MAIN], len(original[MAIN]), budget)


class Tagger(Task):
    """Most tokens have one tag, such as "outside any name". Changes count as a share of the other tokens."""

    name = "tagger"
    default_budget = TaskBudget(max_loss=2.0)

    def run(self, model: Any, batch: Batch) -> Sequence[Tensor]:
        return real_tokens(self.feeder.logits(model, batch), batch)

    def watched(self, rows: Tensor) -> Tensor:
        return log_odds(rows, rows.argmax(1, keepdim=True))

    def compare(self, examples: ExampleSet, original: Outputs, found: Outputs) -> list[Measure]:
        return [changed_classes("tags", original[MAIN], found[MAIN], _tagged(original[MAIN], found[MAIN]))]

    def allowed_sensitivity(self, examples: ExampleSet, original: Outputs, budget: TaskBudget) -> float:
        return _allowed_sensitivity(original[MAIN], _tagged(original[MAIN], original[MAIN]), budget)

    def from_text(self, samples: Sequence[list[int]], chance: random.Random) -> ExampleSet:
        """Each ends with some facts, since a text may have few names and places of its own."""
        supply = facts(chance)
        endings = [[next(supply).text for _ in range(len(x) // _TOKENS_FOR_A_FACT)] for x in samples]
        pairs = zip(samples, endings, strict=True)
        return ExampleSet({MAIN: [with_ending(self.feeder, tokens, " ".join(end)) for tokens, end in pairs]})


def _tagged(original: Tensor, found: Tensor) -> int:
    """How many tokens have another tag than the original's commonest, on either side; at least 1."""
    before, after = original.argmax(1), found.argmax(1)
    commonest = before.bincount().argmax()
    return max(1, int(((before != commonest) | (after != commonest)).sum()))


def _allowed_sensitivity(logits: Tensor, count: int, budget: TaskBudget) -> float:
    assert budget.max_loss is not None
    return variance_that_overturns(
        leads(logits, logits.argmax(1)), budget.max_loss / 100 * count / len(logits)
    )
