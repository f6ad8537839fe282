"""Cut the user's texts and chats into disjoint samples of one context each."""

import itertools
import math
import random
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from twinyoke.io.documents import Chat, Document

from .sample import Sample, encode, opening_tokens

Source: TypeAlias = Sequence[Document]
"""What one file or folder holds."""

_MOST_CHARACTERS_PER_TOKEN = 32
_CHARACTERS_AT_ONCE = 1 << 21
"""A tokenizer holds hundreds of bytes for each token of a call."""


class _Text(NamedTuple):
    text: str
    is_chat: bool


def render_chat(tokenizer: Any, chat: Chat, *, add_generation_prompt: bool = False) -> str:
    if not tokenizer.chat_template:
        raise ValueError(f"{chat.origin} is a chat, but this model's tokenizer has no chat template")
    try:
        text: str = tokenizer.apply_chat_template(
            chat.messages, tokenize=False, add_generation_prompt=add_generation_prompt
        )
    except Exception as error:  # A template is a program, and may raise anything.
        raise ValueError(f"{chat.origin}: the model's chat template refuses it: {error}") from None
    return text


def cut(
    tokenizer: Any,
    sources: Sequence[Source],
    context: int,
    wanted: Sequence[int],
    *,
    optional: int = 0,
    shuffle: bool = False,
    name: str = "the text",
) -> list[list[Sample]]:
    """Disjoint sets of samples: about `wanted[i]` in set i, or fewer but at least one. The last `optional`
    sets stay empty if the text is short.

    Every other set draws on every source, so that a small file is not lost beside a large one. Where one set
    is much larger than the others, `shuffle` keeps those from all coming from the start.
    """
    required, opening = len(wanted) - optional, opening_tokens(tokenizer)
    streams = [_tokenize(tokenizer, source, context, sum(wanted)) for source in sources]
    if (total := sum(map(len, streams))) < required * context:
        raise ValueError(
            f"{name} is too short: it has {total} tokens, and a context of {context} needs "
            f"at least {required * context}. Give more text or a shorter context"
        )
    long = [tokens for tokens in streams if len(tokens) >= required * context]
    short = [tokens for tokens in streams if len(tokens) < required * context]
    length, sets = context - len(opening), [list[Sequence[int]]() for _ in wanted]

    for tokens in long:
        counts = [math.ceil(count / len(long)) for count in wanted]
        # The sets take turns, so that each draws on the whole text.
        owners = [i for turn in range(max(counts)) for i, count in enumerate(counts) if turn < count]
        owners = owners[: len(tokens) // context]
        places = random.Random(0).sample(range(len(owners)), len(owners)) if shuffle else range(len(owners))
        for place, owner in zip(places, owners, strict=True):
            start = place * (len(tokens) // len(owners))
            sets[owner].append(tokens[start : start + length])

    for samples, share in zip(sets, _shares(short, required), strict=False):
        # A share too short for a sample goes at the end of one, since KL is measured on the later half.
        padded = [*samples[0], *share] if len(share) < length else share
        stops = range(len(padded), len(padded) - len(share), -length)
        samples += [padded[max(0, stop - length) :][:length] for stop in stops]
    return [[Sample.of_text(torch.tensor([*opening, *tokens])) for tokens in samples] for samples in sets]


def _shares(streams: Sequence[Sequence[int]], count: int) -> list[list[int]]:
    """A run of each stream for each of `count` shares, whose lengths differ by at most 1."""
    shares: list[list[int]] = [[] for _ in range(count)]
    total = 0
    for tokens in streams:
        unread, total = iter(tokens), total + len(tokens)
        for number, share in enumerate(shares):
            share += itertools.islice(unread, (total + number) // count - len(share))
    return shares


def _tokenize(tokenizer: Any, source: Source, context: int, samples: int) -> "array[int]":
    texts = [
        _Text(render_chat(tokenizer, document), True)
        if isinstance(document, Chat)
        else _Text(f"\n\n{document}" if number else document, False)
        for number, document in enumerate(source)
    ]
    excerpt = context * _MOST_CHARACTERS_PER_TOKEN
    # Most of a long text need not be tokenized.
    if (stride := sum(len(text) for text, _ in texts) // samples) > excerpt:
        texts = list(_excerpts(texts, stride, excerpt, samples))
    tokens = array("i")
    for is_chat, run in itertools.groupby(texts, key=lambda text: text.is_chat):
        joined = "".join(text for text, _ in run)
        for first in range(0, len(joined), _CHARACTERS_AT_ONCE):
            part = joined[first : first + _CHARACTERS_AT_ONCE]
            tokens.extend(encode(tokenizer, part, is_rendered_chat=is_chat))
    return tokens


def _excerpts(texts: list[_Text], stride: int, length: int, count: int) -> Iterator[_Text]:
    """What lies in the first `length` characters of each of `count` strides through all the texts."""
    offset = 0
    for text, is_chat in texts:
        for number in range(offset // stride, min(count, (offset + len(text)) // stride + 1)):
            start = number * stride - offset
            if part := text[max(0, start) : max(0, start + length)]:
                yield _Text(part, is_chat)
        offset += len(text)
