"""Questions, from JSON records and from tables."""

import csv
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinyoke.io import questions
from twinyoke.io.questions import Question, question_of, read_questions

CHARACTERS = st.characters(codec="utf-8", exclude_characters="\0\r") | st.sampled_from('\n\t",;')
TEXTS = st.text(CHARACTERS).map(str.strip).filter(bool)
RECORD = {"context": "c", "question": "q", "answer": "a"}


def read(path, content):
    path.write_bytes(content.encode())
    return read_questions(path)


@given(
    st.lists(st.tuples(TEXTS, TEXTS, TEXTS), min_size=1, max_size=3),
    st.sampled_from([(".jsonl", ""), (".json", ""), (".csv", ","), (".CSV", ";"), (".tsv", "\t")]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_questions_come_back_as_they_were_written(tmp_path, rows, layout, encoding):
    (suffix, separator), names = layout, ["id", "Context", "QUESTION", "answer"]
    records = [dict(zip(names, [7, *row], strict=True)) for row in rows]
    path = tmp_path / f"a{suffix}"
    with path.open("w", encoding=encoding, newline="") as file:
        if separator:
            csv.writer(file, delimiter=separator).writerows([names, *map(dict.values, records)])
        else:
            file.write(
                json.dumps(records) if suffix == ".json" else "\r\n\r\n".join(map(json.dumps, records))
            )
    assert [(found.context, found.question, found.answer) for found in read_questions(path)] == rows


@pytest.mark.parametrize("number", ["0", "-3", "2.50"])
def test_a_number_keeps_its_digits(tmp_path, number):
    [found] = read(tmp_path / "a.jsonl", f'{{"context": "c", "question": "q", "answer": {number}}}')
    assert found.answer == number


def test_a_record_from_python():
    assert question_of(RECORD | {"answer": 2.5}, "here") == Question("c", "q", "2.5", "here")


def test_a_table_with_a_title_and_a_long_context(tmp_path):
    path, context, limit = tmp_path / "a.csv", "word\n" * 40_000 + "end", csv.field_size_limit()
    found = read(path, f'Quiz,,\n\nAnswer, Question, Context\n,,\na, q, "{context}"\n')
    assert found == [Question(context, "q", "a", f"{path}, line 5")]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"context": "c", "answer": "a"}, '"question" is missing'),
        (RECORD | {"context": " "}, '"context" is empty'),
        (RECORD | {"context": 1.5}, '"context" must be a string, and is a number'),
        (RECORD | {"answer": ["a"]}, '"answer" must be a string, and is a list'),
        (RECORD | {"answer": True}, '"answer" must be a string, and is true'),
        (RECORD | {"answer": float("nan")}, '"answer" is missing'),
        (RECORD | {"answer": "\ud800"}, '"answer" holds the lone surrogate'),
        ("text", "a record is an object"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, record, cause):
    with pytest.raises(ValueError, match=re.escape(f"a.jsonl, line 2: {cause}")):
        read(tmp_path / "a.jsonl", f"{json.dumps(RECORD)}\n{json.dumps(record)}\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("context,question\nc,q", "line 1: the header must name"),
        ("context,question,answer\n", "no questions"),
        ("context,question,answer,Answer\nc,q,a,b", 'line 1: "answer" is given more than once'),
        ('context,question,answer\n"c\nc",q,a\nc,q', 'line 4: "answer" is missing'),
        ("context,question,answer\nc,q,1,000", "line 2: there are 4 fields"),
        ('context,question,answer\nc,q,a\n"c,q,a\nc,q,a', "line 3: .*quotes"),
    ],
)
def test_a_bad_table(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"a.csv.*{message}"):
        read(tmp_path / "a.csv", content)


def test_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(questions, "MAX_QUESTIONS", 2)
    assert len(read(tmp_path / "a.json", json.dumps([RECORD] * 2))) == 2
    with pytest.raises(ValueError, match="limit of 2 questions"):
        read(tmp_path / "a.json", json.dumps([RECORD] * 3))
