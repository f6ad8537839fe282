"""Deal a user's running text or examples into disjoint sets for a task."""

import dataclasses
import random
from collections.abc import Sequence

from ..data import Data
from ..evaluate.corpus import cut
from ..evaluate.examples import deal
from .task import MAIN, ExampleSet, Task

_MOST_EXAMPLES = 16, 96, 48
"""To score, for the trials, and to confirm."""
_MOST_SAMPLES = 16, 48, 32
"""The same for samples of running text, which are all as long as the context."""
_TOKEN_SHARES = 0.25, 1.0, 0.75
"""The same as shares of a task's `check_tokens`."""
_FEWEST = 1, 3, 2
_FEWEST_EXAMPLES = 20
_SPARE_SETS = 2
"""To confirm safer plans on."""
_EVALUATED_EXAMPLES = 256


def fitted_to(task: Task, data: Data) -> Task:
    """Running text is cut to the task's usual length, unless a context was given."""
    if data.examples or task.feeder.limit:
        return task
    limit = min(task.feeder.most_tokens, task.default_context)
    return dataclasses.replace(task, feeder=dataclasses.replace(task.feeder, limit=limit))


def _counts(task: Task, length: int, most: Sequence[int]) -> list[int]:
    """Long inputs are slow, so fewer are taken."""
    if (tokens := task.check_tokens) is None:
        return list(most)
    limits = zip(_FEWEST, _TOKEN_SHARES, most, strict=True)
    return [min(high, max(low, round(part * tokens / length))) for low, part, high in limits]


def conversion_sets(task: Task, data: Data) -> list[ExampleSet]:
    """One to score, one for the trials, and one or more to confirm."""
    if data.sources:
        counts = _counts(task, task.feeder.most_tokens, _MOST_SAMPLES)
        return _of_text(task, data, counts + counts[-1:] * _SPARE_SETS, _SPARE_SETS, "convert")
    (some,) = deal(len(data.examples), [_FEWEST_EXAMPLES], 0)
    lengths = task.feeder.lengths(data.pick(some).examples) or [1]
    counts = _counts(task, sum(lengths) // len(lengths), _MOST_EXAMPLES)
    spare = max(0, min(_SPARE_SETS, (len(data.examples) - sum(counts)) // counts[-1]))
    dealt = deal(len(data.examples), counts + counts[-1:] * spare, min(_FEWEST_EXAMPLES, sum(counts)))
    return [_of_examples(task, data.pick(numbers), f"convert {n}") for n, numbers in enumerate(dealt)]


def evaluation_set(task: Task, data: Data, most: int | None) -> ExampleSet:
    if data.sources:
        count = most or _counts(task, task.feeder.most_tokens, _MOST_SAMPLES)[1]
        return _of_text(task, data, [count], 0, "evaluate")[0]
    most = most or (len(data.examples) if task.check_tokens is None else _EVALUATED_EXAMPLES)
    (chosen,) = deal(len(data.examples), [most], 1)
    return _of_examples(task, data.pick(sorted(chosen)), "evaluate")


def _of_examples(task: Task, data: Data, seed: str) -> ExampleSet:
    return task.from_examples(data.examples, data.labels, random.Random(seed))


def _of_text(task: Task, data: Data, counts: list[int], optional: int, seed: str) -> list[ExampleSet]:
    feeder = task.feeder
    sets = cut(feeder.processor, data.sources, feeder.most_tokens, counts, optional=optional, name=data.name)
    # A spare set that the text could only half fill would confirm little.
    kept = [x for n, x in enumerate(sets) if n < len(sets) - optional or len(x) >= len(sets[-optional - 1])]
    return [
        task.from_text([sample.tokens.tolist() for sample in samples], random.Random(f"{seed} {number}"))
        for number, samples in enumerate(kept)
    ]


def longest(task: Task, sets: Sequence[ExampleSet]) -> int:
    """In tokens. Every example is read, so a damaged one is found before the work starts."""
    return max(task.feeder.tokens(examples.parts[MAIN]) for examples in sets)
