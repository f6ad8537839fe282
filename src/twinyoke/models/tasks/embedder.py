"""Embedders, which give each text a vector; and models of which only the hidden states are known."""

import random
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..evaluate.examples import Batch, Example
from .facts import facts, with_ending
from .measures import Measure, TaskBudget, changed, cosine
from .task import MAIN, QUERIES, ExampleSet, Outputs, Task, real_tokens

_PASSAGES = "passages"
_PASSAGE_COUNT, _SHORTEST_PASSAGE, _LONGEST_PASSAGE = 48, 8, 512
_NEIGHBOURS = 10
_SHORTEST_WITH_FACTS, _TOKENS_FOR_A_FACT, _MOST_FACTS = 100, 512, 5
_MEASURED_OVER_ESTIMATE = 3.0
"""A trial's loss with its margin, over the summed sensitivity: the heads' errors partly add up."""


class Embedder(Task):
    """A row is [poolings, size]. If the pooling is not known, each likely one must keep the budget."""

    name = "embedder"
    default_budget = TaskBudget(max_loss=10.0, min_cosine=0.995)
    default_context = 8192

    def run(self, model: Any, batch: Batch) -> Sequence[Tensor]:
        return list(F.normalize(self.feeder.embeddings(model, batch), dim=2)[:, None])

    def watched(self, rows: Tensor) -> Tensor:
        return rows[0]

    def compare(self, examples: ExampleSet, original: Outputs, found: Outputs) -> list[Measure]:
        def of_pooling(number: int) -> list[Measure]:
            before, after = ({part: x[:, number] for part, x in side.items()} for side in (original, found))
            names = {MAIN: "documents", _PASSAGES: "passages", QUERIES: "queries"}
            cosines = [cosine(names[part], before[part], after[part]) for part in before]
            return cosines + _neighbours(before, after) + _late_facts(examples.answers, before, after)

        every = [measure for number in range(original[MAIN].shape[1]) for measure in of_pooling(number)]
        names = dict.fromkeys(measure.name for measure in every)
        return [max((x for x in every if x.name == name), key=lambda x: x.loss) for name in names]

    def allowed_sensitivity(self, examples: ExampleSet, original: Outputs, budget: TaskBudget) -> float:
        return _allowed_sensitivity(budget)

    def from_examples(
        self, examples: Sequence[Example], labels: Sequence[int] | None, chance: random.Random
    ) -> ExampleSet:
        """Both texts of a pair are documents."""
        texts = [
            text for example in examples for text in (example if isinstance(example, tuple) else [example])
        ]
        self.feeder.lengths(texts)  # Refuses what is not text.
        return self._with_facts([str(text) for text in texts], chance)

    def from_text(self, samples: Sequence[list[int]], chance: random.Random) -> ExampleSet:
        """Short passages are checked too. They also give the few long documents some neighbours."""
        made = self._with_facts([self.feeder.text_of(tokens) for tokens in samples], chance)
        passages = []
        for number in range(_PASSAGE_COUNT):
            tokens = samples[number % len(samples)]
            longest = min(_LONGEST_PASSAGE, len(tokens) / 2)
            length = round(_SHORTEST_PASSAGE * (longest / _SHORTEST_PASSAGE) ** chance.random())
            start = chance.randrange(max(1, len(tokens) - length))
            passages.append(self.feeder.text_of(tokens[start : start + length]))
        return ExampleSet({**made.parts, _PASSAGES: list(dict.fromkeys(passages))}, answers=made.answers)

    def _with_facts(self, texts: list[str], chance: random.Random) -> ExampleSet:
        documents, queries, answers, supply = [], [], [], facts(chance)
        for number, text in enumerate(texts):
            tokens = self.feeder.tokens_of(text)
            if len(tokens) >= _SHORTEST_WITH_FACTS:
                count = min(_MOST_FACTS, 1 + len(tokens) // _TOKENS_FOR_A_FACT)
                late = [next(supply) for _ in range(count)]
                text = with_ending(self.feeder, tokens, " ".join(fact.text for fact in late))
                queries += [fact.question for fact in late]
                answers += [number] * count
            documents.append(text)
        return ExampleSet({MAIN: documents, QUERIES: queries}, answers=answers)


def _neighbours(original: Outputs, found: Outputs) -> list[Measure]:
    """Which of each text's nearest neighbours in the original are no longer among its nearest."""

    def nearest(side: Outputs) -> Tensor:
        vectors = torch.cat([rows for part, rows in side.items() if part != QUERIES])
        similarities = (vectors @ vectors.T).fill_diagonal_(-torch.inf)
        return similarities.topk(min(_NEIGHBOURS, len(vectors) // 4)).indices

    is_lost = (nearest(original)[:, :, None] != nearest(found)[:, None]).all(2)
    return changed("nearest neighbours", list(is_lost))


def _late_facts(answers: Sequence[int], original: Outputs, found: Outputs) -> list[Measure]:
    """Wherever the original ranks a query's own document above another: whether the plan does not."""
    if not answers:
        return []

    def is_ahead(side: Outputs) -> Tensor:
        similarities = side[QUERIES] @ side[MAIN].T
        return similarities.gather(1, torch.tensor(answers)[:, None]) > similarities

    pairs = zip(is_ahead(original), is_ahead(found), strict=True)
    return changed("rankings by late facts", [~after[before] for before, after in pairs])


class HiddenStates(Task):
    """Any other head reads the base model's last hidden states, so each token's is kept close."""

    name = "hidden states"
    default_budget = TaskBudget(min_cosine=0.999)
    check_tokens = 16384

    def run(self, model: Any, batch: Batch) -> Sequence[Tensor]:
        return real_tokens(F.normalize(self.feeder.hidden_states(model, batch), dim=2), batch)

    def compare(self, examples: ExampleSet, original: Outputs, found: Outputs) -> list[Measure]:
        return [cosine("hidden states", original[MAIN], found[MAIN])]

    def allowed_sensitivity(self, examples: ExampleSet, original: Outputs, budget: TaskBudget) -> float:
        return _allowed_sensitivity(budget)


def _allowed_sensitivity(budget: TaskBudget) -> float:
    assert budget.min_cosine is not None
    return (1 - budget.min_cosine) / _MEASURED_OVER_ESTIMATE
