"""Where a table's numbers begin: which rows are titles or a header, and whether it has labels."""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

MISSING = re.compile(r"|NA|N/A|n/a|NULL|null|#N/A|#[A-Z/0]+[!?]")
"""What R, databases and spreadsheets write where there is no value."""
_OTHER_SPELLINGS = re.compile(r"(?<=[\d.])(?:[dD](?=[+-]?\d)|(?P<imaginary>i)$)")
"""Fortran's exponent, and the imaginary unit of R and MATLAB."""


class Row(NamedTuple):
    line: int
    text: str
    cells: list[str]
    written: int
    """How many cells it has with the empty ones at its end."""

    @property
    def numbers(self) -> int:
        return sum(map(is_number, self.cells))

    @property
    def quotes_first_only(self) -> bool:
        """As R writes a row with its label."""
        return self.text.startswith('"') and not self.text.rstrip().endswith('"')


class Layout(NamedTuple):
    start: int
    """The first row of data."""
    names: list[str]
    """Of the columns, if there is a header."""
    labelled: bool
    doubts: list[str]


def number(cell: str) -> float | complex:
    if "_" in cell:
        raise ValueError("Python would take the label 1_2 for 12")
    cell = _OTHER_SPELLINGS.sub(lambda found: "j" if found["imaginary"] else "e", cell)
    # `complex` would take the label j for 1j, and an accountant's negative (1.5) for 1.5.
    return complex(cell) if "j" in cell.lower() and cell.lower().strip("+-") != "j" else float(cell)


def is_number(cell: str) -> bool:
    """Or what is meant as one, and so no label."""
    try:
        number(cell.replace(",", "").strip("()"))
    except ValueError:
        return False
    return True


def _is_whole(cell: str) -> bool:
    return cell.lstrip("-").isdecimal()


def find_layout(
    row: Callable[[int], Row], count: int, header: bool | None, index: bool, *, sized: bool
) -> Layout:
    """Of `count` rows. If `sized`, the caller knows the height, and can settle doubts by that."""
    start = _first_data(row, count, header, sized)
    above, doubts = row(start - 1).cells if start else [], []
    if (
        start < count
        and header is not False
        and len(above) < len(row(start).cells) - row(start).quotes_first_only
    ):
        below = row(start + 1) if start + 1 < count and not sized else None
        if header or (below and _surely_names(row(start), below)):
            doubts += [f"line {row(start).line} is taken as a header; pass --no-header if it is data"] * (
                not header
            )
            start, above = start + 1, row(start).cells
        elif below and _may_name(row(start), below):
            doubts.append(f"line {row(start).line} is read as data; pass --header if it names the columns")
    if start == count:
        last = f"; line {row(count - 1).line} is {row(count - 1).text[:60]!r}" if count else ""
        raise ValueError(f"it holds no rows of numbers{last}")
    first = row(start)
    labelled, lacking = index or _has_labels(above, first), len(first.cells) - len(above)
    if not (labelled or sized) and len(first.cells) > 1 and count - start > 2:
        places = (start, start + 1, start + 2, count - 1)
        if [row(i).cells[0] for i in places] in ([str(i - start + base) for i in places] for base in (0, 1)):
            doubts.append("the first column counts up and is read as data; pass --index to skip it")
    return Layout(start, [""] * lacking + above if lacking <= labelled else [], labelled, doubts)


def _first_data(row: Callable[[int], Row], count: int, header: bool | None, sized: bool) -> int:
    """Damaged rows count too, so that they are reported and not skipped as titles."""
    lower = [own for i in range(count // 2, count, 1 + count // 32) if (own := row(i)).numbers]
    usual = max((own.cells for own in reversed(lower)), key=len, default=[""])

    def is_corner(i: int) -> bool:
        """Column names that are numbers, beside the empty cell above labels."""
        cells, above = row(i).cells, row(i - 1).cells if i else []
        if cells[0] or header is False or not usual[0] or (len(above) == len(cells) and above[0]):
            return False
        return (
            bool(header) or sized or all(map(_is_whole, filter(is_number, cells))) or not is_number(usual[0])
        )

    def is_data(i: int) -> bool:
        own = row(i)
        return bool(own.numbers) and len(own.cells) in (own.numbers, len(usual)) and not is_corner(i)

    start = sure = next(filter(is_data, range(count)), count)
    for i in reversed(range(sure if sure < count else 0)):
        own = row(i)
        if own.written != row(sure).written or (own.numbers and is_corner(i)):
            break
        if own.numbers or any(cell and MISSING.fullmatch(cell) for cell in own.cells):
            start = i
        elif len(own.cells) > 1:  # Between a header and the numbers, a label alone is a row with no values.
            return i + 1 if len(own.cells) >= len(row(sure).cells) else start
    return start


def _surely_names(first: Row, below: Row) -> bool:
    """R quotes names. pandas numbers the columns from 0, and writes no float as a whole number."""
    if first.text.count('"') == 2 * len(first.cells) and '"' not in below.text:
        return not any("," in cell for cell in first.cells)  # A decimal comma needs its quotes.
    counts = len(first.cells) > 1 and first.cells == [str(own) for own in range(len(first.cells))]
    return counts and not any(map(_is_whole, below.cells))


def _may_name(first: Row, below: Row) -> bool:
    """Years or wavelengths rise, evenly or as whole numbers above others."""
    cells = first.cells[not is_number(first.cells[0]) :]
    try:
        steps = [b - a for a, b in itertools.pairwise(map(float, cells))]
    except ValueError:
        return False
    is_even = bool(steps) and max(steps) - min(steps) < 1e-6 * steps[0] and (len(steps) > 1 or steps[0] == 1)
    stands_out = all(map(_is_whole, cells)) and not all(map(_is_whole, below.cells[-len(cells) :]))
    return is_even or (stands_out and min(steps, default=1) > 0)


def _has_labels(header: list[str], first: Row) -> bool:
    """Above labels that are numbers, pandas leaves the corner empty. R leaves it out, and quotes them."""
    cells = first.cells
    if not is_number(cells[0]):
        return first.written > 1 and not (cells[0] and MISSING.fullmatch(cells[0]))
    if len(header) == len(cells):
        return len(cells) > 1 and header[0] in ("", "Unnamed: 0")
    return 0 < len(header) == len(cells) - 1 and first.quotes_first_only
