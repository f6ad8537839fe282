"""What a table's cell holds: a number in any common spelling, a missing value, or text."""

import math
import re
from collections.abc import Callable

import numpy as np

from twinyoke.arrays import Array

MISSING = re.compile(r"|[-?.\u2013\u2014]|--|NA|N/A|n/a|NULL|null|#N/A|#[A-Z/0]+[!?]")
"""What R, databases, spreadsheets and people write where there is no value."""
_SPACING = "' \u2019\xa0\u2009\u202f"
"""Apostrophes and spaces, which can only separate thousands."""
_REAL = rf"(?:\d{{1,3}}(?:[.,{_SPACING}]\d{{3}})+|\d++|(?=[.,]\d))(?:\.\d*+|,\d++)?(?:[eEdD][+-]?\d++)?"
NUMERIC = re.compile(rf"\s*+[-+($€£¥]*+ ?{_REAL}(?:[ij]|[+-]{_REAL}[ij])?\s?[-%)$€£¥]*+\s*+")
"""Also matches 10%, $4 and (4), which are refused: what is meant as a number must not pass for a label."""
_GROUPED = re.compile(rf"([+-]?[1-9]\d{{0,2}}([.,{_SPACING}])\d{{3}}(?:\2\d{{3}})*)((?!\2)[.,]\d*)?")
_FORTRAN_EXPONENT = re.compile(r"(?<=[\d.])[dD](?=[+-]?\d)")
_NAME_THE_MARK = "name the file's decimal mark with --decimal point or --decimal comma"
_SURELY_DECIMAL = re.compile(r"[.,](?:(?!\d{3}(?![\deEdD]))|(?<!\d.)|(?<=\d{4}.)|(?<=0.)(?<!\d0.))")
"""A mark that cannot separate thousands: as in 4.5, .125, 1000.125 and 0.125."""


def is_number(cell: str) -> bool:
    return bool(NUMERIC.fullmatch(cell)) or cell.lower().lstrip("+-") in ("nan", "inf", "infinity")


def is_text(cell: str) -> bool:
    return not (is_number(cell) or MISSING.fullmatch(cell))


def holds_only_numbers(text: str) -> bool:
    """Whether this is several numbers, whatever separates them."""
    parts = re.findall(r"[^\s,;|]+", text)
    return len(parts) > 1 and all(map(is_number, parts))


def shown_decimal(cells: list[str]) -> str | None:
    """The decimal mark, if a cell such as 1,234.5 shows both marks."""
    matches = filter(None, map(_GROUPED.fullmatch, cells))
    return next((found[3][0] for found in matches if found[3] and found[2] in ".,"), None)


def number(cell: str, decimal: str | None) -> float | complex:
    """Without `decimal`, both a point and a comma are decimal marks."""
    cell, thousands = cell.strip(), {".": ",", ",": ".", None: ""}[decimal]
    if (found := _GROUPED.fullmatch(cell)) and found[2] in _SPACING + thousands:
        cell = cell.replace(found[2], "")
    if not is_number(cell) or (thousands and thousands in cell):
        raise ValueError(cell)
    cell = _FORTRAN_EXPONENT.sub("e", cell.replace(",", "."))
    return complex(cell.replace("i", "j")) if cell.rstrip(")").endswith(("i", "j")) else float(cell)


class NumberParser:
    """Parses a file's cells in batches, and notes whether they leave the decimal mark in doubt."""

    def __init__(self, decimal: str | None, separator: str, gaps: bool) -> None:
        self.decimal, self.separator, self.gaps = decimal, separator, gaps
        self.examples: dict[str, str] = {}
        """For each mark, the first cell that has it."""
        self.is_settled = self.has_whole = False

    def parse(self, cells: list[str], place: Callable[[int], str], advice: Callable[[int], str]) -> Array:
        """For an error at `cells[i]`, `place(i)` says where it is and `advice(i)` what to do."""
        joined = "\0".join(cells)
        marks = [mark for mark in ".," if mark in joined]
        for mark in marks:
            if mark not in self.examples:
                i = next(i for i, cell in enumerate(cells) if mark in cell)
                self.examples[mark] = f"{place(i)}: in {cells[i].strip()[:40]!r}"
        if not (self.is_settled or self.decimal):
            self.is_settled = bool(marks and _SURELY_DECIMAL.search(joined))
            self.has_whole |= joined.count(".") < len(cells)
        # `float` is the quick way, but it would take 1_2 for 12, and 4.000 for 4 whatever the mark.
        if "_" not in joined and (not self.decimal or marks in ([], [self.decimal])):
            try:
                pointed = joined.replace(",", ".").split("\0") if "," in marks else cells
                return np.fromiter(map(float, pointed), float, len(cells))
            except ValueError:
                pass
        values = []
        for i, cell in enumerate(map(str.strip, cells)):
            try:
                values.append(
                    math.nan if self.gaps and MISSING.fullmatch(cell) else number(cell, self.decimal)
                )
            except ValueError:
                fault = f": {cell[:40]!r} is not a number" if cell else " is empty"
                has_marks = re.fullmatch(r"[+-]?\d+[.,][\d.,]+", cell)
                raise ValueError(f"{place(i)}{fault}; {_NAME_THE_MARK if has_marks else advice(i)}") from None
        return np.array(values)

    def check_marks(self) -> None:
        """Semicolons come from lands where 4.000 is 4000. With tabs or bars, 4.000 beside 870 hints at it."""
        doubts_points = self.separator == ";" or (self.separator in "\t|" and self.has_whole)
        example = self.examples.get(",") or (doubts_points and self.examples.get("."))
        if not self.decimal and example and (len(self.examples) == 2 or not self.is_settled):
            raise ValueError(
                f"{example}, the {'comma' if ',' in self.examples else 'point'} could be a decimal mark or "
                f"separate thousands; {_NAME_THE_MARK}"
            )
