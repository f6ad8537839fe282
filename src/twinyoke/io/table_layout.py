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
    """The number of cells, counting empty ones at the end, which `cells` leaves out."""

    @property
    def numbers(self) -> int:
        return sum(map(is_number, self.cells))

    @property
    def quotes_first_only(self) -> bool:
        """Whether only the first cell is quoted, which is how R writes a row's label."""
        return self.text.startswith('"') and not self.text.rstrip().endswith('"')


class TableLayout(NamedTuple):
    start: int
    """The first row of data."""
    names: list[str]
    """The columns' names, if there is a header."""
    labelled: bool
    """Whether the first column holds labels."""
    doubts: list[str]
    """Warnings about what may have been guessed wrongly."""


def number(cell: str) -> float | complex:
    if "_" in cell:
        raise ValueError("Python would take the label 1_2 for 12")
    cell = _OTHER_SPELLINGS.sub(lambda found: "j" if found["imaginary"] else "e", cell)
    # `complex` would take the label j for 1j, and an accountant's negative (1.5) for 1.5.
    return complex(cell) if "j" in cell.lower() and cell.lower().strip("+-") != "j" else float(cell)


def is_number(cell: str) -> bool:
    """Also true of "1,000" and "(4)": a cell that is meant as a number must not be skipped as a label."""
    try:
        number(cell.replace(",", "").strip("()"))
    except ValueError:
        return False
    return True


def _is_whole(cell: str) -> bool:
    return cell.lstrip("-").isdecimal()


def find_layout(
    row: Callable[[int], Row], count: int, header: bool | None, index: bool, *, sized: bool
) -> TableLayout:
    """`row(i)` gives each of `count` rows. `sized` says that the caller knows the height to expect."""
    start = _first_data(row, count, header, sized)
    above, doubts = row(start - 1).cells if start else [], []
    if (
        start < count
        and header is not False
        and len(above) < len(row(start).cells) - row(start).quotes_first_only
    ):
        below = row(start + 1) if start + 1 < count and not sized else None
        if header or (below and _is_surely_header(row(start), below)):
            if not header:
                doubts.append(f"line {row(start).line} is taken as a header; pass --no-header if it is data")
            start, above = start + 1, row(start).cells
        elif below and _may_be_header(row(start), below):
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
    return TableLayout(start, [""] * lacking + above if lacking <= labelled else [], labelled, doubts)


def _first_data(row: Callable[[int], Row], count: int, header: bool | None, sized: bool) -> int:
    """The first row of data. Damaged rows count as data, so that they are reported, not skipped as titles."""
    lower_half = [sampled for i in range(count // 2, count, 1 + count // 32) if (sampled := row(i)).numbers]
    usual = max((sampled.cells for sampled in reversed(lower_half)), key=len, default=[""])

    def is_header(i: int) -> bool:
        """Whether this is a header of numbers, told by the empty cell above the column of labels."""
        cells, above = row(i).cells, row(i - 1).cells if i else []
        if cells[0] or header is False or not usual[0] or (len(above) == len(cells) and above[0]):
            return False
        return (
            bool(header) or sized or all(map(_is_whole, filter(is_number, cells))) or not is_number(usual[0])
        )

    def is_data(i: int) -> bool:
        candidate = row(i)
        return (
            bool(candidate.numbers)
            and len(candidate.cells) in (candidate.numbers, len(usual))
            and not is_header(i)
        )

    start = sure = next(filter(is_data, range(count)), count)
    for i in reversed(range(sure if sure < count else 0)):
        candidate = row(i)
        if candidate.written != row(sure).written or (candidate.numbers and is_header(i)):
            break
        if candidate.numbers or any(cell and MISSING.fullmatch(cell) for cell in candidate.cells):
            start = i
        elif len(candidate.cells) > 1:  # A single cell is the label of a row with no values, not a header.
            return i + 1 if len(candidate.cells) >= len(row(sure).cells) else start
    return start


def _is_surely_header(first: Row, below: Row) -> bool:
    """Whether a row of numbers is a header: R quotes it, and pandas writes 0, 1, ... above its floats."""
    if first.text.count('"') == 2 * len(first.cells) and '"' not in below.text:
        return not any("," in cell for cell in first.cells)  # A decimal comma needs its quotes.
    counts = len(first.cells) > 1 and first.cells == [str(i) for i in range(len(first.cells))]
    return counts and not any(map(_is_whole, below.cells))


def _may_be_header(first: Row, below: Row) -> bool:
    """Whether a row could be years or wavelengths: rising evenly, or rising integers above fractions."""
    cells = first.cells[not is_number(first.cells[0]) :]
    try:
        steps = [b - a for a, b in itertools.pairwise(map(float, cells))]
    except ValueError:
        return False
    is_even = bool(steps) and max(steps) - min(steps) < 1e-6 * steps[0] and (len(steps) > 1 or steps[0] == 1)
    stands_out = all(map(_is_whole, cells)) and not all(map(_is_whole, below.cells[-len(cells) :]))
    return is_even or (stands_out and min(steps, default=1) > 0)


def _has_labels(header: list[str], first: Row) -> bool:
    """Labels may be numbers. Then pandas leaves the header's first cell empty; R omits it and quotes them."""
    cells = first.cells
    if not is_number(cells[0]):
        return first.written > 1 and not (cells[0] and MISSING.fullmatch(cells[0]))
    if len(header) == len(cells):
        return len(cells) > 1 and header[0] in ("", "Unnamed: 0")
    return 0 < len(header) == len(cells) - 1 and first.quotes_first_only
