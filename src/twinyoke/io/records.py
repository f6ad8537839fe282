"""Records in JSON files, and checks of their fields. An origin is a place such as "chats.jsonl, line 3"."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from numbers import Number
from pathlib import Path
from typing import Any

_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def json_records(
    text: str, path: Path, parse_float: Callable[[str], Any] = float
) -> Iterator[tuple[Any, str]]:
    """Each record with its origin: the lines of JSON Lines, the items of one list, or one value."""
    decoder = json.JSONDecoder(parse_float=parse_float)

    def decode(source: str, line: int) -> Any:
        try:
            return decoder.decode(source)
        except json.JSONDecodeError as error:
            line += error.lineno - 1
            near = source[max(error.pos - 15, 0) : error.pos + 15]
            cause = f"{error.msg}: column {error.colno}, near {near!r}"
        except (ValueError, RecursionError):
            cause = "it is nested too deeply, or a number is too long"
        raise ValueError(f"{path}, line {line}: this is not valid JSON ({cause})")

    # Not splitlines(), which also splits at characters that a JSON string may hold, such as U+2028.
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    try:
        whole = decode(text, 1)
    except ValueError:
        if path.suffix.lower() == ".json" and not _is_json(lines[0][1]):
            raise
        yield from ((decode(line, number), f"{path}, line {number}") for number, line in lines)
        return
    if not isinstance(whole, list) or is_chat(whole):
        yield whole, f"{path}, line {lines[0][0]}"
        return
    if not whole:
        raise ValueError(f"{path} is empty: its list has no records")
    counted, number, end = 0, 1, text.index("[") + 1
    for index, record in enumerate(whole, 1):
        start = next(_BETWEEN_ITEMS.finditer(text, end)).end()
        number, counted = number + text.count("\n", counted, start), start
        end = decoder.raw_decode(text, start)[1]
        yield record, f"{path}, line {number}" + (f", record {index}" if len(lines) < len(whole) else "")


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def is_chat(value: object) -> bool:
    """A list of messages is one record."""
    return isinstance(value, list) and any(map(_is_message, value))


def _is_message(value: object) -> bool:
    names = set(map(field_name, value)) if isinstance(value, dict) else set()
    return names >= {"role", "content"} or names >= {"from", "value"}


def field_name(key: object) -> str:
    return str(key).strip().lower()


def field(record: Mapping[str, Any], name: str, origin: str) -> Any:
    """The field's value whatever the letter case of its key, or None."""
    values = [value for key, value in record.items() if field_name(key) == name]
    if len(values) > 1:
        raise ValueError(f'{origin}: "{name}" is given more than once')
    return values[0] if values else None


def kind_of(value: object) -> str:
    """A value's type as JSON calls it."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    kinds = ((str, "a string"), (Mapping, "an object"), (list, "a list"), (Number, "a number"))
    return next((name for kind, name in kinds if isinstance(value, kind)), f"a {type(value).__name__}")


def checked_text(value: object, what: str, origin: str) -> str:
    if value is None:
        raise ValueError(f"{origin}: {what} is missing")
    if not isinstance(value, str):
        raise ValueError(f"{origin}: {what} must be a string, and is {kind_of(value)}")
    if not value.strip():
        raise ValueError(f"{origin}: {what} is empty")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{origin}: {what} holds the lone surrogate {value[error.start]!a}, which is half of a character"
        ) from None
    return value
