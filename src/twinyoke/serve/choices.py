"""One answer's pieces as OpenAI's `choices`: for a stream, or as a whole."""

import functools
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from .answers import Logprob, Piece
from .tools import MessageParser

Json = dict[str, Any]
_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}


@functools.lru_cache(maxsize=1 << 16)
def _spelled(tokenizer: Any, token: int) -> tuple[str, list[int]]:
    """A token's text and its bytes, which may be part of a character."""
    name = tokenizer.convert_ids_to_tokens(token) or ""
    text = tokenizer.decode([token], clean_up_tokenization_spaces=False)
    text = f" {text}" if name.startswith("▁") and len(text) < len(name) else text  # SentencePiece drops it.
    if "\ufffd" not in text:
        return text, list(text.encode())
    if name.startswith("<0x"):
        return text, [int(name[1:-1], 16)]
    return text, [_BYTES[x] for x in name] if set(name) <= _BYTES.keys() else list(text.encode())


class TextChoice:
    """For /v1/completions."""

    kinds = "cmpl", "text_completion", "text_completion"
    """The prefix of a response's id, and the `object` of a whole one and of a chunk."""

    def __init__(self, index: int, tokenizer: Any, has_logprobs: bool) -> None:
        self._index, self._tokenizer, self._has_logprobs, self._offset = index, tokenizer, has_logprobs, 0

    def _logprobs(self, pieces: list[Piece]) -> Json | None:
        found = [piece.logprob for piece in pieces if piece.logprob]
        return self._written(found) if self._has_logprobs else None

    def _written(self, logprobs: list[Logprob]) -> Json:
        texts, offsets = [_spelled(self._tokenizer, x.token)[0] for x in logprobs], []
        for text in texts:
            offsets.append(self._offset)
            self._offset += len(text)
        top = [{_spelled(self._tokenizer, token)[0]: value for token, value in x.top[::-1]} for x in logprobs]
        return {
            "tokens": texts,
            "token_logprobs": [x.value for x in logprobs],
            "top_logprobs": top,
            "text_offset": offsets,
        }

    def whole(self, pieces: list[Piece]) -> Json:
        text, reason = "".join(piece.text for piece in pieces), pieces[-1].finish_reason
        return {
            "index": self._index,
            "text": text,
            "logprobs": self._logprobs(pieces),
            "finish_reason": reason,
        }

    def chunk(self, piece: Piece) -> Json:
        return self.whole([piece])


class ChatChoice(TextChoice):
    kinds = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, index: int, tokenizer: Any, has_logprobs: bool, parser: MessageParser | None) -> None:
        super().__init__(index, tokenizer, has_logprobs)
        self._parser, self._opening = parser, {"role": "assistant"}

    def _written(self, logprobs: list[Logprob]) -> Json:
        def entry(token: int, value: float) -> Json:
            text, spelling = _spelled(self._tokenizer, token)
            return {"token": text, "bytes": spelling, "logprob": value}

        return {
            "content": [
                entry(x.token, x.value) | {"top_logprobs": [entry(*y) for y in x.top]} for x in logprobs
            ]
        }

    def _choice(self, key: str, pieces: list[Piece]) -> Json:
        message: Json = dict(self._opening)
        for text, _, reason, is_cut in pieces:
            for delta in (
                self._parser.feed(text, bool(reason), is_cut) if self._parser else [{"content": text}]
            ):
                message |= {
                    name: message[name] + part if name in message else part for name, part in delta.items()
                }
        has_calls, self._opening = self._parser and self._parser.calls, {}
        finish = "tool_calls" if has_calls and reason == "stop" else reason
        return {
            "index": self._index,
            key: message,
            "logprobs": self._logprobs(pieces),
            "finish_reason": finish,
        }

    def whole(self, pieces: list[Piece]) -> Json:
        choice = self._choice("message", pieces)
        for call in (calls := choice["message"].get("tool_calls", [])):
            del call["index"]
        choice["message"].setdefault("content", None if calls else "")
        return choice

    def chunk(self, piece: Piece) -> Json:
        return self._choice("delta", [piece])
