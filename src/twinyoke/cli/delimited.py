"""A table of numbers as people save it: any common separator, with or without titles and labels."""

import csv
import re
from typing import NamedTuple

import numpy as np

from twinyoke.devices.blas import Array

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")


class _Row(NamedTuple):
    line: int
    cells: list[str]


def parse_delimited(text: str) -> Array:
    """Rows above the numbers are titles or a header. A first column of labels is dropped."""
    lines = [
        (number, line)
        for number, line in enumerate(text.replace("\N{MINUS SIGN}", "-").splitlines(), 1)
        if line.strip(' \t,;|"') and not line.lstrip().startswith("#")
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
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        return _Row(number, cells)

    last = split(*lines[-1]).cells if lines else []
    start = next((i for i, line in enumerate(lines) if _is_data(split(*line).cells, last)), None)
    if start is None:
        raise ValueError("it holds no rows of numbers")
    first = split(*lines[start]).cells
    header = split(*lines[start - 1]).cells if start else []
    # Spreadsheets and pandas leave the corner above row labels empty, even if the labels are numbers.
    labelled = len(first) > 1 and (not _is_number(first[0]) or (len(header) == len(first) and not header[0]))

    rows, commas = [], _Commas()
    for line in lines[start:]:
        row = split(*line)
        if len(row.cells) != len(first):
            raise ValueError(
                f"line {row.line} has {len(row.cells)} values, and line {lines[start][0]} has {len(first)}"
            )
        if labelled and _is_number(row.cells[0]) != _is_number(first[0]):
            raise ValueError(
                f"the first column mixes numbers and text, as in lines {lines[start][0]} and {row.line}"
            )
        rows.append(_numbers(_Row(row.line, row.cells[labelled:]), commas))
    commas.check()
    return np.array(rows)


def _is_number(cell: str) -> bool:
    try:
        complex(cell.replace(",", ""))
    except ValueError:
        return False
    return True


def _is_data(cells: list[str], last: list[str]) -> bool:
    """A damaged row counts too, so that it is reported and not skipped as a title."""
    numbers = sum(map(_is_number, cells))
    if not numbers:
        return False
    if not cells[0]:  # A header of numbers over labels, unless every row starts with an empty column.
        return bool(last) and not last[0]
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


def _numbers(row: _Row, commas: _Commas) -> Array:
    cells, joined = row.cells, "".join(row.cells)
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
        for column, cell in enumerate(cells):
            try:
                values.append(complex(cell))
            except ValueError:
                raise ValueError(
                    f"line {row.line}, value {column + 1}: {row.cells[column][:40]!r} is not a number"
                ) from None
        return np.array(values)
