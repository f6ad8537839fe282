"""One answer as it grows: from logits to a token, its text, and the reason to end."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from twinyoke.models.detokenizing import Detokenizer

from .errors import Refusal
from .sampling import Sampler


class Logprob(NamedTuple):
    """The model's own, before any penalty or temperature."""

    token: int
    value: float
    top: list[tuple[int, float]]


class Piece(NamedTuple):
    """What one step adds."""

    text: str
    logprob: Logprob | None
    finish_reason: Literal["stop", "length"] | None
    is_cut: bool = False
    """Whether a limit or a stop string has ended the answer, and not the model."""


@dataclass(eq=False)
class Answer:
    prompt: list[int]
    max_tokens: int
    sampler: Sampler
    detokenizer: Detokenizer
    end_tokens: Collection[int]
    stops: Sequence[str] = ()
    top_logprobs: int | None = None
    """How many alternatives to give with each token's log probability, or None for none of it."""
    tokens: list[int] = field(init=False)
    """The prompt's, and then its own."""
    _held: str = ""
    """Text that may be the start of a stop string."""

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt)

    @property
    def new_tokens(self) -> int:
        return len(self.tokens) - len(self.prompt)

    def add(self, logits: Tensor) -> Piece:
        if not np.isfinite(logits.numpy().max()):
            raise Refusal("the model's output is not finite", 500)
        self.tokens.append(token := self.sampler.choose(logits, self.tokens))
        if token in self.end_tokens:
            return self._piece(self.detokenizer.finish(), None, "stop")
        text, logprob = self.detokenizer.add(token), self._logprob(logits, token)
        if self.new_tokens >= self.max_tokens:
            return self._piece(text + self.detokenizer.finish(), logprob, "length")
        return self._piece(text, logprob, None)

    def _logprob(self, logits: Tensor, token: int) -> Logprob | None:
        if self.top_logprobs is None:
            return None
        logs = logits.log_softmax(0).clamp(min=-9999.0)  # JSON has no infinity.
        values, tokens = logs.topk(min(self.top_logprobs, len(logs)))
        return Logprob(token, float(logs[token]), list(zip(tokens.tolist(), values.tolist(), strict=True)))

    def _piece(self, text: str, logprob: Logprob | None, reason: Literal["stop", "length"] | None) -> Piece:
        text = self._held + text
        if places := [text.index(stop) for stop in self.stops if stop in text]:
            return Piece(text[: min(places)], logprob, "stop", True)
        starts = (n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in self.stops))
        cut = len(text) if reason else next(starts, len(text))
        self._held = text[cut:]
        return Piece(text[:cut], logprob, reason, reason == "length")
