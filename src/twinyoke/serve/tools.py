"""Split a chat model's text into content, reasoning and tool calls, by transformers' response templates."""

import json
import secrets
from types import SimpleNamespace
from typing import Any

from transformers.cli.serving.utils import get_response_template
from transformers.utils.chat_parsing import ResponseParser

from .errors import Refusal

Delta = dict[str, Any]
_FIELDS = {"content": "content", "reasoning_content": "reasoning_content", "thinking": "reasoning_content"}
_PROMPT_TAIL = 32
"""Tokens. A chat template may have begun the answer, as with an opening <think>."""


def template_for(tokenizer: Any, config: Any, has_tools: bool) -> Any:
    """None if all the text is content."""
    model_type, source = config.model_type, str(tokenizer.chat_template)
    # A text model may go by its multimodal model's type, and many models write their calls as Qwen 2 does.
    types = [
        model_type,
        model_type.removesuffix("_text"),
        *["qwen2"] * (has_tools and "<tool_call>" in source),
    ]
    named: list[Any] = [SimpleNamespace(model_type=name) for name in types]
    template = next(filter(None, (get_response_template(tokenizer, x) for x in named)), None)
    if has_tools and not ("tools" in source and template and "tool_calls" in template["fields"]):
        raise Refusal("this model's templates have no tool calls that can be read", param="tools")
    return template


class MessageParser:
    """It gives the `delta`s of OpenAI's stream. A call that cannot be read is content, and so is all after
    it."""

    def __init__(
        self, template: Any, tokenizer: Any, prompt: list[int], tools: list[Any], several: bool
    ) -> None:
        """Without `several`, the message ends at its first call."""
        tail, anchors = tokenizer.decode(prompt[-_PROMPT_TAIL:]), template.get("start_anchor") or [""]
        is_begun = any(anchor in tail for anchor in ([anchors] if isinstance(anchors, str) else anchors))
        self._parser: Any = ResponseParser(template, prefix=tail if is_begun else "", tools=tools)
        self._has_tools, self._several, self._unread, self.calls = bool(tools), several, "", 0
        self._follows_field = False

    def feed(self, text: str, is_last: bool, is_cut: bool) -> list[Delta]:
        """A message `is_cut` by a limit or a stop string. A call that is then open may lack arguments."""
        if self.calls and not self._several:
            return []
        if self._parser is None:
            return [{"content": text}] if text else []
        self._unread, deltas = self._unread + text, []
        try:
            for event in self._parser.feed(text):
                deltas += self._deltas(event, self._has_tools)
            for event in self._parser.finalize()[1] if is_last else ():
                deltas += self._deltas(event, self._has_tools and not is_cut)
        except (KeyError, TypeError, ValueError):
            self._parser = None
            deltas += [{"content": self._unread}] if self._unread else []
        return deltas

    def _deltas(self, event: dict[str, Any], may_call: bool) -> list[Delta]:
        kind, field, text = event["type"], event.get("field"), event.get("text", "")
        if self.calls and not self._several:
            return []
        if kind == "region_chunk" and field in _FIELDS and text and not event.get("dirty"):
            self._unread = self._unread.partition(text)[2]
            text = text.lstrip("\n") if self._follows_field else text  # A blank line only sets fields apart.
            self._follows_field &= not text
            return [{_FIELDS[field]: text}] if text else []
        if kind != "region_close" or field == "content":
            return []
        self._follows_field = True
        if field != "tool_calls":
            self._unread = self._unread.partition(">")[2]  # Its closing tag.
            return []
        if not may_call:
            raise ValueError("it is no call of a tool")
        values = event["value"] if isinstance(event["value"], list) else [event["value"]]
        functions = [_function(**value["function"]) for value in values[: None if self._several else 1]]
        first, self.calls, self._unread = self.calls, self.calls + len(functions), ""
        calls = [
            {"index": index, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
            for index, function in enumerate(functions, first)
        ]
        return [{"tool_calls": calls}]


def _function(name: Any, arguments: Any, **_: Any) -> dict[str, str]:
    if not isinstance(name, str):
        raise ValueError("a tool's name is text")
    return {"name": name, "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
