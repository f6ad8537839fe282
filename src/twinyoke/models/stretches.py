"""Cut text into stretches of one context each, and hide pass keys in them."""

import random
from array import array
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .families import token_limit

_NAMES = (
    "red apple", "cold river", "old castle", "wild tiger", "small violin",
    "green garden", "fast rocket", "lost island", "blue window",
)  # fmt: skip
_MOST_CHARACTERS_PER_TOKEN = 32
_CHARACTERS_AT_ONCE = 1 << 21
"""A tokenizer holds hundreds of bytes for each token of a call."""


@dataclass(frozen=True)
class Stretch:
    tokens: Tensor
    """[context]"""
    is_text: Tensor
    """[context], True for the tokens that count towards perplexity."""
    answers: tuple[slice, ...] = ()
    """Where each pass key is repeated, after the question for it."""


def check_context(config: Any, context: Any) -> int:
    if not isinstance(context, Integral) or context < 2:
        raise ValueError(f"the context must be a whole number of at least 2 tokens, not {context!r}")
    if int(context) > (limit := token_limit(config)):
        raise ValueError(f"a context of {context} tokens is past this model's limit of {limit}")
    return int(context)


def check_vocabulary(config: Any, tokenizer: Any) -> None:
    """Added tokens are left out: some published tokenizers have a few that their model lacks."""
    if tokenizer.vocab_size > config.vocab_size:
        raise ValueError(
            f"the tokenizer is another model's: it has {tokenizer.vocab_size} tokens, "
            f"and the model has {config.vocab_size}"
        )


def _encode(tokenizer: Any, text: str) -> list[int]:
    # A special token's name in the text is text.
    tokens: list[int] = tokenizer.encode(
        text, add_special_tokens=False, split_special_tokens=True, verbose=False
    )
    return tokens


def _opening(tokenizer: Any) -> list[int]:
    """The token that starts every input, for tokenizers that add one."""
    first: list[int] = tokenizer.encode("a")[:1]
    return first if first == [tokenizer.bos_token_id] and first != _encode(tokenizer, "a")[:1] else []


def cut(
    tokenizer: Any, text: Any, context: int, wanted: list[int], shuffle: bool = False
) -> list[list[Stretch]]:
    """Disjoint sets of stretches from all over `text`: `wanted[i]` in set i, or fewer but at least one.

    Where one set is much larger, `shuffle` keeps the others from all coming from the start.
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be a string, not {type(text).__name__}")
    excerpt = context * _MOST_CHARACTERS_PER_TOKEN
    if (step := len(text) // sum(wanted)) > excerpt:  # Most of a long text need not be tokenized.
        text = "".join(text[number * step :][:excerpt] for number in range(sum(wanted)))
    tokens, opening = array("i"), _opening(tokenizer)
    for first in range(0, len(text), _CHARACTERS_AT_ONCE):
        tokens.extend(_encode(tokenizer, text[first : first + _CHARACTERS_AT_ONCE]))
    if len(tokens) < len(wanted) * context:
        raise ValueError(
            f"the text is too short: it has {len(tokens)} tokens, and a context of {context} needs "
            f"at least {len(wanted) * context}. Give more text or a shorter context"
        )
    # The sets take turns, so that each draws on the whole text.
    owners = [i for turn in range(max(wanted)) for i, count in enumerate(wanted) if turn < count]
    owners = owners[: len(tokens) // context]
    sets: list[list[Stretch]] = [[] for _ in wanted]
    places = random.Random(0).sample(range(len(owners)), len(owners)) if shuffle else range(len(owners))
    for number, owner in zip(places, owners, strict=True):
        start = number * (len(tokens) // len(owners))
        own = torch.tensor([*opening, *tokens[start : start + context - len(opening)]])
        sets[owner].append(Stretch(own, torch.arange(context) > 0))
    return sets


def with_pass_keys(tokenizer: Any, stretch: Stretch, seed: int) -> Stretch:
    """The same length, with up to 8 named five-digit keys spread through it, and asked for at its end.

    One more key is asked for first and not scored: small models need the example to grasp the task.
    """
    chance = random.Random(seed)
    context = len(stretch.tokens)
    lines = []
    for name in chance.sample(_NAMES, len(_NAMES)):
        question = f"\nThe pass key is {name}-"
        asked = _encode(tokenizer, f"{question}{chance.randrange(10_000, 100_000)}")
        prompt = _encode(tokenizer, question)
        shared = next((i for i, (a, b) in enumerate(zip(prompt, asked, strict=False)) if a != b), len(prompt))
        lines.append((asked + _encode(tokenizer, ".\n"), shared, len(asked)))

    def room(count: int) -> int:
        return 2 * sum(len(line) for line, _, _ in lines[:count])

    if 2 * room(2) > context:
        raise ValueError(
            f"a context of {context} tokens is too short for the pass-key test, which needs {2 * room(2)}"
        )
    lines = lines[: max([2, *(count for count in range(2, len(lines) + 1) if 4 * room(count) <= context)])]

    text = stretch.tokens[: context - room(len(lines))].tolist()
    parts: list[tuple[list[int], bool]] = []
    previous = 0
    for number, (line, _, _) in enumerate(lines):
        place = max(1, int((number + chance.random()) * len(text) / len(lines)))
        parts += [(text[previous:place], True), (line, False)]
        previous = place
    parts.append((text[previous:], True))
    answers = []
    for line, start, stop in [lines[-1], *chance.sample(lines[:-1], len(lines) - 1)]:
        offset = sum(len(part) for part, _ in parts)
        answers.append(slice(offset + start, offset + stop))
        parts.append((line, False))
    is_text = torch.tensor([flag for part, flag in parts for _ in part])
    is_text[0] = False
    return Stretch(torch.tensor([token for part, _ in parts for token in part]), is_text, tuple(answers[1:]))
