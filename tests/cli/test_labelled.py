import csv
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinyoke.cli.labelled import read_images, read_table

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
    ],
)
def test_a_table_as_people_save_it(tmp_path, content):
    assert read(tmp_path, content) == (['"Good," he said', "bad"], [1, 0])


def test_pairs_keep_their_order_and_labels_are_optional(tmp_path):
    assert read(tmp_path, "hypothesis\tpremise\nb\ta\n") == ([("a", "b")], None)


@given(
    st.lists(st.text('ab ,;"é', min_size=1).map(str.strip).filter(bool), min_size=1), st.sampled_from(",;\t")
)
def test_whatever_csv_writes_is_read_back(tmp_path, texts, separator):
    with (tmp_path / "data").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("text", "label"), *((own, 1) for own in texts)])
    assert read_table(tmp_path / "data", CONFIG).examples == texts


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("good\t1\n", "no header"),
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
