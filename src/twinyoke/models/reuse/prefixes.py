"""The caches of earlier sequences, within a limit on memory.

A cache that keeps every token's keys serves each of its prefixes. One with a state serves only as a whole, so
while such a prompt is read, copies are kept at checkpoints, and a later one resumes from the last that it
shares.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .steps import Feed, Steps

_CHECKPOINT_INTERVAL = 1024
_BEFORE_THE_END = (1, 32, 128, 512)
"""Prompts mostly differ in a question at their end, so checkpoints lie closer together there."""


class _Kept(NamedTuple):
    tokens: NDArray[np.int64]
    cache: Any


@dataclass(eq=False)
class Reader:
    """A sequence and its cache, which holds the first `done` tokens."""

    tokens: list[int]
    cache: Any
    done: int
    checkpoints: list[int] = field(default_factory=list)

    def feed(self, most: int) -> Feed:
        """The next tokens, up to a checkpoint."""
        stop = min(len(self.tokens), self.done + most, *(x for x in self.checkpoints if x > self.done))
        return Feed(self.cache, np.array(self.tokens[self.done : stop], np.int64), stop == len(self.tokens))


def shared_length(a: Sequence[int] | NDArray[np.int64], b: Sequence[int] | NDArray[np.int64]) -> int:
    count = min(len(a), len(b))
    differences = np.flatnonzero(np.not_equal(a[:count], b[:count]))
    return int(differences[0]) if len(differences) else count


class Prefixes:
    """`memory` bounds the bytes of the kept caches and the readers' together. One thread may use it."""

    def __init__(self, steps: Steps, memory: int) -> None:
        self.steps, self.memory = steps, memory
        self._kept: list[_Kept] = []
        """The least recently used come first."""

    def _matches(self, tokens: list[int]) -> tuple[list[int], list[int]]:
        """For each kept cache: the tokens that it shares, and those that it can serve.

        The last token is always left to run, for its logits.
        """
        wanted, can_cut = np.array(tokens[:-1], np.int64), self.steps.can_cut
        shared = [shared_length(kept.tokens, wanted) for kept in self._kept]
        return shared, [
            n if can_cut or n == len(x.tokens) else 0 for n, x in zip(shared, self._kept, strict=True)
        ]

    def known(self, tokens: list[int]) -> int:
        return max(self._matches(tokens)[1], default=0)

    def resume(self, tokens: list[int]) -> Reader | None:
        """None if there is no room for a new reader."""
        (shared, usable), steps = self._matches(tokens), self.steps
        reader = Reader(list(tokens), None, max(usable, default=0))
        if not steps.can_cut:  # Where this prompt parts from another, a third may too.
            ends = (len(tokens) - distance for distance in _BEFORE_THE_END)
            reader.checkpoints = [max(shared, default=0), *ends, *range(0, len(tokens), _CHECKPOINT_INTERVAL)]
        if not reader.done:
            return replace(reader, cache=steps.new()) if self.make_room(steps.bytes_for(1)) else None
        # Of those that serve alike, the newest: sharing a chat's first words must not keep an old one alive.
        source = self._kept.pop(-1 - usable[::-1].index(reader.done))
        reader.cache = source.cache  # If there is no room for a copy, it is the reader's.
        if self._has_room_to_copy(source.cache):
            reader.cache = steps.copy(source.cache)
            self._kept.append(source)
        if surplus := len(source.tokens) - reader.done:
            steps.cut(reader.cache, surplus)
        return reader

    def _has_room_to_copy(self, cache: Any) -> bool:
        """Nothing is dropped in vain."""
        if not (size := self.steps.bytes_to_copy(cache)):
            return True
        droppable = sum(self.steps.bytes_to_copy(kept.cache) for kept in self._kept)
        return self.steps.used - droppable + size <= self.memory and self.make_room(size)

    def advance(self, reader: Reader, feed: Feed) -> None:
        """Call it when `feed` has run."""
        reader.done += len(feed.tokens)
        if reader.done in reader.checkpoints:
            self.keep(reader)

    def keep(self, reader: Reader, is_finished: bool = False) -> None:
        """Keep what `reader` has read, if there is room. A finished reader's cache need not be copied."""
        tokens, can_cut = np.array(reader.tokens[: reader.done], np.int64), self.steps.can_cut
        for number in reversed(range(len(self._kept))):
            length = len(self._kept[number].tokens)
            shared = shared_length(self._kept[number].tokens, tokens)
            if shared == len(tokens) and (can_cut or shared == length):
                self._kept.append(self._kept.pop(number))
                return
            if shared == length and can_cut:
                del self._kept[number]
        if not reader.done:
            return
        if is_finished and self.steps.bytes_to_copy(reader.cache):
            self._kept.append(_Kept(tokens, reader.cache))
        elif self._has_room_to_copy(reader.cache):
            self._kept.append(_Kept(tokens, self.steps.copy(reader.cache)))

    def make_room(self, size: int) -> bool:
        """Drop kept caches until `size` more bytes fit. Returns whether they do."""
        while self.steps.used + size > self.memory and self._kept:
            del self._kept[0]
        return self.steps.used + size <= self.memory

    def most_tokens(self, limit: int) -> int:
        """The longest sequence up to `limit` that fits alone."""
        return bisect.bisect_right(range(1, limit + 1), self.memory, key=self.steps.bytes_for)
