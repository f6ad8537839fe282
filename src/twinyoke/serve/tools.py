"""Split a chat model's text into content, reasoning and tool calls, by transformers' response templates."""

import inspect
import json
import secrets
from types import SimpleNamespace
from typing import Any

from transformers.cli.serving.utils import get_response_template
from transformers.utils.chat_parsing import ResponseParser

from .errors import Refusal

_FIELDS = {"content": "content", "reasoning_content": "reasoning_content", "thinking": "reasoning_content"}
_PROMPT_TAIL = 64
"""Tokens. A chat template may have begun the answer, as with an opening <think>."""


def _template_of(tokenizer: Any, model_type: str) -> Any:
    # transformers asks for a config in some releases, and for a model in others.
    either = SimpleNamespace(model_type=model_type, config=SimpleNamespace(model_type=model_type))
    return get_response_template(tokenizer, either)  # type: ignore[arg-type]


def parser_for(
    tokenizer: Any, config: Any, prompt: list[int], tools: list[dict[str, Any]]
) -> "MessageParser | None":
    """None if all the text is content."""
    model_type, source = config.model_type, str(tokenizer.chat_template)
    template = _template_of(tokenizer, model_type) or _template_of(
        tokenizer, model_type.removesuffix("_text")
    )
    prefix = tokenizer.decode(prompt[-_PROMPT_TAIL:])
    if tools and not template and "<tool_call>" in source:  # Many models write their calls as Qwen 2 does.
        template, prefix = _template_of(tokenizer, "qwen2"), ""
    if tools and not ("tools" in source and template and "tool_calls" in template["fields"]):
        raise Refusal("this model's templates have no tool calls that can be read", param="tools")
    return template and MessageParser(template, prefix, tools)


class MessageParser:
    """It gives the `delta`s of OpenAI's stream. A call that cannot be read is content, and so is all after
    it."""

    def __init__(self, template: Any, prefix: str, tools: list[dict[str, Any]]) -> None:
        takes_tools = "tools" in inspect.signature(ResponseParser).parameters  # It casts arguments by them.
        options: dict[str, Any] = {"tools": tools} if takes_tools else {}
        self._parser: Any = ResponseParser(template, prefix=prefix, **options)
        self._has_tools, self._unread, self.calls = bool(tools), "", 0

    def feed(self, text: str, is_last: bool) -> list[dict[str, Any]]:
        if self._parser is None:
            return [{"content": text}] if text else []
        self._unread += text
        try:
            events = self._parser.feed(text) + (self._parser.finalize()[1] if is_last else [])
            return [delta for event in events if (delta := self._delta(event))]
        except (KeyError, TypeError, ValueError):
            self._parser, text, self._unread = None, self._unread, ""
            return [{"content": text}] if text else []

    def _delta(self, event: dict[str, Any]) -> dict[str, Any] | None:
        kind, field = event["type"], event.get("field")
        if (
            kind == "region_chunk"
            and field in _FIELDS
            and (text := event.get("text"))
            and not event.get("dirty")
        ):
            self._unread = self._unread.partition(text)[2]
            return {_FIELDS[field]: text}
        if kind != "region_close" or field != "tool_calls":
            return None
        name, arguments = (event["value"]["function"][key] for key in ("name", "arguments"))
        if not (self._has_tools and isinstance(name, str)):
            raise ValueError("it is no call of a tool")
        function = {
            "name": name,
            "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments),
        }
        self._unread, self.calls = "", self.calls + 1
        call = {"index": self.calls - 1, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
        return {"tool_calls": [call | {"function": function}]}
