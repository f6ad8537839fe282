"""How a layer's heads change on inputs longer than their plan was checked at.

A window leaves out more keys the later its query stands, and a plan says nothing about what that costs
past the length C that it was checked at. So past C no query leaves out many more keys than were checked.

Causal attention: the query at position i widens its window by B * floor(max(0, i - C) / B), for a step B of
C / 8. The window's start then stays within B tokens of where it was at C, so a cache never needs a token that
it has dropped. Linear heads and windows with a tail are exact for queries from C on. A query's kind depends
on its position alone, padding included, so the result is the same however the tokens are split into calls.
A sparse head's threshold falls in the same steps, in proportion to the position.
The queries of one step have the same kinds, and take one call of the kernels.

Bidirectional attention: an input of n > C tokens widens every window by n - C on each side, and its linear
heads are exact. Its thresholds are multiplied by C / (2n - C).

In a layer that is local by design, no window grows beyond the layer's, and that window is what exact means.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .kinds import Full, Head, Window

MIN_STEP = 32
"""Shorter steps would cost more in launches than their narrower windows save."""


def confine(kind: Head, local_window: int | None) -> Head:
    """A softmax head that would see all of a local layer's window sees exactly that."""
    if (
        local_window
        and kind.kernel == "softmax"
        and kind.reach(True, local_window).behind >= local_window - 1
    ):
        return Window(local_window)
    return kind


class Run(NamedTuple):
    """The queries at positions `start` to `stop - 1`, and the kind that each head has for them."""

    start: int
    stop: int
    kinds: tuple[Head, ...]


@dataclass(frozen=True)
class Growth:
    """The rule for one layer. The kinds that it is given have been confined to `local_window`."""

    after: int
    local_window: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.after, bool) or not isinstance(self.after, int) or self.after < 1:
            raise ValueError(f"grows_after must be a positive number of tokens, not {self.after!r}")

    def step_at(self, position: int) -> tuple[int, int]:
        """(start, stop) of the positions whose queries have the same kinds as this one's, in any layer."""
        if position < self.after:
            return 0, self.after
        step = max(MIN_STEP, self.after // 8)
        start = position - (position - self.after) % step
        return start, start + step

    def kind_at(self, kind: Head, position: int) -> Head:
        """For a causal query."""
        if position < self.after:
            return kind
        start, _ = self.step_at(position)
        wider = kind.widened(start - self.after, self.after)
        return confine(Full() if wider is None else wider, self.local_window)

    def runs(self, kinds: Sequence[Head], start: int, stop: int) -> list[Run]:
        """The causal queries from `start` to `stop - 1`, in as few runs as there can be."""
        runs: list[Run] = []
        while start < stop or not runs:
            _, end = self.step_at(start)
            grown = tuple(self.kind_at(kind, start) for kind in kinds)
            first = runs.pop().start if runs and runs[-1].kinds == grown else start
            runs.append(Run(first, min(end, stop), grown))
            start = end
        return runs

    def keys_behind(self, behind: int, position: int) -> int:
        """How many keys before `position` the queries from there on may read, if at first it was `behind`."""
        if position <= self.after:
            return behind
        behind += position - self.after
        return min(behind, self.local_window - 1) if self.local_window else behind

    def bidirectional(self, kind: Head, tokens: int) -> Head:
        """For every query of an input that has `tokens` tokens."""
        if tokens <= self.after:
            return kind
        wider = kind.widened(2 * (tokens - self.after), self.after) or Full()
        sees_all = wider.reach(False, tokens).behind >= tokens - 1 and not wider.skips_below
        return confine(Full() if sees_all else wider, self.local_window)
