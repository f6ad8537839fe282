"""The rows of any table: of numbers, of a classifier's texts, or of questions. `csv` parses them all."""

import csv
import io
from collections.abc import Callable, Generator, Iterable
from pathlib import Path

Row = tuple[int, list[str]]
"""The number of a row's first line, and its cells."""


def table_rows(
    lines: Iterable[str], separator: str, path: Path, *, quotes: bool = True
) -> Generator[Row, None, None]:
    """The rows that are not blank."""
    reader = csv.reader(
        lines,
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    # The default limit of 128 KB is less than a long context. The limit is global, so it is restored.
    line, limit = 1, csv.field_size_limit(2**31 - 1)
    try:
        for cells in reader:
            if cells and (cells[0].strip() or "".join(cells).strip()):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}; check the row's quotes") from None
    finally:
        csv.field_size_limit(limit)


def stripped(rows: Iterable[Row]) -> list[Row]:
    return [(line, [cell.strip() for cell in cells]) for line, cells in rows]


def text_rows(text: str, separator: str, path: Path, *, quotes: bool = True) -> list[Row]:
    return stripped(table_rows(io.StringIO(text), separator, path, quotes=quotes))


def find_header(text: str, score: Callable[[list[str]], int]) -> tuple[str, str] | None:
    """The text with the titles above its header blanked, and its separator.

    A title may hold a column's name too, so the header is the best of the first 20 lines by `score`.
    """
    best, titles, _, separator = min(
        (-score(line.split(separator)), number, -line.count(separator), separator)
        for number, line in enumerate(text.split("\n", 20)[:20])
        for separator in "\t,;|"
    )
    return ("\n" * titles + text.split("\n", titles)[-1], separator) if best else None
