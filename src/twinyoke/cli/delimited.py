"""A table of numbers as people save it: any common separator, with or without titles and labels."""

import csv
import logging
import math
import re
from typing import Literal, NamedTuple

import numpy as np

from twinyoke.devices.blas import Array

log = logging.getLogger("twinyoke")

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")
_MISSING = re.compile(r"|NA|N/A|#N/A|#[A-Z/0]+[!?]")
"""What R and spreadsheets write where there is no value."""
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")
_OTHER_SPELLINGS = re.compile(r"(?<=[\d.])(?:[dD](?=[+-]?\d)|(?P<imaginary>i)$)")
"""Fortran's exponent, and the imaginary unit of R and MATLAB."""


class _Row(NamedTuple):
    line: int
    cells: list[str]
    written: int = 0
    """How many cells it has with the empty ones at its end."""


def parse_delimited(
    text: str,
    name: str = "the table",
    height: int | Literal["square"] | None = None,
    *,
    gaps: bool = False,
    header: bool | None = None,
) -> Array:
    """Rows above the numbers are titles or a header. A first column of labels is dropped.

    `header` says whether a first row of numbers is one, and the `height` expected can tell too. With `gaps`,
    a missing value is NaN.
    """
    lines = [
        (number, line)
        for number, line in enumerate(text.replace("\N{MINUS SIGN}", "-").splitlines(), 1)
        if line.strip(' \t,;|"') and not _COMMENT.match(line)
    ]
    sample = [line for _, line in lines[-9:]]
    separator = next((own for own in "\t;|," if 2 * sum(own in line for line in sample) > len(sample)), " ")

    def split(number: int, line: str) -> _Row:
        try:
            cells = next(
                csv.reader(
                    [line.strip() if separator == " " else line], delimiter=separator, skipinitialspace=True
                )
            )
        except csv.Error as error:
            raise ValueError(f"line {number}: {error}") from None
        cells, written = [cell.strip() for cell in cells], len(cells)
        while cells and not cells[-1]:
            cells.pop()
        return _Row(number, cells, written)

    last = split(*lines[-1]).cells if lines else []
    start, names = 0, list[str]()
    while start < len(lines) and not _is_data(cells := split(*lines[start]).cells, names, last, header):
        start, names = start + 1, cells
    if header and start < len(lines) and not _is_named(names, last):
        start, names = start + 1, cells
    if start == len(lines):
        raise ValueError("it holds no rows of numbers")
    top = split(*lines[start])
    first, has_names = top.cells, _is_named(names, last)
    labelled = _has_labels(names, first, lines[start][1])
    names = [""] * (labelled and len(names) < len(first)) + names if has_names else []

    rows, commas = [], _Commas()
    for line in lines[start:]:
        row = split(*line)
        if len(row.cells) != len(first) and not gaps:
            if (shorter := min(row, top, key=lambda own: len(own.cells))).written > len(shorter.cells):
                raise ValueError(f"{_place(shorter, len(shorter.cells), names)} is empty")
            raise ValueError(
                f"line {row.line} has {len(row.cells)} values, and line {lines[start][0]} has {len(first)}"
            )
        if labelled and _is_number(row.cells[0]) != _is_number(first[0]):
            if blank := [own for own in (top, row) if not own.cells[0]]:
                raise ValueError(f"{_place(blank[0], 0, names)} is empty")
            raise ValueError(
                f"the first column{_called(0, names)} mixes numbers and text, "
                f"as in lines {top.line} and {row.line}"
            )
        rows.append(_numbers(row, labelled, names, commas, gaps))
    commas.check()
    width = max(map(len, rows))
    expected = width if height == "square" else height
    if expected and len(rows) == expected + 1 and np.array_equal(rows[0], np.arange(width)):
        start, rows = start + 1, rows[1:]
    elif not (expected or has_names or header is not None) and _counts_up(first[labelled:]) and rows[1:]:
        # pandas numbers the columns from 0, and writes any float with a point.
        if rows[0][0] == 0 and commas.points:
            start, rows = start + 1, rows[1:]
        else:
            log.warning(
                "twinyoke: %s: line %d counts up and is read as data; pass --header if it names the columns",
                name, top.line,
            )  # fmt: skip
    skipped = [f"everything above line {lines[start][0]}"] * (start > 0) + [
        f"the first column{_called(0, names)}"
    ] * labelled
    if skipped:
        log.warning("twinyoke: %s: skipped %s, as labels", name, " and ".join(skipped))
    table = np.full((len(rows), width), math.nan, np.result_type(*{own.dtype for own in rows}))
    for into, own in zip(table, rows, strict=True):
        into[: len(own)] = own
    return table


def _is_named(above: list[str], last: list[str]) -> bool:
    """Whether the row above the data is a header, and not a title. R leaves out the labels' name."""
    return len(above) >= len(last) or 1 < len(above) == len(last) - 1


def _counts_up(cells: list[str]) -> bool:
    numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 10]
    return len(numbers) > 1 and numbers == list(range(numbers[0], numbers[0] + len(cells)))


def _called(column: int, names: list[str]) -> str:
    return f" ({names[column][:40]!r})" if column < len(names) and names[column] else ""


def _place(row: _Row, column: int, names: list[str]) -> str:
    return f"line {row.line}, value {column + 1}{_called(column, names)}"


def _has_labels(header: list[str], first: list[str], line: str) -> bool:
    """Above labels that are numbers, pandas leaves the corner empty. R leaves it out, and quotes them."""
    if len(first) < 2:
        return False
    if not _is_number(first[0]):
        return not (first[0] and _MISSING.fullmatch(first[0]))
    if len(header) == len(first):
        return not header[0]
    return len(header) == len(first) - 1 and line.startswith('"') and not line.rstrip().endswith('"')


def _number(cell: str) -> float | complex:
    cell = _OTHER_SPELLINGS.sub(lambda found: "j" if found["imaginary"] else "e", cell)
    # `complex` would take the label j for 1j, and an accountant's negative (1.5) for 1.5.
    return complex(cell) if "j" in cell.lower() and cell.lower().strip("+-") != "j" else float(cell)


def _is_number(cell: str) -> bool:
    """Or what is meant as one, and so no label."""
    try:
        _number(cell.replace(",", "").strip("()"))
    except ValueError:
        return False
    return True


def _is_data(cells: list[str], above: list[str], last: list[str], header: bool | None) -> bool:
    """A damaged row counts too, so that it is reported and not skipped as a title."""
    numbers = sum(map(_is_number, cells))
    if not numbers:
        return False
    if not cells[0]:  # A header of whole numbers over labels, unless every row starts with an empty column.
        is_header = all(cell.isdecimal() for cell in cells if _is_number(cell)) and len(above) != len(cells)
        return header is False or not is_header or not last[0]
    return numbers == len(cells) or len(cells) == len(last)


class _Commas:
    """A comma inside a number is a decimal mark, provided that the file rules out separating thousands."""

    def __init__(self) -> None:
        self.example = ""
        self.surely_decimal = self.points = False

    def check(self) -> None:
        if self.example and (self.points or not self.surely_decimal):
            raise ValueError(
                f"{self.example}: the comma could be a decimal mark or separate thousands; "
                "save the numbers with decimal points and no separators"
            )


def _numbers(row: _Row, labels: int, names: list[str], commas: _Commas, gaps: bool) -> Array:
    joined = "".join(cells := row.cells[labels:])
    commas.points |= "." in joined
    if "," in joined:
        marked = [cell for cell in cells if "," in cell]
        commas.example = commas.example or f"line {row.line}, {marked[0]!r}"
        commas.surely_decimal |= not all(map(_THOUSANDS.fullmatch, marked))
        cells = [cell.replace(",", ".") for cell in cells]
    try:
        return np.array(list(map(float, cells)))
    except ValueError:
        values = []
        for column, cell in enumerate(cells, labels):
            try:
                values.append(math.nan if gaps and _MISSING.fullmatch(cell) else _number(cell))
            except ValueError:
                fault = f": {row.cells[column][:40]!r} is not a number" if cell else " is empty"
                raise ValueError(_place(row, column, names) + fault) from None
        return np.array(values)
