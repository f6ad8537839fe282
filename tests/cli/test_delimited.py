import pytest

from twinyoke.cli.delimited import parse_delimited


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
