"""Rerankers, which score a query and a passage together. What counts is the order of a query's passages."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..evaluate.examples import Batch, Example
from .facts import facts, with_ending
from .measures import Measure, TaskBudget, changed, variance_that_overturns
from .task import MAIN, ExampleSet, Outputs, Task

_HOLDERS, _DECOYS = "holders", "decoys"
"""Pairs with the same question: a long passage that ends with its answer, and a look-alike of that answer."""
_PASSAGE_SHARES = (1, 2, 4, 4, 8, 8, 8, 8)
"""A query's passages are the context divided by each of these long."""
_QUERY_TOKENS = 6, 14
_MOST_PROBES, _TOKENS_IN_PROBES = 16, 8192


class Reranker(Task):
    name = "reranker"
    # At 2% the search takes windows that save little time, and swap twice as many pairs on other text.
    default_budget = TaskBudget(max_loss=1.0)
    check_tokens = 16384
    has_random_gradient = False

    def run(self, model: Any, batch: Batch) -> Sequence[Tensor]:
        return list(self.feeder.logits(model, batch)[:, :1])

    def compare(self, examples: ExampleSet, original: Outputs, found: Outputs) -> list[Measure]:
        pairs = zip(_differences(examples, original), _differences(examples, found), strict=True)
        measures = changed("ordered pairs", [(before * after <= 0)[before != 0] for before, after in pairs])
        if _HOLDERS in original:
            before, after = (side[_HOLDERS] > side[_DECOYS] for side in (original, found))
            measures += changed("rankings by late facts", list((~after[before]).split(1)))
        return measures

    def allowed_sensitivity(self, examples: ExampleSet, original: Outputs, budget: TaskBudget) -> float:
        """A difference has the noise of two scores."""
        assert budget.max_loss is not None
        margins = torch.cat(_differences(examples, original)).abs()
        return variance_that_overturns(margins[margins > 0], budget.max_loss / 100) / 2

    def from_examples(
        self, examples: Sequence[Example], labels: Sequence[int] | None, chance: random.Random
    ) -> ExampleSet:
        self.feeder.lengths(examples)  # Refuses what is not text.
        passages = [self.feeder.tokens_of(x[1]) for x in examples if isinstance(x, tuple)]
        return ExampleSet({MAIN: examples} | self._probes(sorted(passages, key=len, reverse=True), chance))

    def from_text(self, samples: Sequence[list[int]], chance: random.Random) -> ExampleSet:
        """A query is a few words of a sample. Half of its passages come from that sample, and half from any.

        Passages that have nothing to do with a query score nearly alike, so their order changes first.
        """

        def stretch(tokens: list[int], length: int) -> str:
            start = chance.randrange(max(1, len(tokens) - length))
            return self.feeder.text_of(tokens[start : start + length])

        pairs: list[Example] = []
        for tokens in samples:
            query = stretch(tokens, chance.randint(*_QUERY_TOKENS))
            for number, divisor in enumerate(_PASSAGE_SHARES):
                source = chance.choice(samples) if number % 2 else tokens
                pairs.append((query, stretch(source, max(1, len(tokens) // divisor))))
        return ExampleSet({MAIN: list(dict.fromkeys(pairs))} | self._probes(samples, chance))

    def _probes(self, passages: Sequence[list[int]], chance: random.Random) -> dict[str, Sequence[Example]]:
        count = min(_MOST_PROBES, max(2, _TOKENS_IN_PROBES // max([1, *map(len, passages)])))
        holders, decoys = [], []
        for tokens, fact in zip(passages[:count], facts(chance), strict=False):
            holders.append((fact.question, with_ending(self.feeder, tokens, fact.text, fact.question)))
            # The decoy stands first, so a model that missed the end of a passage would prefer it.
            decoys.append((fact.question, f"{fact.decoy}\n\n{self.feeder.text_of(tokens)}"))
        return {_HOLDERS: holders, _DECOYS: decoys}


def _differences(examples: ExampleSet, outputs: Outputs) -> list[Tensor]:
    """For each query: the difference in score within each pair of its passages.

    If few examples share a query, each example is instead paired with all those after it.
    """
    scores, lists = outputs[MAIN], dict[Any, list[int]]()
    for number, example in enumerate(examples.parts[MAIN]):
        lists.setdefault(example[0] if isinstance(example, tuple) else number, []).append(number)
    if 2 * len(lists) > len(scores):
        return [scores[number] - scores[number + 1 :] for number in range(len(scores))]
    pairs = (torch.combinations(scores[numbers]) for numbers in lists.values())
    return [both[:, 0] - both[:, 1] for both in pairs]
