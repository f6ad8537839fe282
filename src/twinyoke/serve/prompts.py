"""From a request's text or messages to tokens. What a message holds stays text, whatever it spells."""

import copy
import re
import secrets
import threading
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from twinyoke.models.generation import MOST_CHARACTERS_PER_TOKEN

from .errors import Refusal, too_long


class Prompter:
    """Any thread may use it."""

    def __init__(self, tokenizer: Any, limit: int, vocabulary: int) -> None:
        # Encoding changes a tokenizer's settings, which fails while another thread decodes.
        self._tokenizer, self._lock = copy.deepcopy(tokenizer), threading.Lock()
        self._limit, self._vocabulary = limit, vocabulary
        added = tokenizer.added_tokens_decoder.items()
        self._special = {
            x.content: number for number, x in added if x.special or x.content in tokenizer.all_special_tokens
        }
        longest_first = sorted(self._special, key=len, reverse=True)
        self._spelling = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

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

    def _encode(self, text: str, param: str, **options: bool) -> list[int]:
        self._check_length(text, param)
        with self._lock:
            tokens: list[int] = self._tokenizer.encode(text, verbose=False, **options)
        return tokens

    def _check_length(self, text: str, param: str) -> None:
        if len(text) > self._limit * MOST_CHARACTERS_PER_TOKEN:
            raise too_long(f"the prompt has {len(text)} characters", self._limit, param)

    def of_text(self, text: str) -> list[int]:
        """Its writer does the formatting, so here special tokens count as such."""
        return self.checked(self._encode(text, "prompt"), "prompt")

    def of_chat(self, messages: Sequence[Any], **variables: Any) -> list[int]:
        """The template is given stand-ins for what spells a special token. So those in its result are its
        own."""
        if not self._tokenizer.chat_template:
            raise Refusal("this model has no chat template: use /v1/completions", param="messages")
        secret, names = secrets.token_hex(8), list(self._special)
        numbers = {name: number for number, name in enumerate(names)}

        def hidden(value: Any) -> Any:
            if isinstance(value, dict):
                return {hidden(key): hidden(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [hidden(item) for item in value]
            if not isinstance(value, str):
                return value
            self._check_length(value, "messages")
            return self._spelling.sub(lambda found: f"{secret}{numbers[found[1]]}_", value)

        def shown(text: str) -> str:
            return re.sub(rf"{secret}(\d+)_", lambda found: names[int(found[1])], text)

        chat, variables = hidden(messages), hidden(variables)
        try:
            text = self._tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, tokenize=False, **variables
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise Refusal(
                f"the model's chat template refuses these messages: {shown(str(error))}", param="messages"
            ) from None
        if secret not in text:
            return self.checked(self._encode(text, "messages", add_special_tokens=False), "messages")
        self._check_length(shown(text), "messages")
        tokens: list[int] = []
        for number, part in enumerate(self._spelling.split(text)):
            plain = {"add_special_tokens": False, "split_special_tokens": True}
            tokens += [self._special[part]] if number % 2 else self._encode(shown(part), "messages", **plain)
        return self.checked(tokens, "messages")
