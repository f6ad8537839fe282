"""Samples that need the whole context: facts scattered through the user's text, then questions on them."""

import itertools
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .probe_kinds import Item, Kind, Values
from .sample import Answer, Sample, common_prefix, encode, opening_tokens

PROBE_TOKENS = 8192
"""The tokens in a set of probes, which is enough for about 200 answers."""
MOST_SAMPLES = 64
_PROBES_SHARE = 0.8
"""The share of a sample's tokens for facts and questions. The rest is text."""
_PASSAGE_TOKENS = 24
"""The text between facts comes in pieces of this length, so that it still reads as text."""
_ATTEMPTS = 20
"""How many items to try before deciding that the context is too short."""


class _Question(NamedTuple):
    probe: str
    tokens: list[int]
    prompt_length: int


class _Encoded(NamedTuple):
    facts: list[list[int]]
    questions: list[_Question]

    @property
    def length(self) -> int:
        return sum(map(len, self.facts)) + sum(len(question.tokens) for question in self.questions)


def probe_samples(
    tokenizer: Any, texts: Sequence[Sample], kinds: Mapping[str, Kind], seed: str, tokens: int | None = None
) -> list[Sample]:
    """Probe samples made from `texts`, each as long as a text. They hold at least `tokens` in all."""
    count = min(math.ceil((tokens or PROBE_TOKENS) / len(texts[0].tokens)), MOST_SAMPLES)
    names = random.Random(seed).sample(list(kinds), len(kinds))
    # A sample has few kinds and many items of each, so that every fact has look-alikes.
    samples = []
    for number in range(count):
        filler = _mixed(texts[number % len(texts) :: count])
        chosen = {name: kinds[name] for name in names[number % len(names) :: count]}
        samples.append(probe_sample(tokenizer, filler, chosen, f"{seed}/{number}"))
    return samples


def _mixed(texts: Sequence[Sample]) -> Sample:
    """One text of the same length, in which passages from the end of each take turns."""
    tokens, part = texts[0].tokens, len(texts[0].tokens) // len(texts)
    passages = (text.tokens[len(tokens) - part :].split(4 * _PASSAGE_TOKENS) for text in texts)
    ends = [passage for turn in zip(*passages, strict=True) for passage in turn]
    return Sample.of_text(torch.cat([tokens[: len(tokens) - part * len(texts)], *ends]))


def probe_sample(tokenizer: Any, text: Sample, kinds: Mapping[str, Kind], seed: str) -> Sample:
    chance, context, opening = random.Random(seed), len(text.tokens), opening_tokens(tokenizer)
    filler = text.tokens[len(opening) :].tolist()
    values = Values(tokenizer.decode(filler, skip_special_tokens=True), len(filler), chance)
    parts: list[tuple[float, list[int]]] = []  # Facts and passages, each with its place from 0 to 1.
    questions: list[_Question] = []
    room = context - len(opening) - 1
    for name, kind in kinds.items():
        share = _PROBES_SHARE * context / len(kinds)
        items = _items_within(tokenizer, name, kind, values, share, room // len(kinds))
        # One fact or more in each of as many equal parts of the context as there are items.
        for number, item in enumerate(chance.sample(items, len(items))):
            places = [(number + chance.random()) / len(items), *(chance.random() for _ in item.facts[1:])]
            parts += zip(sorted(places), item.facts, strict=True)
        asked = [question for item in items for question in item.questions]
        questions += chance.sample(asked, len(asked))

    used = len(opening) + sum(len(fact) for _, fact in parts) + sum(len(q.tokens) for q in questions)
    spare, newline, unread = context - used, encode(tokenizer, "\n"), iter(filler)
    for start in range(0, spare, _PASSAGE_TOKENS):
        passage = itertools.islice(itertools.chain(newline, unread), min(_PASSAGE_TOKENS, spare - start))
        parts.append((start / spare, list(passage)))
    tokens = opening + [token for _, part in sorted(parts) for token in part]
    answers = []
    for question in questions:
        place = slice(len(tokens) + question.prompt_length, len(tokens) + len(question.tokens))
        answers.append(Answer(question.probe, place))
        tokens += question.tokens
    return Sample(torch.tensor(tokens), torch.zeros(context, dtype=torch.bool), tuple(answers))


def _items_within(
    tokenizer: Any, name: str, kind: Kind, values: Values, share: float, limit: int
) -> list[_Encoded]:
    """As many as fit in `share` tokens. If none does, one that fits in `limit`."""
    stream = (_encoded(tokenizer, name, item) for item in kind(values))
    items: list[_Encoded] = []
    for item in stream:
        if (share := share - item.length) < 0:
            break
        items.append(item)
    if items:
        return items
    shortest = min(itertools.islice(stream, _ATTEMPTS), key=lambda item: item.length)
    if shortest.length > limit:
        raise ValueError(
            f"the context is too short for the probe {name!r}, which needs about {shortest.length + 2} tokens"
        )
    return [shortest]


def _encoded(tokenizer: Any, name: str, item: Item) -> _Encoded:
    questions = []
    for prompt, answer in item.questions:
        # The end of a prompt may merge with its answer into one token, which then counts as the answer's.
        tokens = encode(tokenizer, f"\n{prompt}{answer}")
        shared = common_prefix(encode(tokenizer, f"\n{prompt}"), tokens)
        questions.append(_Question(name, tokens, min(shared, len(tokens) - 1)))
    return _Encoded([encode(tokenizer, f"\n{fact}") for fact in item.facts], questions)
