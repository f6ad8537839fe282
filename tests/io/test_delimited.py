import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from twinyoke.io.delimited import parse_delimited

SMALL = [[4.5, -2.0], [-2.0, 3.25]]


@pytest.mark.parametrize("labels", [("1_1", "1_2"), ('"a;b"', '"c;d"'), ('"a|b"', '"c|d"')])
def test_labels_that_look_like_numbers_or_hold_a_separator(labels):
    assert parse_delimited("id,x,y\n{},1,2\n{},3,4\n".format(*labels)).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x,y\nn/a,n/a\n3,4\n5,7\n", "line 2, value 1 ('x'): 'n/a' is not a number"),
        ("x\nNULL\n3\n5\n", "line 2, value 1 ('x'): 'NULL' is not a number"),
        ("x,y\n1,2\n3,4_0\n", "'4_0' is not a number"),
        ("x,y\n10%,20%\n3%,4%\n", "no rows of numbers; line 3 is '3%,4%'"),
        ("# nothing\n", "no rows of numbers"),
    ],
)
def test_what_is_no_number_is_quoted(text, cause):
    with pytest.raises(ValueError) as raised:
        parse_delimited(text)
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("text", "last", "doubt"),
    [
        ("n,x,y\na,1,2\nb,3,5\nTotal,4,7\n", [4, 7], "line 4 ('Total') is read as data"),
        ("x,y,Sum\n1,2,3\n3,5,8\n", [3, 5, 8], "the last column ('Sum') is read as data"),
        ("load\n7,5\n-2,25\n", [-2, 25], "line 2, '7,5' is read as two values"),
        ("x;y\n870;2\n4.000;0\n", [4, 0], "the point in '4.000' is read as a decimal mark"),
    ],
)
def test_an_ambiguous_table_says_how_it_was_read(caplog, text, last, doubt):
    assert parse_delimited(text)[-1].tolist() == last and doubt in caplog.text


@pytest.mark.parametrize(
    "text", ["x,y\n7,5\n2,25\n", "x;y\n1.250;4.000\n", "x;y\n1.250;4\n0.125;1\n", "x,y\n1.250,4\n"]
)
def test_a_plain_table_raises_no_doubt(caplog, text):
    parse_delimited(text)
    assert "is read as" not in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "4.5,-2\r\n-2,3.25",
        "4,5;-2\n-2;3,25\n",
        "4.5\t-2\t\n\n\t\t\n-2\t3.25\t\n",
        "  4.5   -2\n -2   3.25  \n",
        '"4.5", "-2"\n"-2", "3.25"\n',
        '"4,5",-2\n-2,"3,25"\n',
        "Stiffness, run 3, 2024\n\nx,y\n4.5,-2\n-2,3.25\n",
        "sep=;\n4.5;-2\n-2;3.25\n",
        ",0,1\n0,4.5,-2\n1,-2,3.25\n",
        ",0.1,0.2\n0.1,4.5,-2\n0.2,-2,3.25\n",
        "name,x,y\nx,4.5,-2\ny,-2,3.25\n",
        ",4.5,-2\n,-2,3.25\n",
        "i,j\n4.5,-2\n-2,3.25\n",
        ",i,j\ni,4.5,-2\nj,-2,3.25\n",
        '"V1" "V2"\n"1" 4.5 -2\n"2" -2 3.25\n',
        "0,1\n4.5,-2\n-2,3.25\n",
        "0.45D+01 -2\n-2.d0 3.25\n",
        "4.5+0i,-2\n-2+0i,(3.25+0j)\n",
        "# a comment\n4.5E0|\N{MINUS SIGN}2\n-2|+3.25\n",
    ],
)
def test_tables_as_people_save_them(text):
    assert parse_delimited(text, height="square").tolist() == SMALL


def test_skipped_labels_are_named(caplog):
    parse_delimited("Title\n,x,y\nx,4,2\ny,2,9\n", "a.csv")
    assert "a.csv: skipped everything above line 3 and the first column" in caplog.text


def test_column_numbers_are_data_if_the_height_says_so():
    assert parse_delimited("0,1\n5,6\n", height=2).tolist() == [[0, 1], [5, 6]]
    assert parse_delimited("0,1\n5,6\n", height=1).tolist() == [[5, 6]]


@settings(max_examples=40)
@given(
    st.lists(st.floats(allow_nan=False), min_size=6, max_size=6),
    st.sampled_from(",;\t |"),
    st.sampled_from([2, 3, 6]),
)
def test_any_numbers_are_read_exactly(values, separator, rows):
    table = np.reshape(values, (rows, -1)).tolist()
    assert parse_delimited("\n".join(separator.join(map(repr, row)) for row in table)).tolist() == table


@pytest.mark.parametrize(
    ("text", "header", "rows", "warning"),
    [
        ("n,a,b\nx,1,1\n#2,4.5,2\n", None, 2, "('n')"),
        ("0,1\n4.5,2.0\n", None, 1, "pass --no-header"),
        ("0,1\n1,2.5\n4.5,2\n", None, 3, "pass --header"),
        ('"400","402"\n4.5,2\n', None, 1, "pass --no-header"),
        (",400.5,401\nx,4.5,2\n", None, 1, "above line 2"),
        (",A,A\n,1,2\n0,4.5,2\n", None, 1, "above line 3"),
        ("land,1990,2000\nx,4.5,2\n", None, 2, "pass --header"),
        ("GDP, by land\nland,2020,2021\nx,4.5,2\n", True, 1, "('land')"),
        ("Title,,\nx,4.5,2\n", None, 1, "above line 2"),
        ("#,a\n4.5,2\n", True, 1, "above line 2"),
        ("Unnamed: 0,a,b\n0,4.5,2\n", None, 1, "('Unnamed: 0')"),
        ("a,b,c\n4.5,2,\n", None, 1, "the column ('c') is empty"),
        ("0,1\n4.5,2\n", False, 2, ""),
        ("1,2\n4.5,2\n", None, 2, "pass --header"),
        ("land,2020,2021\nx,4.5,2\n", None, 2, "pass --header"),
        ("land,2020,2021\nx,4.5,2\n", True, 1, "('land')"),
        ("Spectra\n400,450\n4.5,2\n", True, 1, "above line 3"),
        ("a,b\n4.5,2\n", True, 1, "above line 2"),
        ("a,b\n0,1\n4.5,2\n", None, 2, "above line 2"),
    ],
)
def test_a_header_of_numbers(caplog, text, header, rows, warning):
    table = parse_delimited(text, header=header)
    assert table.shape == (rows, 2) and table[-1].tolist() == [4.5, 2] and warning in caplog.text


def test_a_column_that_numbers_the_rows(caplog):
    text = "id,a\n1,5\n2,3\n3,9\n"
    assert parse_delimited(text).shape == (3, 2) and "pass --index" in caplog.text
    assert parse_delimited(text, index=True).tolist() == [[5], [3], [9]]
    assert parse_delimited('"x"\n"1" 1.5\n"2" 3\n"3" 1\n', header=True).tolist() == [[1.5], [3], [1]]
