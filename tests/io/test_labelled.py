import csv
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinyoke.io.labelled import read_images, read_table

CONFIG = SimpleNamespace(id2label={0: "NEGATIVE", 1: "tench, Tinca tinca"}, num_labels=2)


def read(folder, content):
    (folder / "data").write_text(content, encoding="utf-8", newline="")
    return read_table(folder / "data", CONFIG)


@pytest.mark.parametrize(
    "content",
    [
        'sentence\tlabel\n"Good," he said\t1\nbad\t0\n',
        '\ufeffReviews\r\n\r\nLabel\t Text \t\r\n1.0\t"""Good,"" he said"\t\r\n\t\t\r\nNegative\tbad\t\r\n',
        'idx;SENTENCE;label\n7;"""Good,"" he said";1,0\n8;bad;0E+00',
        'text,label\n"""Good,"" he said",tench\nbad,0\n\n',
        'Question 1,,\nReviews, text, 2024\nlabel, text\n1, """Good,"" he said"\n0, "bad"\n',
    ],
)
def test_a_table_as_people_save_it(tmp_path, content):
    assert read(tmp_path, content) == (['"Good," he said', "bad"], [1, 0])


@pytest.mark.parametrize("content", [',text\n0,"a, b"\n1,"c\nd"\n', 'text\na, b\n"c\nd"\n'])
def test_a_csv_of_texts_alone(tmp_path, content):
    (tmp_path / "data.csv").write_text(content)
    assert read_table(tmp_path / "data.csv", CONFIG) == (["a, b", "c\nd"], None)


@pytest.mark.parametrize(
    ("names", "cells", "labels"),
    [
        ("1 2 3", "3 1.0 2", [2, 0, 1]),
        ("1 2 3", "0 1 2", [0, 1, 2]),
        ("-1 0 1", "1 -1 0", [2, 0, 1]),
        ("C C++ C#", "c++ C C#", [1, 0, 2]),
        ("😀 😢", "😢 😀", [1, 0]),
    ],
)
def test_classes_named_by_numbers_or_signs(tmp_path, names, cells, labels):
    config = SimpleNamespace(id2label=dict(enumerate(names.split())), num_labels=len(names.split()))
    (tmp_path / "data").write_text("text,label\n" + "".join(f"a,{cell}\n" for cell in cells.split()), "utf-8")
    assert read_table(tmp_path / "data", config).labels == labels


def test_linked_folders_are_followed_once_and_an_image_with_no_class_is_named(tmp_path, caplog):
    for name in ("images", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere/a.png").touch()
    (tmp_path / "images/Tench").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "images/loop").symlink_to(tmp_path / "images")
    assert read_images(tmp_path / "images", CONFIG).labels == [1]
    (tmp_path / "images/stray.png").touch()
    assert read_images(tmp_path / "images", CONFIG).labels is None and "stray.png" in caplog.text


@pytest.mark.parametrize(
    ("rows", "texts"), [('"a\nb"\t1\nc\t0\n', ["a\nb", "c"]), ('"a\t1\nb"\t0\n', ['"a', 'b"'])]
)
def test_between_tabs_quotes_may_hold_a_line_break_but_no_row(tmp_path, rows, texts):
    assert read(tmp_path, "text\tlabel\n" + rows) == (texts, [1, 0])


def test_pairs_keep_their_order_and_labels_are_optional(tmp_path):
    assert read(tmp_path, "hypothesis\tpremise\nb\ta\n") == ([("a", "b")], None)


@given(
    st.lists(st.text('ab ,;"é', min_size=1).map(str.strip).filter(bool), min_size=1), st.sampled_from(",;\t")
)
def test_whatever_csv_writes_is_read_back(tmp_path, texts, separator):
    with (tmp_path / "data").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("text", "label"), *((text, 1) for text in texts)])
    assert read_table(tmp_path / "data", CONFIG).examples == texts


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("good\t1\n", "no header"),
        ('label,text\n1,"good\n0,bad\n', "line 2: .*check the row's quotes"),
        ("text,label\n,1\n", "line 2: a text is empty"),
        ("text\tlabel\n", "some rows"),
        ("text,label\nwell, then,1\n", "line 2: there are 3 fields"),
        ("text\tlabel\n\na\t-1\n", "line 3: the label '-1'"),
        ("text\tlabel\na\t2\n", "below 2"),
        ("text\tlabel\na\t0.5\n", "'0.5'"),
    ],
)
def test_a_bad_table(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize(("name", "labels"), [("001_tench.JPG", [1]), ("001_holiday.jpg", None)])
def test_a_number_labels_an_image_only_with_its_classs_name(tmp_path, name, labels):
    (tmp_path / name).touch()
    assert read_images(tmp_path, CONFIG).labels == labels
