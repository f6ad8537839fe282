"""Where a table's numbers are, from its first rows: below which header, and in which columns.

Whatever could be read in two ways raises a ValueError that names the option for each.
"""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .cells import holds_only_numbers, is_number, is_text, number
from .rows import Row

Height = int | Literal["square"] | None
"""How many rows the caller expects, if it knows."""
TOTAL_WORDS = ("total", "sum", "mean", "average")
TOTAL = re.compile(rf"\s*+(?:grand |sub-?)?(?:{'|'.join(TOTAL_WORDS)})s?:?\s*+", re.IGNORECASE)
_ID = re.compile(r"(?i:#|(?:.*[\W_])?id|idx|index|no\.?|nr\.?|row|unnamed: \d+)|.*[a-z]I[dD]")
_HEADING = re.compile(r"name|id|label|sample|country|year|date|time", re.IGNORECASE)
_WITH_UNIT = re.compile(r"(?:[<>~₹]|[A-Z]{1,2}\$|USD|EUR|GBP|CHF)? ?[+-]?\d[\d,]*(?:\.\d+)? ?[^\d\s]{0,5}")


@dataclass(frozen=True)
class TableOptions:
    """What the user has said of a table. None leaves it to the file, which must then be plain."""

    header: bool | None = None
    index: bool | None = None
    comments: bool | None = None
    skip_totals: bool | None = None
    decimal: str | None = None
    separator: str | None = None
    skip_line: list[int] | None = None
    skip_column: list[str] | None = None


@dataclass
class Layout:
    start: int
    """The last line of the titles and the header, or 0."""
    names: list[str]
    """A name for every column; empty if it has none."""
    numeric: list[int]
    """The columns that are read."""
    text: list[int]
    """The columns that are skipped because they hold no number. Any other is skipped whatever it holds."""

    def column(self, j: int) -> str:
        return f"{j + 1} ({self.names[j][:40]!r})" if self.names[j] else str(j + 1)

    def skip_option(self, j: int) -> str:
        return f"--skip-column {j + 1}" if j else "--index"


def find_layout(rows: list[Row], lines: list[str], height: Height, options: TableOptions) -> Layout:
    """`rows` are the table's first, without comments. `lines` are the file's first, with their quotes."""
    if not (filled := [cells for _, cells in rows if any(map(is_number, cells))]):
        advice = "; if those that start with # are data, pass --no-comments" * ("#" in "".join(lines))
        raise ValueError(f"it holds no rows of numbers{advice}")
    width = max(map(len, filled[len(filled) // 2 :]))
    filled = [padded(cells, width) for cells in filled if not any(cells[width:])]
    numeric = [j for j in range(width) if _is_numeric([cells[j] for cells in filled], j)]
    table = [padded(cells, width) for _, cells in rows]
    top, names = _first_data(table, numeric, width)
    sources = ["".join(lines[line - 1 : line]) for line, _ in rows]
    # R leaves out the header's cell above the labels, and quotes the labels even if they are numbers.
    is_from_r = top and sources[top - 1].startswith('"') and re.fullmatch(r'"[^"]*"[^"]*', sources[top])
    if is_from_r and len(rows[top - 1][1]) == width - 1:
        names = ["", *rows[top - 1][1]]
    if top + 1 < len(rows) and options.header is not False:
        is_header = _is_written_as_header(table[top:], sources[top:], numeric, names, height)
        is_unclear = not (is_header or height) and _could_be_header(table[top:], numeric, bool(names))
        if is_unclear and options.header is None:
            raise ValueError(
                f"line {rows[top][0]} ({', '.join(table[top])[:60]}) could name the columns, or be data; "
                "pass --header or --no-header"
            )
        if is_header or is_unclear or (options.header and not names):
            top, names = top + 1, table[top]
    texts = sorted(set(range(width)) - set(numeric))
    layout = Layout(rows[top - 1][0] if top else 0, padded(names, width)[:width], numeric, texts)
    _drop_columns(layout, table[top:], height, options)
    return layout


def padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))


def _is_numeric(cells: list[str], column: int) -> bool:
    """A damaged column counts too, and one of values such as "4 kg", so that it is reported, not skipped."""
    texts = list(filter(is_text, cells))
    has_units = column > 0 and all(map(_WITH_UNIT.fullmatch, texts))
    return any(cells) and (has_units or sum(map(is_number, cells)) >= len(texts))


def _first_data(rows: list[list[str]], numeric: list[int], width: int) -> tuple[int, list[str]]:
    """The first row of data, and the header of words above it, if any. A damaged row is data, not a title."""
    top, names = None, list[str]()
    for i, cells in enumerate(rows):
        values = [cells[j] for j in numeric or [0]]
        has_text, has_number = any(map(is_text, values)), any(map(is_number, values))
        spans = bool(values[-1]) and not any(cells[width:])
        if spans and has_text and not has_number:
            top, names = i + 1, cells
        elif (spans and has_number) or (any(values) and not has_text) or holds_only_numbers(" ".join(cells)):
            top = i if top is None else top
            if values[-1] and (is_number(values[0]) or (has_number and not has_text)):
                break  # Words further down are a fault, not the header.
    return top or 0, names


def _is_written_as_header(
    rows: list[list[str]], sources: list[str], numeric: list[int], names: list[str], height: Height
) -> bool:
    """Whether the first row has numbers, but is marked as a header in the way of pandas or R."""
    values, counts = [rows[0][j] for j in numeric], list(map(str, range(len(rows[0]) + len(rows))))
    labels = [cells[0] for cells in rows[1:]]
    if not rows[0][0] and all(labels) and not any(names[:1]):
        # An empty corner is a missing value, unless it stands above words or above 0, 1, 2.
        are_names = (
            names or values[1:] == counts[: len(values) - 1] or (not height and "".join(values).isdecimal())
        )
        return 0 not in numeric or (labels == counts[: len(labels)] and bool(are_names))
    is_quoted = sources[0].count('"') == 2 * len(rows[0]) and '"' not in sources[1]
    return is_quoted and not names and "," not in "".join(values)  # A decimal comma needs its quotes.


def _is_whole(cell: str) -> bool:
    return cell.lstrip("-").isdecimal()


def _could_be_header(rows: list[list[str]], numeric: list[int], is_named: bool) -> bool:
    """Whether the first row is unlike the others, as years, doses or wavelengths are."""
    values = [rows[0][j] for j in numeric]
    labels = set(rows[0]) - {"", *values}
    if not is_named and any(map(_HEADING.fullmatch, labels)):
        return True
    if not values or len(set(values)) < len(values) or any(map(is_text, values)):
        return False
    table = np.array([[_roughly(cells[j]) for j in numeric] for cells in rows[:20]])
    first, rest, steps = table[0], table[1:], np.diff(table)
    are_years = (np.abs(table - 2000) <= 200).all(1) & (table % 1 == 0).all(1)
    if is_named:  # The words above may be a title.
        return bool(len(first) > 1 and are_years[0] and not are_years[1:].any())
    is_ordered, next_is_ordered = np.abs(np.sign(steps[:2]).sum(1)) == max(1, len(first) - 1)
    is_even = [len(row) > 1 and np.ptp(row) <= 1e-6 * abs(row[0]) for row in steps[:2]]
    is_apart = len(rest) > 1 and max(first.min() - rest.max(), rest.min() - first.max()) > 3 * np.ptp(rest)
    is_whole, has_fractions = all(map(_is_whole, values)), (rest % 1 != 0).mean() > 0.5
    return bool(
        (are_years[0] and not are_years.all())
        or (is_even[0] and not is_even[1])
        or (is_ordered and (is_apart or values == [str(j) for j in range(len(values))]))
        or (is_whole and has_fractions and (is_ordered or labels or values == ["0"]))
        or (is_whole and labels and len(first) > 2 and is_ordered and not next_is_ordered)
    )


def _roughly(cell: str) -> float:
    """A finite value, good enough to compare rows by."""
    try:
        return max(-1e300, min(1e300, number(cell, None).real))
    except ValueError:
        return 0.0


def _drop_columns(layout: Layout, rows: list[list[str]], height: Height, options: TableOptions) -> None:
    """Leaves out the columns that the options name, and stops at ids and totals that they do not cover."""
    names = [name.casefold() for name in layout.names]
    is_unnamed = names[0] in ("", "unnamed: 0") and any(names[1:])  # As pandas and R write their labels.
    dropped = {0} if options.index or (options.index is None and is_unnamed) else set()
    for name in options.skip_column or ():
        found = {j for j, given in enumerate(names) if given == name.strip().casefold()}
        if not (found := found or {j for j in range(len(names)) if name == str(j + 1)}):
            raise ValueError(f"it has no column {name!r} for --skip-column")
        dropped |= found
    kept = [j for j in layout.numeric if j not in dropped]
    for j in kept if len(kept) > 1 else ():
        # The last row may be a total, so it need not count on.
        column = [cells[j] for cells in rows[: max(3, len(rows) - 1)]] if j == layout.numeric[0] else []
        counts = (
            len(column) > 2 and all(map(_is_whole, column)) and (np.diff([*map(_roughly, column)]) == 1).all()
        )
        if (
            options.index is None
            and height != "square"
            and ((counts and not height) or _ID.fullmatch(layout.names[j]))
        ):
            raise ValueError(
                f"column {layout.column(j)} could number the rows, or be data; "
                f"pass {layout.skip_option(j)} to skip it, or --no-index to read it"
            )
        if TOTAL.fullmatch(names[j]) and is_total(f"column {layout.column(j)}", height, options):
            dropped.add(j)
    layout.numeric = [j for j in kept if j not in dropped]
    layout.text = [j for j in layout.text if j not in dropped]
    if not layout.numeric:
        raise ValueError("it has no column of numbers beside its labels")


def is_total(place: str, height: Height, options: TableOptions) -> bool:
    """Whether to skip a row or a column that looks like a total. In a square matrix it is a variable."""
    if options.skip_totals is None and height != "square":
        raise ValueError(f"{place} could sum up the others, or be data; pass --skip-totals or --keep-totals")
    return bool(options.skip_totals)
