import csv
import gzip
import io
import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from twinyoke.io import matrix_files
from twinyoke.io.matrix_files import read_matrix
from twinyoke.io.table_layout import TableOptions

SMALL = [[4.5, -2.0], [-2.0, 3.25]]
PLAIN = [[3.5, 1], [7, 7.5], [2, 4]]


@pytest.fixture
def read(tmp_path):
    def read(text, height=None, *, gaps=False, skipped=None, **options):
        (tmp_path / "a.csv").write_bytes(text.encode())
        options = TableOptions(**options)
        return read_matrix(tmp_path / "a.csv", height, gaps=gaps, options=options, skipped=skipped).tolist()

    return read


@pytest.mark.parametrize(
    "text",
    [
        "4.5,-2\r\n-2,3.25",
        "4,5;-2\n-2;3,25\n",
        "4,5 -2\n-2 3,25\n",
        "4.5\t-2\t\n\n\t\t\n-2\t3.25\t\n",
        "  4.5   -2\n -2 \t 3.25  \n",
        "4.5,\t-2\n-2,\t3.25\n",
        '"4.5", "-2"\n"-2" , "3.25" \n',
        '"4,5",-2\n-2,"3,25"\n',
        "Stiffness, run 3, 2024\n\nx,y\n4.5,-2\n-2,3.25\n",
        '"Best" run\nx,y\n4.5,-2\n-2,3.25\n',
        "sep=;\n4.5;-2\n-2;3.25\n",
        ",0,1\n0,4.5,-2\n1,-2,3.25\n",
        "name,x,y\nx,4.5,-2\ny,-2,3.25\n",
        ",4.5,-2\n,-2,3.25\n",
        "i,j\n4.5,-2\n-2,3.25\n",
        ",i,j\ni,4.5,-2\nj,-2,3.25\n",
        ",400.5,401\nx,4.5,-2\ny,-2,3.25\n",
        ",A,A\n,1,2\n0,4.5,-2\n1,-2,3.25\n",
        "Unnamed: 0,a,b\n0,4.5,-2\n1,-2,3.25\n",
        "Title,,\nx,4.5,-2\ny,-2,3.25\n",
        "a,b,c\n4.5,-2,\n-2,3.25,\n",
        '"V1" "V2"\n"1" 4.5 -2\n"2" -2 3.25\n',
        '"400","402"\n4.5,-2\n-2,3.25\n',
        "0.45D+01 -2\n-2.d0 3.25\n",
        "4.5+0i,-2\n-2+0i,(3.25+0j)\n",
        "# a comment\n4.5E0|\N{MINUS SIGN}2\n-2|+3.25\n",
        '# a, "comment\n4.5,-2\n#1.5,2\n# 1,2\n-2,3.25\n',
        "n,a,b\n#1,4.5,-2\n#2,-2,3.25\n",
        "key: value\n" * 100 + "a,b\n4.5,-2\n-2,3.25\n",
    ],
)
@pytest.mark.parametrize("height", [None, "square"])
def test_tables_as_people_save_them(read, text, height):
    assert read(text, height) == SMALL


@pytest.mark.parametrize("header", ["", "x,y,kind\n"])
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(
    "labels",
    [
        ("Iris-setosa", "Iris-setosa", "Iris-virginica"),
        ("NA", "US", "DE"),
        ("US", "NA", "NA"),
        ("Nan", "Ann", "Bob"),
        ("1_1", "1_2", "2_1"),
        ('"a\nb"', "c", '"d\n\n#e, 1"'),
        ('"a;b"', '"c|d"', '"e,f"'),
        ("2020-01-01", "2020-01-02", "2020-01-03"),
        ("Room 1", "Room 2", '5" pipe'),
    ],
)
def test_a_column_of_text_may_stand_anywhere(read, header, place, labels):
    rows = [
        [*map(str, row[:place]), label, *map(str, row[place:])]
        for row, label in zip(PLAIN, labels, strict=True)
    ]
    assert read(header + "\n".join(map(",".join, rows))) == PLAIN


ROWS = "a,3.5,1\nb,7,7.5\nc,2,4\n"
YEARS = "A,1,5,2,8\nB,3,4,9,7\n"


@pytest.mark.parametrize(
    ("text", "readings"),
    [
        (
            "item,x,y\n#2 pencil,3.5,1\n#10 envelope,7,7.5\npen,2,4\n",
            {"--no-comments": PLAIN, "--comments": PLAIN[2:]},
        ),
        ("item,x,y\n#2 pencil,3.5,1\n#10 envelope,7,7.5\n", {"--no-comments": PLAIN[:2]}),
        ("3.5,1\n#2,5\n7,7.5\n2,4\n", {"--comments": PLAIN}),
        (
            "Country,2000,2005,2010,2019\n" + YEARS,
            {
                "--header": [[1, 5, 2, 8], [3, 4, 9, 7]],
                "--no-header": [[2000, 2005, 2010, 2019], [1, 5, 2, 8], [3, 4, 9, 7]],
            },
        ),
        ("name,2021,2020\n" + ROWS, {"--header": PLAIN, "--no-header": [[2021, 2020], *PLAIN]}),
        ("GDP, by land, in USD\nland,2020,2021\n" + ROWS, {"--header": PLAIN}),
        ("GDP, by land\nland,2020,2021\n" + ROWS, {"--header": PLAIN}),
        ("Spectra\n400.5,450\n3.5,1\n7,7.5\n2,4\n", {"--header": PLAIN}),
        ("gene,24,6\na,0.5,1.5\n", {"--header": [[0.5, 1.5]], "--no-header": [[24, 6], [0.5, 1.5]]}),
        ("0,1\n3.5,1\n7,7.5\n2,4\n", {"--header": PLAIN, "--no-header": [[0, 1], *PLAIN]}),
        ("Land,00,05,19\nA,7,2,9\n", {"--header": [[7, 2, 9]]}),
        ("x,2020\n3.5,1\n7,7.5\n2,4\n", {"--header": PLAIN}),
        ("10,20,30\n5,90,2\n", {"--header": [[5, 90, 2]], "--no-header": [[10, 20, 30], [5, 90, 2]]}),
        ("id,a\n1,5\n2,3\n3,9\n", {"--index": [[5], [3], [9]], "--no-index": [[1, 5], [2, 3], [3, 9]]}),
        ("1,3.5,1\n2,7,7.5\n3,2,4\n", {"--index": PLAIN}),
        ("PatientID,x,y\n907,3.5,1\n12,7,7.5\n55,2,4\n", {"--index": PLAIN}),
        ("x,user_id,y\n3.5,9,1\n7,4,7.5\n2,6,4\n", {"--skip-column 2": PLAIN}),
        ("n,x,y\nA1,3.5,1\n17,7,7.5\nB,2,4\n", {"--index": PLAIN}),
        ("x,w,y\n3.5,4 kg,1\n7,5 kg,7.5\n2,1 kg,4\n", {"--skip-column 2": PLAIN}),
        ("x,w,y\n3.5,4%,1\n7,5%,7.5\n2,1%,4\n", {"--skip-column 2": PLAIN}),
        ("n,x,y\n" + ROWS + "TOTAL,12,13\n", {"--skip-totals": PLAIN, "--keep-totals": [*PLAIN, [12, 13]]}),
        ("n,x,y\n" + ROWS + "Gesamt,12.5,12.5\n", {"--skip-totals": PLAIN}),
        ("n,x,y\nSubtotal,1,1\n" + ROWS, {"--skip-totals": PLAIN}),
        (
            "x,y,Sum\n1,2,3\n3,5,8\n",
            {"--skip-totals": [[1, 2], [3, 5]], "--keep-totals": [[1, 2, 3], [3, 5, 8]]},
        ),
        ("n,x,y\n" + ROWS + "Source: me\n", {"--skip-line 5": PLAIN}),
        (
            "x;y\n870;2\n4.000;0\n",
            {"--decimal comma": [[870, 2], [4000, 0]], "--decimal point": [[870, 2], [4, 0]]},
        ),
        ("x;y\n1.250;4.000\n", {"--decimal comma": [[1250, 4000]], "--decimal point": [[1.25, 4]]}),
        ("x\ty\n1,250\t4\n", {"--decimal comma": [[1.25, 4]], "--decimal point": [[1250, 4]]}),
        ("x;y\n1.250;4,5\n", {"--decimal comma": [[1250, 4.5]]}),
        ("x;y\n1.250.000;4\n", {"--decimal comma": [[1250000, 4]]}),
        (
            "load\n7,5\n-2,25\n",
            {"--decimal comma": [[7.5], [-2.25]], "--separator comma": [[7, 5], [-2, 25]]},
        ),
        ("7\n1.002,25\n3,5\n", {"--decimal comma": [[7], [1002.25], [3.5]]}),
        (
            "x,1,2,tag;3\ny,7,5,tag;4\n",
            {"--separator comma": [[1, 2], [7, 5]], "--separator semicolon": [[3], [4]]},
        ),
    ],
)
def test_an_ambiguous_table_stops_and_the_option_that_it_names_settles_it(read, text, readings):
    with pytest.raises(ValueError) as raised:
        read(text)
    for option, expected in readings.items():
        assert option in str(raised.value)
        name, _, value = option[2:].replace("keep", "no-skip").partition(" ")
        value = {"skip-line": lambda n: [int(n)], "skip-column": lambda n: [n]}.get(name, str)(value)
        field = name.removeprefix("no-").replace("-", "_")
        assert read(text, **{field: value or not name.startswith("no-")}) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x,y\n7,5\n2,25\n", [[7, 5], [2, 25]]),
        ("x;y\n1.250;4\n0.125;1\n", [[1.25, 4], [0.125, 1]]),
        ("x,y\n1.250,4\n", [[1.25, 4]]),
        ("x\ty\n1.250\t4.000\n", [[1.25, 4]]),
        ("x;y\n1.250,5;4.000\n", [[1250.5, 4000]]),
        ("x;y\n1 250;4'000.5\n", [[1250, 4000.5]]),
        ("1,2,3\n4,5,6\n7,8,10\n", [[1, 2, 3], [4, 5, 6], [7, 8, 10]]),
        ("a,b\n0,1\n4.5,2\n", [[0, 1], [4.5, 2]]),
        ("1\n2\n3\n", [[1], [2], [3]]),
        ("n,born,died\na,1900,1980\nb,1850,1901\n", [[1900, 1980], [1850, 1901]]),
        ("a;b;c;1,5\nd;e;f;2,5\n", [[1.5], [2.5]]),
    ],
)
def test_a_plain_table_needs_no_option(read, text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x,y\nn/a,n/a\n3,4\n5,7\n", "line 2, value 1 ('x'): 'n/a' is not a number"),
        ("x\nNULL\n3\n5\n", "line 2, value 1 ('x'): 'NULL' is not a number"),
        ("x,y\n1,2\n3,4_0\n", "'4_0' is not a number"),
        ("x,y\n10%,20%\n3%,4%\n", "line 2, value 1 ('x'): '10%' is not a number"),
        ("x,y\n1,2x\nfoo,bar\n3,4\n5,7\n", "'2x' is not a number"),
        ('x,y,n\n1,2,"a\n3,4,b\n', "line 2: unexpected end of data; check the row's quotes"),
        ("1,2,3\n4,5\n6,7\n8,9\n", "line 1 has 3 values"),
        ("1.5;2\n4.5,5\n6.5,7\n8.5,9\n", "line 1 has 1 values"),
        ("n,a\nx,?\ny,2\nz,3\n", "line 2, value 2 ('a'): '?' is not a number"),
        ("n,x,y\n#2 pencil,3.5,x\npen,1,2\n", "line 2 ('#2 pencil') could be a comment"),
        ("# nothing\n", "no rows of numbers"),
        ("n,x,y\n" + ROWS * 3000 + "5,1,2\n", "such as '5' in line 9002"),
        ("n,x,y\n" + ROWS * 3000 + "d,1,2,3\n", "line 9002 has 4 values"),
        ("x;y\n" + "1.5;2\n" * 9000 + "1,000;2\n", "line 9002, value 1 ('x'): in '1,000'"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named_by_its_place(read, text, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        read(text)


def test_an_empty_corner_is_a_missing_value_unless_it_is_called_a_header(read):
    text = ",2,1\n2,5,3\n1,3,6\n"
    with pytest.raises(ValueError, match=r"line 1, value 1 is empty.*--header"):
        read(text, "square")
    assert read(text, "square", header=True) == [[5, 3], [3, 6]]


def test_the_expected_height_decides_about_a_header(read):
    assert read("0;1\n5;6\n", 2) == [[0, 1], [5, 6]] and read("0;1\n5;6\n", 1) == [[5, 6]]
    with pytest.raises(ValueError, match="--header"):
        read("7,8\n4.5,-2\n-2,3.25\n", "square")
    with pytest.raises(ValueError, match="--index"):
        read("7,4.5,-2\n8,-2,3.25\n", "square")


@pytest.mark.parametrize("upper", [False, True])
def test_a_triangle_longer_than_the_sample(read, upper):
    full = np.arange(1.0, 1 + 150**2).reshape(150, 150)
    rows = [[""] * i + list(row[i:]) if upper else row[: i + 1] for i, row in enumerate(full)]
    table = read("\n".join(",".join(map(str, row)) for row in rows), "square", gaps=True)
    np.testing.assert_array_equal(np.nan_to_num(table), np.triu(full) if upper else np.tril(full))


def test_a_row_of_many_columns(read):
    assert read(",".join(["1.5"] * 50_000)) == [[1.5] * 50_000]


def test_a_complex_number_far_down(read):
    assert read("x\n" + "1.5\n" * 3000 + "2+1i\n" + "3\n" * 3000)[2999:3002] == [[1.5], [2 + 1j], [3]]


def test_what_is_skipped_is_named(read, caplog):
    skipped = []
    assert read(
        "Title\nn,x,y,z\na,4,2,0\nSum,4,2,0\n", skipped=skipped, skip_totals=True, skip_column=["Z"]
    ) == [[4, 2]]
    parts = ["everything above line 3", "column 1 ('n')", "column 4 ('z')", "the total in line 4"]
    assert [part.split("a.csv: ")[1] for part in skipped] == parts and ", ".join(parts) in caplog.text


@pytest.mark.parametrize(
    "options", [{"decimal": "x"}, {"separator": ""}, {"skip_line": [9]}, {"skip_column": ["w"]}]
)
def test_an_option_that_fits_nothing(read, options):
    with pytest.raises(ValueError, match="--" + next(iter(options)).replace("_", "-")):
        read(ROWS, **options)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.MTX.GZ"])
def test_a_gzipped_file_whole_damaged_and_too_large(tmp_path, monkeypatch, name):
    text = ROWS if "csv" in name else "%%MatrixMarket matrix array real general\n3 2\n3.5\n7\n2\n1\n7.5\n4\n"
    (path := tmp_path / name).write_bytes(packed := gzip.compress(text.encode() + b"\n" * 2000))
    assert read_matrix(path).tolist() == PLAIN
    for damaged in (packed[:-9], packed[:12] + b"\xff" * 20, text.encode()):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="not a whole gzip file"):
            read_matrix(path)
    path.write_bytes(packed)
    monkeypatch.setattr(matrix_files, "MAX_DELIMITED_BYTES", 1000)
    with pytest.raises(ValueError, match="larger than the limit"):
        read_matrix(path)


def test_memory_stays_below_five_times_the_files_size(tmp_path):
    (path := tmp_path / "a.csv").write_text("a,b,c,d\n" + "1.25,-3.5,20.5,4.75\n" * 30_000)
    tracemalloc.start()
    try:
        assert read_matrix(path).shape == (30_000, 4)
        assert tracemalloc.get_traced_memory()[1] < 5 * path.stat().st_size
    finally:
        tracemalloc.stop()


@settings(max_examples=150, derandomize=True)
@given(
    table=st.integers(1, 4).flatmap(
        lambda n: st.lists(
            st.lists(st.floats(allow_nan=False), min_size=n, max_size=n), min_size=1, max_size=5
        )
    ),
    separator=st.sampled_from(",;\t| "),
    title=st.sampled_from(["", "\ufeff", "Results of run 3\n\n", "# made by hand\n"]),
    end=st.sampled_from(["\n", "\r\n", "\n\n"]),
    label=st.none() | st.text('ab ,;"\né', max_size=6).map("k{}".format),
    place=st.integers(0, 4),
    has_header=st.booleans(),
)
def test_a_saved_table_is_read_exactly_or_stops_at_an_option(
    read, table, separator, title, end, label, place, has_header
):
    rows = [[f"x{j}" for j in range(len(table[0]))]] * has_header + [list(map(repr, row)) for row in table]
    rows = [[*row[:place], label, *row[place:]] if label else row for row in rows]
    csv.writer(file := io.StringIO(), delimiter=separator, lineterminator=end).writerows(rows)
    try:
        assert read(title + file.getvalue()) == table
    except ValueError as error:
        assert "--" in str(error)
        settled = {"header": False, "skip_totals": False, "decimal": "point", "separator": separator}
        assert read(title + file.getvalue(), **settled, skip_line=[1] * ("3" in title)) == table


@settings(max_examples=300, derandomize=True)
@given(
    st.lists(
        st.sampled_from([*'012,,;\t |\n\n\n"#.-x', "1.5", "NA", "Total", "id", "2020", "1e999", "2j"]),
        max_size=25,
    ),
    st.sampled_from([None, "square", 2]),
    st.booleans(),
    st.sampled_from([None, True, False]),
)
def test_any_text_is_read_or_refused_with_a_message(read, pieces, height, gaps, flag):
    try:
        assert read("".join(pieces), height, gaps=gaps, header=flag, index=flag, skip_totals=flag)
    except ValueError as error:
        assert re.search(r"a\.csv(: (it|line|column)|, line| is empty)", str(error))
