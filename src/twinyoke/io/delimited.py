"""Read a table of numbers. Its first rows give the layout; all are then parsed in batches, and held to it."""

import csv
import io
import logging
import re
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, dropwhile
from pathlib import Path

from twinyoke.arrays import Array

from .cells import NumberParser, shown_decimal
from .rows import Row, stripped, table_rows
from .separators import SEPARATORS, find_separator
from .table_body import Body, is_marked, take
from .table_layout import Height, Layout, TableOptions, find_layout
from .text import checked_size, text_blocks

log = logging.getLogger("twinyoke")

_DECIMALS = {"point": ".", "comma": ","}


def read_delimited(
    path: Path,
    limit: int,
    height: Height,
    gaps: bool,
    options: TableOptions,
    skipped: list[str] | None = None,
) -> Array:
    """With `gaps`, a missing value is NaN. What is left out is logged, and described in `skipped`."""
    decimal = _chosen("--decimal", options.decimal, _DECIMALS)
    checked_size(path, limit)
    head = take(chain.from_iterable(_lines(path, limit, options)), 1 << 16, len)
    separator = _chosen("--separator", options.separator, SEPARATORS) or find_separator(
        "".join(head), decimal
    )

    def all_rows() -> closing[Generator[Row, None, None]]:
        lines = chain.from_iterable(_lines(path, limit, options, separator))
        return closing(table_rows(lines, separator, path))

    with all_rows() as rows:
        unmarked = (row for row in rows if not is_marked(row[1][0], separator, options))
        # Only a lower triangle's last row shows its width.
        sample = stripped(
            [*take(unmarked, 4096, lambda row: len(row[1])), *deque(unmarked if gaps else (), 1)]
        )
    layout = find_layout(sample, head, height, options)
    sample = [row for row in sample if row[0] > layout.start]
    if separator == "," and not (decimal or options.separator):
        _check_single_column(sample, head, layout, height)
    decimal = decimal or shown_decimal(
        [cells[j] for _, cells in sample for j in layout.numeric if j < len(cells)]
    )
    body = Body(layout, NumberParser(decimal, separator, gaps), height, options)
    with all_rows() as rows:
        table = body.read(dropwhile(lambda row: row[0] <= layout.start, rows))

    left_out = [f"everything above line {layout.start + 1}"] * bool(layout.start)
    for j in sorted(set(range(len(layout.names))) - set(layout.numeric)):
        if layout.names[j] or any(any(cells[j : j + 1]) for _, cells in sample):
            left_out.append(f"column {layout.column(j)}")
    if left_out := left_out + body.left_out[:10] + ["more lines"] * (len(body.left_out) > 10):
        log.warning("twinyoke: %s: skipped %s", path, ", ".join(left_out))
    if skipped is not None:
        skipped += [f"{path}: {part}" for part in left_out]
    return table


def _chosen(option: str, given: str | None, marks: dict[str, str]) -> str | None:
    """A mark is given by its name, or as itself."""
    if given is not None and (given := marks.get(given.lower(), given)) not in marks.values():
        raise ValueError(f"{option} must be one of {', '.join(marks)}, not {given!r}")
    return given


def _lines(path: Path, limit: int, options: TableOptions, separator: str = "") -> Iterator[list[str]]:
    """Batches of lines that `csv` can split at `separator`. A line that is skipped stays, as a blank one."""
    count, unwanted = 0, set(options.skip_line or ())
    for block in text_blocks(path, limit):
        lines = io.StringIO(block.replace("\N{MINUS SIGN}", "-")).readlines()
        if separator == " ":
            lines = [" ".join(line.split()) + "\n" for line in lines]
        if separator and '"' in block:
            lines = [
                _with_plain_quotes(line, separator) if '" ' in line or line[0] == "#" else line
                for line in lines
            ]
        if unwanted:
            lines = ["\n" if number in unwanted else line for number, line in enumerate(lines, count + 1)]
        count += len(lines)
        yield lines
    if max(unwanted, default=0) > count:
        raise ValueError(f"it has no line {max(unwanted)} for --skip-line")


def _with_plain_quotes(line: str, separator: str) -> str:
    """Drops the padding after a quoted cell, and the quotes of a comment or a title, which are prose."""
    if separator != " ":
        line = re.sub(rf'" +(?={re.escape(separator)}|$)', '"', line)
    if line.startswith("#") or (separator not in line and line.count('"') % 2 == 0):
        try:
            next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
        except csv.Error:
            return line.replace('"', "")
    return line


def _check_single_column(rows: list[Row], lines: list[str], layout: Layout, height: Height) -> None:
    """A spreadsheet does not quote the decimal commas of a single column, so it looks like two columns."""
    if (
        len(layout.names) != 2
        or layout.names[1]
        or height == "square"
        or (height and len(rows) == 1 < height)
    ):
        return
    texts = [lines[line - 1].strip() for line, _ in rows if line <= len(lines)]
    if texts and all(
        re.fullmatch(r"[+-]?\d+(?:[.\s]\d{3})*(?:,\d+(?:[eE][+-]?\d+)?)?", text) for text in texts
    ):
        raise ValueError(
            f"line {rows[0][0]}, {texts[0]!r} could be one column with decimal commas, or two columns; "
            "pass --decimal comma or --separator comma"
        )
