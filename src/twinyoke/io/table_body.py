"""The rows below a table's header, as an array. Only one batch of them is held as text at a time."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from itertools import islice
from operator import iadd, itemgetter
from typing import TypeVar

import numpy as np

from twinyoke.arrays import Array, check_size

from .cells import MISSING, NUMERIC, NumberParser, is_number, is_text
from .rows import Row, stripped
from .table_layout import TOTAL, TOTAL_WORDS, Height, Layout, TableOptions, is_total, padded

Item = TypeVar("Item")
_BATCH_CELLS = 1024
"""Few enough rows to stay in the cache, and seldom to start the garbage collector."""
_ODD_LABEL = re.compile(f"\0(?:{NUMERIC.pattern}|(?i:{TOTAL.pattern}))(?=\0)")


def take(items: Iterator[Item], budget: int, size: Callable[[Item], int]) -> list[Item]:
    """The first 25 items, and more while the budget lasts."""
    taken = []
    for item in items:
        taken.append(item)
        if (budget := budget - size(item)) < 0 and len(taken) >= 25:
            break
    return taken


def is_marked(first: str, separator: str, options: TableOptions) -> bool:
    """Whether a row's first cell starts a comment. A spreadsheet's #N/A and a rank such as #2 do not."""
    if not (first := first.strip()).startswith("#") or MISSING.fullmatch(first) or options.comments is False:
        return False
    return bool(options.comments) or separator == " " or not re.fullmatch(r"#\d*", first)


@dataclass
class Body:
    layout: Layout
    parser: NumberParser
    height: Height
    options: TableOptions
    left_out: list[str] = field(default_factory=list)
    """The rows that looked like data, and were skipped."""

    def read(self, rows: Iterator[Row]) -> Array:
        width, numeric = len(self.layout.names), self.layout.numeric
        # A bytearray grows in place, where joining the batches would need the memory twice.
        data, dtype, count, ends = bytearray(), np.dtype(float), 0, list[Row]()
        while batch := list(islice(rows, 1 + _BATCH_CELLS // width)):
            lists = list(map(itemgetter(1), batch))
            cells: list[str] = reduce(iadd, lists, [])
            if set(map(len, lists)) != {width} or self._has_odd_label(cells):
                batch = [row for row in stripped(batch) if self._is_data(*row)]
                cells = [cell for _, row in batch for cell in padded(row, width)[:width]]
            if not batch:
                continue
            values = self._values(batch, cells)
            if values.dtype.kind == "c" != dtype.kind:
                data, dtype = bytearray(np.frombuffer(data).astype(complex).data), values.dtype
            data += values.astype(dtype, copy=False).data
            count, ends = count + len(batch), [ends[0] if ends else batch[0], batch[-1]]
            check_size((count, len(numeric)), len(data))
        if not count:
            raise ValueError("it holds no rows of numbers")
        self.parser.check_marks()
        return self._checked_ends(np.frombuffer(data, dtype).reshape(count, -1), *ends)

    def _has_odd_label(self, cells: list[str]) -> bool:
        """A quick test of whether any of these whole rows needs `_is_data`."""
        width = len(self.layout.names)
        starts = "".join(cells[::width]).lower()
        return any(word in starts for word in ("#", *TOTAL_WORDS)) or any(
            _ODD_LABEL.search("\0".join(["", *cells[j::width], ""])) for j in self.layout.text
        )

    def _is_data(self, line: int, cells: list[str]) -> bool:
        """False for a comment or a total. Raises if the row does not fit the layout."""
        layout, options, width = self.layout, self.options, len(self.layout.names)
        if is_marked(cells[0], self.parser.separator, options):
            values = [cells[j] for j in layout.numeric if 0 < j < len(cells)]
            is_prose = any(map(is_text, values)) and (
                self.parser.separator == " " or not any(map(is_number, values))
            )
            if any(values) and not is_prose and not any(cells[width:]):
                if options.comments is None and 0 not in layout.numeric:
                    raise ValueError(
                        f"line {line} ({cells[0][:40]!r}) could be a comment, or a row with a label; "
                        "pass --comments or --no-comments"
                    )
                self.left_out.append(f"the comment in line {line}")
            return False
        total = next(
            filter(TOTAL.fullmatch, [cells[0], *(cells[j] for j in layout.text if j < len(cells))]), ""
        )
        if total and is_total(f"line {line} ({total!r})", self.height, options):
            self.left_out.append(f"the total in line {line}")
            return False
        if any(cells[width:]) or (len(cells) <= layout.numeric[-1] and not self.parser.gaps):
            raise ValueError(
                f"line {line} has {len(cells)} values, and the table has {width} columns; "
                f"if it is a title or a note, pass --skip-line {line}"
            )
        for j in layout.text:
            if j < len(cells) and NUMERIC.fullmatch(cells[j]):
                raise ValueError(
                    f"column {layout.column(j)} mixes text and numbers, such as {cells[j]!r} in line {line}; "
                    f"if they are labels, pass {layout.skip_option(j)}"
                )
        return True

    def _values(self, batch: list[Row], cells: list[str]) -> Array:
        layout, numeric = self.layout, self.layout.numeric
        if len(numeric) < len(layout.names):
            cells = np.array(cells, object).reshape(len(batch), -1)[:, numeric].ravel().tolist()

        def place(i: int) -> str:
            return f"line {batch[i // len(numeric)][0]}, value {layout.column(numeric[i % len(numeric)])}"

        def advice(i: int) -> str:
            line, column = batch[i // len(numeric)][0], numeric[i % len(numeric)]
            ways = ["--header if this row names the columns"] * (
                line <= layout.start + 1 and not any(layout.names)
            )
            ways += ["--comments if it is a comment"] * bool(re.fullmatch(r"#\d*", cells[i]))
            ways.append(f"--skip-line {line} or {layout.skip_option(column)} to leave out its row or column")
            return f"correct it, or pass {', or '.join(ways)}"

        return self.parser.parse(cells, place, advice)

    def _checked_ends(self, table: Array, first: Row, last: Row) -> Array:
        """Two things show only in the whole table: a row or a column too many, and a total of any name."""
        rows, columns = table.shape
        expected, options = columns if self.height == "square" else self.height, self.options
        if expected and rows == expected + 1 and options.header is None and not any(self.layout.names):
            if np.array_equal(table[0], np.arange(columns)):  # As pandas names columns.
                self.left_out.append(f"the header in line {first[0]}")
                return table[1:]
            raise ValueError(
                f"it has {rows} rows, where {'a square matrix has' if self.height == 'square' else 'A has'} "
                f"{expected}; if line {first[0]} names the columns, pass --header"
            )
        if self.height == "square" and columns == rows + 1 and options.index is None:
            raise ValueError(
                f"it is {rows} x {columns}, not square; if its first column is labels, pass --index"
            )
        label = next((cell for cell in last[1] if is_text(cell.strip())), "")
        with np.errstate(all="ignore"):
            if label and rows > 2 and columns > 1 and not self.height and table[-1].all():
                sums_up = np.allclose(table[:-1].sum(0), table[-1], rtol=1e-9, atol=0)
                if sums_up and is_total(f"line {last[0]} ({label[:40]!r})", None, options):
                    self.left_out.append(f"the total in line {last[0]}")
                    return table[:-1]
        return table
