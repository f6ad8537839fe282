"""A table of numbers as people save it: any common separator, with or without titles and labels."""

import csv
import logging
import math
import re
from collections.abc import Iterator
from typing import Literal

import numpy as np

from twinyoke.arrays import Array

from .table_layout import MISSING, Row, find_layout, is_number, number

log = logging.getLogger("twinyoke")

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")
_GROUPED = re.compile(r"(?:[+-]?(?:0|[1-9]\d{0,2}(?:\.\d{3})?) )*+")
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum|mean|average", re.IGNORECASE)
_COMMENT = re.compile(r"\s*#(?!\d*[,;]|N/A|[A-Z/0]+[!?])")


def parse_delimited(
    text: str,
    name: str = "the table",
    height: int | Literal["square"] | None = None,
    *,
    gaps: bool = False,
    header: bool | None = None,
    index: bool = False,
) -> Array:
    """Rows above the numbers are titles or a header. A first column of labels is dropped.

    `header` says whether a first row of numbers is a header; the expected `height` can decide that too.
    `index` says that the first column holds labels, even if numbers. With `gaps`, a missing value is NaN.
    """
    lines = [
        (place, line)
        for place, line in enumerate(text.replace("\N{MINUS SIGN}", "-").splitlines(), 1)
        if line.strip(' \t,;|"') and not _COMMENT.match(line)
    ]
    sample = [re.sub(r'"[^"]*"', "", line) for _, line in lines[-9:]]
    separator = next(
        (mark for mark in "\t;|," if 2 * sum(mark in line for line in sample) > len(sample)), " "
    )

    def split(place: int, line: str) -> Row:
        source = line.strip() if separator == " " else line
        try:
            cells = next(csv.reader([source], delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise ValueError(f"line {place}: {error}") from None
        cells, written = [cell.strip() for cell in cells], len(cells)
        while len(cells) > 1 and not cells[-1]:
            cells.pop()
        return Row(place, line, cells, written)

    start, names, labelled, doubts = find_layout(
        lambda i: split(*lines[i]), len(lines), header, index, sized=height is not None
    )
    top = split(*lines[start])
    first = top.cells
    rows, commas = [], _Commas()
    for line in lines[start:]:
        row = split(*line)
        if len(row.cells) != len(first) and not gaps:
            if (shorter := min(row, top, key=lambda row: len(row.cells))).written > len(shorter.cells):
                raise ValueError(f"{_place(shorter, len(shorter.cells), names)} is empty")
            raise ValueError(
                f"line {row.line} has {len(row.cells)} values, and line {lines[start][0]} has {len(first)}"
            )
        if labelled and not index and is_number(row.cells[0]) != is_number(first[0]):
            if not (top.cells[0] and row.cells[0]):
                raise ValueError(f"{_place(row if top.cells[0] else top, 0, names)} is empty")
            raise ValueError(
                f"the first column{_name_suffix(0, names)} mixes numbers and text, "
                f"as in lines {top.line} and {row.line}"
            )
        rows.append(_numbers(row, labelled, names, commas, gaps))
    commas.check()
    width = max(map(len, rows))
    expected = width if height == "square" else height
    if expected and len(rows) == expected + 1 and np.array_equal(rows[0], np.arange(width)):
        start, rows = start + 1, rows[1:]
    unused = range(width + labelled, min(len(names), top.written))
    doubts += [f"the column{_name_suffix(column, names)} is empty" for column in unused]
    if height != "square":
        doubts += _doubt_totals(split(*lines[-1]), names)
        doubts += _doubt_decimal_commas(lines[start:], names)
    if separator in ";\t" and commas.points:
        doubts += _doubt_thousands_points(split(*line).cells[labelled:] for line in lines[start:])
    for doubt in doubts:
        log.warning("twinyoke: %s: %s", name, doubt)
    skipped = [f"everything above line {lines[start][0]}"] if start else []
    if labelled:
        skipped.append(f"the first column{_name_suffix(0, names)}")
    if skipped:
        log.warning("twinyoke: %s: skipped %s, as labels", name, " and ".join(skipped))
    table = np.full((len(rows), width), math.nan, np.result_type(*{values.dtype for values in rows}))
    for into, values in zip(table, rows, strict=True):
        into[: len(values)] = values
    return table


def _name_suffix(column: int, names: list[str]) -> str:
    return f" ({names[column][:40]!r})" if column < len(names) and names[column] else ""


def _place(row: Row, column: int, names: list[str]) -> str:
    return f"line {row.line}, value {column + 1}{_name_suffix(column, names)}"


def _doubt_totals(last: Row, names: list[str]) -> list[str]:
    places = {f"line {last.line}": last.cells[0], "the last column": names[-1] if len(names) > 2 else ""}
    return [
        f"{place} ({label!r}) is read as data; delete it if it sums up the others"
        for place, label in places.items()
        if _TOTAL.fullmatch(label)
    ]


def _doubt_decimal_commas(lines: list[tuple[int, str]], names: list[str]) -> list[str]:
    """A spreadsheet does not quote the decimal commas of a single column, so it looks like two columns."""
    if sum(map(bool, names)) > 1 or not all(re.fullmatch(r"-?\d+,\d+", line) for _, line in lines):
        return []
    return [f"line {lines[0][0]}, {lines[0][1]!r} is read as two values; if it is one, write a decimal point"]


def _doubt_thousands_points(rows: Iterator[list[str]]) -> list[str]:
    """Points may separate thousands if three digits follow each, and the other numbers are below 1,000."""
    example, has_whole = "", False
    for cells in rows:
        if not _GROUPED.fullmatch(" ".join([*cells, ""])):
            return []
        example = example or next((cell for cell in cells if "." in cell), "")
        has_whole = has_whole or any("." not in cell for cell in cells)
    doubt = f"the point in {example!r} is read as a decimal mark; remove it if it separates thousands"
    return [doubt] if example and has_whole else []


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


def _numbers(row: Row, labels: int, names: list[str], commas: _Commas, gaps: bool) -> Array:
    joined = "".join(cells := row.cells[labels:])
    commas.points |= "." in joined
    if "," in joined:
        marked = [cell for cell in cells if "," in cell]
        commas.example = commas.example or f"line {row.line}, {marked[0]!r}"
        commas.surely_decimal |= not all(map(_THOUSANDS.fullmatch, marked))
        cells = [cell.replace(",", ".") for cell in cells]
    try:
        return np.array(list(map(number if "_" in joined else float, cells)))
    except ValueError:
        values = []
        for column, cell in enumerate(cells, labels):
            try:
                values.append(math.nan if gaps and MISSING.fullmatch(cell) else number(cell))
            except ValueError:
                fault = f": {row.cells[column][:40]!r} is not a number" if cell else " is empty"
                raise ValueError(_place(row, column, names) + fault) from None
        return np.array(values)
