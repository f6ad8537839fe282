"""Texts and chats, from files as people save them and from folders."""

import json
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinyoke.io import text
from twinyoke.io.documents import Chat, chat_of, read_documents

MESSAGES = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
TEXTS = st.text(st.characters(codec="utf-8") | st.sampled_from('\n\r\u2028\x85"[],')).filter(str.strip)
CHATS = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(["system", "user", "assistant"]), "content": TEXTS}),
    min_size=1,
    max_size=3,
)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def contents(path):
    return [found.messages if isinstance(found, Chat) else found for found in read_documents(path)]


@given(
    st.lists(st.tuples(TEXTS | CHATS, st.booleans()), min_size=2, max_size=4),
    st.sampled_from(["a.jsonl", "a.NDJSON", "a.json"]),
    st.sampled_from(["\n", "\r\n", "\n \n", "list", "indented list"]),
    st.sampled_from(["", "\ufeff"]),
    st.booleans(),
)
def test_records_come_back_as_they_were_written(tmp_path, documents, name, layout, bom, escaped):
    records = [
        {"id": 1, "Text" if isinstance(document, str) else "messages": document} if wrapped else document
        for document, wrapped in documents
    ]
    if "list" in layout:
        content = json.dumps(records, ensure_ascii=escaped, indent=2 if "indented" in layout else None)
    else:
        content = layout.join(json.dumps(record, ensure_ascii=escaped) for record in records)
    assert contents(write(tmp_path / name, bom + content)) == [document for document, _ in documents]


def test_a_text_file_is_one_document(tmp_path):
    assert contents(write(tmp_path / "a.txt", '\ufeff"one"\r\n"two"\r\n')) == ['"one"\n"two"\n']


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "record",
    [
        MESSAGES,
        {"text": "rendered", "messages": MESSAGES},
        {"Messages": [{"Role": "User", "CONTENT": "Why?"}, MESSAGES[1]]},
        {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because."}]},
        [{"role": "user", "content": [{"type": "text", "text": t} for t in ("Wh", "y?")]}, MESSAGES[1]],
    ],
)
def test_the_forms_of_one_chat(tmp_path, record, indent):
    path = write(tmp_path / "a.json", "\n" + json.dumps(record, indent=indent))
    assert read_documents(path) == [Chat(MESSAGES, f"{path}, line 2")]


def test_tool_calls_pass_through():
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
    result = {"role": "tool", "content": "", "tool_call_id": "1"}
    assert chat_of([call, result], "here").messages == [call | {"content": ""}, result]
    assert call["content"] is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "a"', "not valid JSON"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ("// a comment", "near '// a comment'"),
        ("7", "not a number"),
        ('""', "the text is empty"),
        ('{"body": "a"}', "its fields are ['body']"),
        ('{"text": null}', '"text" is missing'),
        ('{"text": " "}', '"text" is empty'),
        ('{"text": 7}', "must be a string, and is a number"),
        ('{"text": "a", "Text": "b"}', "more than once"),
        ('{"text": "\\ud83d"}', "lone surrogate '\\ud83d'"),
        ('{"messages": []}', "messages is empty"),
        ('{"messages": "a"}', "must be a list"),
        ('["a"]', "message 1: a message is an object"),
        ('[{"content": "a"}]', '"role" is missing'),
        ('[{"role": "user", "content": null}]', '"content" is missing'),
        ('[{"role": "user", "content": [{"type": "image_url"}]}]', "only text"),
        ('[{"role": "user", "content": "a", "name": "\\udc00"}]', "lone surrogate"),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_bad_record_is_named_by_its_line(tmp_path, name, line, cause):
    with pytest.raises(ValueError, match=f"{name}, line 3.*{re.escape(cause)}"):
        read_documents(write(tmp_path / name, f'"fine"\n\n{line}\n"fine"\n'))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n"a",\n\n{\n"text": ""}]', 'line 4: "text" is empty'),
        ('["a", "b", {"text": ""}]', 'line 1, record 3: "text" is empty'),
        ('[\n"a",\n"b"\n"c"]', "line 4: this is not valid JSON"),
        ("[]", "is empty"),
        ("\n", "is empty"),
    ],
)
def test_a_bad_list(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"a.json,? {message}"):
        read_documents(write(tmp_path / "a.json", content))


def test_a_folder_is_read_in_order_and_says_what_it_skips(tmp_path, caplog):
    files = {
        "z.py": "pass",
        "b/chats.JSONL": json.dumps(MESSAGES),
        "b/package.json": '{"name": "b"}',
        "b/texts.json": '[{"text": "listed"}]',
        "a.txt": "first",
        ".git/config": "hidden",
        ".notes.txt": "hidden",
        "__init__.py": "",
        "logo.png": b"\x89PNG\0",
        "paper.pdf": "%PDF-1.4",
        "weights.bin": b"a" * 100_000 + b"\xff",
    }
    for name, content in files.items():
        write(tmp_path / name, content)
    assert contents(tmp_path) == ["first", MESSAGES, '{"name": "b"}', "listed", "pass"]
    [warning] = caplog.messages
    assert warning.startswith("twinyoke: ")
    assert warning.endswith("__init__.py, logo.png, paper.pdf and 1 more")


@pytest.mark.skipif(os.name == "nt", reason="needs pipes and links")
def test_pipes_and_loops_in_a_folder(tmp_path):
    write(tmp_path / "in/a.txt", "once")
    write(tmp_path / "out/b.txt", "linked")
    os.mkfifo(tmp_path / "in/pipe.txt")
    for name, target in {"again.txt": "a.txt", "loop": ".", "self": "self", "out": "../out"}.items():
        (tmp_path / "in" / name).symlink_to(target)
    assert contents(tmp_path / "in") == ["once", "linked"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.TXT", "café".encode("latin-1"), "a.TXT is not UTF-8"),
        ("a.md", "wide".encode("utf-16"), "a.md is not UTF-8"),
        ("a.txt", "", "holds no text .*empty.*a.txt"),
        ("a.jsonl", '"a"\n{', "a.jsonl, line 2"),
        ("a.png", b"\0", "holds no text .*a.png"),
        (".a.txt", "hidden", "holds no text"),
    ],
)
def test_a_bad_folder(tmp_path, name, content, message):
    write(tmp_path / name, content)
    with pytest.raises(ValueError, match=message):
        read_documents(tmp_path)


def test_the_limit_is_on_a_folders_text_and_comes_before_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 100)
    write(tmp_path / "a.txt", "a" * 60)
    write(tmp_path / "b.png", bytes(1000))
    assert len(read_documents(tmp_path)) == 1
    write(tmp_path / "c.py", "c" * 60)
    monkeypatch.delattr(text, "read_text")
    with pytest.raises(ValueError, match="larger than the limit"):
        read_documents(tmp_path)


def test_settings_and_empty_files_do_not_stop_a_folder(tmp_path, caplog):
    lock = '{"packages": {"a": {"from": "b", "text": "c"}}}'
    chat = [{"role": "system", "content": ""}, {"role": "user", "content": "Hello"}]
    for name, content in {"NOTES.md": "\n", "chat.json": json.dumps(chat), "lock.json": lock}.items():
        (tmp_path / name).write_text(content)
    first, second = read_documents(tmp_path)
    assert (first.messages, second) == (chat, lock) and "NOTES.md" in caplog.text
