"""Texts and chats: from a text file, from JSON records, or from a folder of these."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import text
from .records import checked_text, field, field_name, is_chat, json_records, kind_of

log = logging.getLogger("twinyoke")

_JSON = (".jsonl", ".ndjson", ".json")
_ALWAYS_TEXT = (".txt", ".text", ".md", ".markdown", ".rst", *_JSON)
_NEVER_TEXT = (".pdf", ".ps", ".eps", ".svg", ".rtf")  # These can be valid UTF-8.
_RECORD_FIELDS = {"text", "messages", "conversations"}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Chat:
    """Messages for a chat template, each with a string as its role and its content."""

    messages: list[dict[str, Any]]
    origin: str
    """Where error messages say that it came from, such as "chats.jsonl, line 3"."""


Document = str | Chat


def read_documents(path: Path) -> list[Document]:
    if path.is_dir():
        return _read_folder(path)
    content = text.read_text(path)
    return _documents_of(content, path) if text.format_suffix(path) in _JSON else [content]


def chat_of(messages: object, origin: str) -> Chat:
    """Checks a list of messages. Fields other than the role and the content are kept as they are."""
    if not isinstance(messages, list | tuple):
        raise ValueError(f"{origin}: the messages must be a list, and are {kind_of(messages)}")
    if not messages:
        raise ValueError(f"{origin}: the list of messages is empty")
    checked = [_message_of(message, f"{origin}, message {i}") for i, message in enumerate(messages, 1)]
    return Chat(checked, origin)


def _message_of(message: object, origin: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise ValueError(
            f'{origin}: a message is an object with "role" and "content", not {kind_of(message)}'
        )
    if field(message, "role", origin) is None:
        message = {_SHAREGPT_KEYS.get(field_name(key), str(key)): value for key, value in message.items()}
    role = checked_text(field(message, "role", origin), '"role"', origin).strip().lower()
    content = field(message, "content", origin)
    if isinstance(content, list):
        content = "".join(_text_of_part(part, origin) for part in content)
    may_be_empty = message.get("tool_calls") or (role in ("tool", "system") and content == "")
    # Many chat templates add the content to a string, so None would fail there.
    content = "" if may_be_empty and content in (None, "") else checked_text(content, '"content"', origin)
    others = {key: value for key, value in message.items() if field_name(key) not in ("role", "content")}
    checked_text(json.dumps(others, ensure_ascii=False, default=str), "a field", origin)
    return {"role": _SHAREGPT_ROLES.get(role, role), "content": content, **others}


def _text_of_part(part: object, origin: str) -> str:
    value = field(part, "text", origin) if isinstance(part, Mapping) else part
    if not isinstance(value, str):
        raise ValueError(f'{origin}: a part of "content" has no "text", and only text can be used')
    return value


def _documents_of(content: str, path: Path) -> list[Document]:
    return [_document_of(record, origin) for record, origin in json_records(content, path)]


def _document_of(record: object, origin: str) -> Document:
    if isinstance(record, str):
        return checked_text(record, "the text", origin)
    if isinstance(record, list):
        return chat_of(record, origin)
    if not isinstance(record, dict):
        raise ValueError(
            f"{origin}: a record is a string, an object or a list of messages, not {kind_of(record)}"
        )
    for name in ("messages", "conversations"):
        if (messages := field(record, name, origin)) is not None:
            return chat_of(messages, origin)
    if "text" not in map(field_name, record):
        raise ValueError(
            f'{origin}: the record has no "text" or "messages"; its fields are {list(record)[:8]}'
        )
    return checked_text(field(record, "text", origin), '"text"', origin)


def _read_folder(folder: Path) -> list[Document]:
    """A file named as text, such as a .txt, must be readable or empty. Any other may be skipped."""
    paths, skipped, size = [], [], 0
    for path in _walk(folder):
        if not _may_be_text(path):
            skipped.append(path)
            continue
        paths.append(path)
        if (size := size + path.stat().st_size) > text.MAX_TEXT_BYTES:
            raise ValueError(
                f"the text in {folder} is larger than the limit of {text.MAX_TEXT_BYTES >> 20} MB"
            )
    documents: list[Document] = []
    for path in sorted(paths):
        suffix = path.suffix.lower()
        try:
            content = text.read_text(path)
        except ValueError:
            if suffix in _ALWAYS_TEXT and path.read_bytes().strip():
                raise
            skipped.append(path)
            continue
        # A .json with no records, such as package.json, is read as plain text.
        has_records = _has_records(content, path) if suffix == ".json" else suffix in _JSON
        documents += _documents_of(content, path) if has_records else [content]
    names = ", ".join(str(path.relative_to(folder)) for path in sorted(skipped)[:3])
    names += f" and {len(skipped) - 3} more" if len(skipped) > 3 else ""
    if not documents:
        raise ValueError(
            f"{folder} holds no text" + (f" (empty or not UTF-8 text: {names})" if names else "")
        )
    if skipped:
        log.warning("twinyoke: skipped what is empty or not UTF-8 text in %s: %s", folder, names)
    return documents


def _has_records(content: str, path: Path) -> bool:
    """Whether any value at the top is a text or a chat. A file that is not JSON has none."""
    with contextlib.suppress(ValueError):
        for record, _ in json_records(content, path):
            if isinstance(record, str) or is_chat(record):
                return True
            if isinstance(record, dict) and _RECORD_FIELDS & set(map(field_name, record)):
                return True
    return False


def _walk(folder: Path) -> Iterator[Path]:
    """The files that are not hidden. Links are followed, and each file or folder is visited once."""
    seen = {os.path.realpath(folder)}
    folders = [folder]
    while folders:
        for path in sorted(folders.pop().iterdir()):
            if path.name.startswith(".") or (real := os.path.realpath(path)) in seen:
                continue
            seen.add(real)
            if path.is_dir():
                folders.append(path)
            else:
                yield path


def _may_be_text(path: Path) -> bool:
    """Looks at the start alone, so that a large binary file costs nothing."""
    # is_file() is false for a pipe, which would block when opened.
    if not path.is_file() or path.suffix.lower() in _NEVER_TEXT:
        return False
    if path.suffix.lower() in _ALWAYS_TEXT:
        return True
    with path.open(encoding="utf-8") as file:
        try:
            return "\0" not in file.read(4096)
        except UnicodeDecodeError:
            return False
