"""Sliding-window attention, with attention sinks and an optional learned tail."""

import math
from dataclasses import dataclass
from typing import Any

from .head import MAX_LEARNED_FEATURES, MAX_TOKENS, CacheNeed, DenseInputs, Head, Reach, Tensor


@dataclass(frozen=True)
class Window(Head):
    """Softmax attention over nearby keys, and over the first `sinks` unmasked tokens.

    Query i sees key j where i - size < j <= i if causal, and where |i - j| <= size // 2 if not.

    A causal window may have a `tail` of that many learned features. The other earlier keys then get the
    weights phi(q_i) . phi(k_j), and share one denominator with the window's.
    """

    size: int
    sinks: int = 0
    tail: int = 0

    kernel = "softmax"
    codes = (1,)

    def __post_init__(self) -> None:
        self._require_integer("size", 1)
        self._require_integer("sinks", 0)
        self._require_integer("tail", 0, MAX_LEARNED_FEATURES)

    def reference(self, inputs: DenseInputs) -> Tensor:
        near = inputs.distance < self.size if inputs.causal else inputs.distance.abs() <= self.size // 2
        far = inputs.learned_log_weights() if self.tail else -math.inf
        return inputs.scores.where(near | (inputs.rank <= self.sinks), far)

    def cost(self, dim: int, context: int) -> list[int]:
        """A feature of the tail takes the arithmetic of two keys."""
        return [self.size + self.sinks, 2 * self.tail] if self.tail else [self.size + self.sinks]

    def encode(self) -> tuple[int, int, int]:
        """Without the tail, which is solved apart from the window."""
        return 1, min(self.size, 4 * MAX_TOKENS), min(self.sinks, MAX_TOKENS)

    @classmethod
    def decode(cls, code: int, first: int, second: int) -> Head:
        return cls(first, second)

    def stored_fields(self) -> dict[str, Any]:
        return super().stored_fields() if self.tail else {"size": self.size, "sinks": self.sinks}

    def reach(self, causal: bool, limit: int) -> Reach:
        behind, ahead = (self.size - 1, 0) if causal else (self.size // 2, self.size // 2)
        return Reach(min(behind, limit), min(ahead, limit), min(self.sinks, limit))

    def cache_need(self) -> CacheNeed | None:
        """A tail reads one key more: the one that has just left the window."""
        return CacheNeed(*self.tail_delay()) if self.tail else super().cache_need()

    @property
    def learned_features(self) -> int:
        return self.tail

    def tail_delay(self) -> tuple[int, int]:
        return min(self.size, MAX_TOKENS), min(self.sinks, MAX_TOKENS)

    def without_tail(self) -> Head:
        return Window(self.size, self.sinks)

    def widened(self, keys: int, checked: int) -> Head | None:
        return None if self.tail else Window(self.size + keys, self.sinks)

    def with_first_key(self) -> Head:
        return Window(self.size, max(1, self.sinks), self.tail)
