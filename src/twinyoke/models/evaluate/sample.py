"""One input of a language model, with the tokens that it is judged on."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Answer(NamedTuple):
    probe: str
    """The name of its kind."""
    place: slice
    """Its tokens in the sample."""


@dataclass(frozen=True)
class Sample:
    tokens: Tensor
    """[tokens]"""
    is_text: Tensor
    """[tokens], True for the tokens of running text that count. Never the first: nothing predicts it."""
    answers: tuple[Answer, ...] = ()
    branches: tuple[int, ...] = ()
    """Where each branch starts. A branch follows the tokens before the first, and sees no other branch."""

    @staticmethod
    def of_text(tokens: Tensor) -> "Sample":
        return Sample(tokens, torch.arange(len(tokens)) > 0)

    @property
    def is_late_text(self) -> Tensor:
        """The later half. Earlier tokens have too little behind them to show what a plan loses."""
        return self.is_text & (torch.arange(len(self.tokens)) >= len(self.tokens) // 2)

    @property
    def is_answer(self) -> Tensor:
        flags = torch.zeros_like(self.is_text)
        for answer in self.answers:
            flags[answer.place] = True
        return flags

    @property
    def judged(self) -> Tensor:
        """The positions that count towards quality: those of the answers, or else those of the text."""
        return (self.is_answer if self.answers else self.is_text).nonzero()[:, 0]


def encode(tokenizer: Any, text: str, *, is_rendered_chat: bool = False) -> list[int]:
    """A special token's name is encoded as plain text, unless a chat template wrote the text."""
    tokens: list[int] = tokenizer.encode(
        text, add_special_tokens=False, split_special_tokens=not is_rendered_chat, verbose=False
    )
    return tokens


def opening_tokens(tokenizer: Any) -> list[int]:
    """The token that starts every input, for tokenizers that add one."""
    first: list[int] = tokenizer.encode("a")[:1]
    return first if first == [tokenizer.bos_token_id] and first != encode(tokenizer, "a")[:1] else []


def common_prefix(first: list[int], second: list[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
