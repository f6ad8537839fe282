"""From a request's text or messages to tokens. What a message holds stays text, whatever it spells."""

import copy
import inspect
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from jinja2 import TemplateError

from .errors import Refusal, too_long

_SLICE = 1 << 15
"""Characters. A longer text is first counted in slices, so that one far past the limit is refused quickly."""
_TOKENS_FROM_A_CUT = 16


def _strings(value: Any, is_key: bool = False) -> Iterator[tuple[str, bool]]:
    """Each with whether it is a key."""
    if isinstance(value, str):
        yield value, is_key
    elif isinstance(value, dict | list):
        for item in value:
            yield from _strings(item, isinstance(value, dict))
        yield from _strings(list(value.values())) if isinstance(value, dict) else ()


class Prompter:
    """Any thread may use it."""

    def __init__(self, tokenizer: Any, limit: int, vocabulary: int) -> None:
        if "sanitize_control_tokens" not in inspect.signature(tokenizer.apply_chat_template).parameters:
            raise ValueError("serve and chat need a newer transformers: pip install 'transformers>=5.27'")
        # Encoding changes a tokenizer's settings, which fails while another thread decodes.
        self._tokenizer, self._lock = copy.deepcopy(tokenizer), threading.Lock()
        self._limit, self._vocabulary = limit, vocabulary
        added = tokenizer.added_tokens_decoder.values()
        self._marks = [x.content for x in added if x.special or x.content.startswith(("<", "["))]

    def checked(self, tokens: list[int], param: str) -> list[int]:
        if not tokens:
            raise Refusal("the prompt is empty", param=param)
        if len(tokens) >= self._limit:
            raise too_long(
                f"the prompt has {len(tokens)} tokens, which leaves no room to answer", self._limit, param
            )
        if not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            raise Refusal(f"the model has only the tokens 0 to {self._vocabulary - 1}", param=param)
        return tokens

    def _encode(self, text: str) -> list[int]:
        with self._lock:
            tokens: list[int] = self._tokenizer.encode(text, verbose=False)
        return tokens

    def _check_length(self, text: str, param: str) -> None:
        count = 0
        for start in range(0, len(text) - _SLICE, _SLICE):
            count += len(self._encode(text[start : start + _SLICE])) - _TOKENS_FROM_A_CUT
            if count > self._limit:
                raise too_long(f"the prompt has more than {count} tokens", self._limit, param)

    def of_text(self, text: str) -> list[int]:
        """Its writer does the formatting, so here special tokens count as such."""
        self._check_length(text, "prompt")
        return self.checked(self._encode(text), "prompt")

    def of_chat(self, messages: Sequence[Any], **variables: Any) -> list[int]:
        if not self._tokenizer.chat_template:
            raise Refusal("this model has no chat template: use /v1/completions", param="messages")
        strings = list(_strings([list(messages), variables]))
        self._check_length("".join(text for text, is_key in strings if not is_key), "messages")
        keys = "\n".join({text for text, is_key in strings if is_key})
        self._check_length(keys, "tools")
        if mark := next(
            (mark for mark in self._marks if mark in keys), None
        ):  # transformers sanitizes no key.
            raise Refusal(f"the name of a tool's parameter must not spell the token {mark}", param="tools")
        options = {"add_generation_prompt": True, "sanitize_control_tokens": True, "return_dict": False}
        try:
            with self._lock:
                tokens = self._tokenizer.apply_chat_template(
                    messages, **options, **variables, tokenizer_kwargs={"verbose": False}
                )
        except (TemplateError, TypeError, ValueError) as error:
            raise Refusal(
                f"the model's chat template refuses these messages: {error}", param="messages"
            ) from None
        return self.checked(tokens, "messages")
