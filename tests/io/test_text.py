import gzip

import pytest

from twinyoke.io import text
from twinyoke.io.documents import read_documents
from twinyoke.io.questions import read_questions


def test_a_gzipped_file_is_read_by_its_inner_suffix(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "one"}\n{"text": "two"}\n'))
    (tmp_path / "a.CSV.gz").write_bytes(gzip.compress(b"context;question;answer\nc;q;a\n"))
    assert read_documents(tmp_path / "a.jsonl.gz") == ["one", "two"]
    assert [found.answer for found in read_questions(tmp_path / "a.CSV.gz")] == ["a"]


def test_text_as_windows_saves_it(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffcafé\r\nau lait\r\n".encode())
    assert text.read_text(tmp_path / "a.txt") == "café\nau lait\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "empty"),
        ("é".encode("cp1252"), "UTF-8"),
        ("ab".encode("utf-16-le"), "UTF-8"),
        (b"a" * 99, "limit"),
    ],
)
def test_text_that_cannot_be_used(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 50)
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        text.read_text(tmp_path / "a.txt")
