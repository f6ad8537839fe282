"""A user's questions, each with the context that answers it: from JSON records or a table."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any

from .records import checked_text, field, field_name, json_records, kind_of
from .rows import find_header, text_rows
from .text import format_suffix, read_text

MAX_QUESTIONS = 10_000
_FIELDS = ("context", "question", "answer")


@dataclass(frozen=True)
class Question:
    context: str
    question: str
    answer: str
    origin: str
    """Where error messages say that it came from, such as "questions.jsonl, line 3"."""


def read_questions(path: Path) -> list[Question]:
    text = read_text(path)
    is_table = format_suffix(path) in (".csv", ".tsv")
    # Decimal keeps an answer's digits as they are written: 2.50, not 2.5.
    records = _table_records(text, path) if is_table else json_records(text, path, parse_float=Decimal)
    questions = [question_of(*record) for record in itertools.islice(records, MAX_QUESTIONS + 1)]
    if len(questions) > MAX_QUESTIONS:
        raise ValueError(f"{path} has more than the limit of {MAX_QUESTIONS:,} questions")
    if not questions:
        raise ValueError(f"{path} has a header and no questions")
    return questions


def question_of(record: Mapping[str, Any], origin: str) -> Question:
    """Checks a record, and strips the space around its fields."""
    if not isinstance(record, Mapping):
        raise ValueError(
            f'{origin}: a record is an object with "context", "question" and "answer", not {kind_of(record)}'
        )
    values = {name: field(record, name, origin) for name in _FIELDS}
    if isinstance(answer := values["answer"], Real | Decimal) and not isinstance(answer, bool):
        # pandas writes a missing value as NaN.
        values["answer"] = str(answer) if answer == answer else None
    context, question, answer = (checked_text(values[name], f'"{name}"', origin).strip() for name in _FIELDS)
    return Question(context, question, answer, origin)


def _table_records(text: str, path: Path) -> Iterator[tuple[dict[str, str], str]]:
    found = find_header(text, lambda cells: {field_name(c.replace('"', "")) for c in cells} >= set(_FIELDS))
    if not found:
        raise ValueError(
            f'{path}, line 1: the header must name the columns "context", "question" and "answer"'
        )
    (first, header), *rows = text_rows(*found, path)
    names = list(map(field_name, header))
    if repeated := [name for name in _FIELDS if names.count(name) > 1]:
        raise ValueError(f'{path}, line {first}: "{repeated[0]}" is given more than once')
    for number, row in rows:
        origin = f"{path}, line {number}"
        if any(row[len(names) :]):
            raise ValueError(f"{origin}: there are {len(row)} fields, and the header has {len(names)}")
        yield dict(zip(names, row, strict=False)), origin
