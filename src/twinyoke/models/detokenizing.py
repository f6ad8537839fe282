"""The text that each new token adds, in whole characters."""

from collections.abc import Sequence
from typing import Any

_PART_OF_A_CHARACTER = "\ufffd"
_MOST_KEPT = 32
"""Tokens that are decoded again at each step."""


class Detokenizer:
    """New tokens are decoded after the last earlier ones, because SentencePiece drops a text's first
    space."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], keeps_special: bool = False) -> None:
        self._tokenizer, self._keeps_special = tokenizer, keeps_special
        self._start_after(list(prompt))

    def _start_after(self, tokens: list[int]) -> None:
        count = 1
        while count < min(len(tokens), _MOST_KEPT) and self._decode(tokens[-count:])[:1] in (
            "",
            _PART_OF_A_CHARACTER,
        ):
            count += 1
        self._tokens = tokens[-count:]
        self._given = len(self._decode(self._tokens))

    def _decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": not self._keeps_special, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))

    def add(self, token: int) -> str:
        self._tokens.append(token)
        whole = (text := self._decode(self._tokens)).rstrip(_PART_OF_A_CHARACTER)
        added, self._given = whole[self._given :], max(self._given, len(whole))
        if added and whole == text and len(self._tokens) > _MOST_KEPT:
            self._start_after(self._tokens)
        return added

    def finish(self) -> str:
        return self._decode(self._tokens)[self._given :]
