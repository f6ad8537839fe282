"""Which character separates the cells in a table of numbers."""

import re

from .cells import holds_only_numbers, is_number

SEPARATORS = {"tab": "\t", "semicolon": ";", "bar": "|", "comma": ",", "space": " "}
_QUOTED = re.compile(r'(?<![^\s,;|])"((?:[^"]|"")*+)"')


def find_separator(head: str, decimal: str | None) -> str:
    """The first separator that most lines have, and that leaves no number stuck inside a cell of text."""
    masked = _QUOTED.sub(lambda found: "0" if is_number(found[1]) else "text", head)
    lines = [line.strip(" ") for line in masked.split("\n") if re.search(r"\d", line)]
    lines = ([line for line in lines if not line.startswith("#")] or lines)[-9:]
    possible = []
    for name, mark in SEPARATORS.items():
        if mark != " " and 2 * sum(mark in line for line in lines) < len(lines):
            continue
        if mark == decimal and '"' not in head:
            continue
        rows = [line.split(None if mark == " " else mark)[:50] for line in lines]
        if any(is_number(cell) for row in rows for cell in row):
            # A title may hide a number, so a few such lines are allowed, if they have words.
            hiding = [line for line, row in zip(lines, rows, strict=True) if any(map(_hides_numbers, row))]
            if 2 * len(hiding) <= len(lines) and not any(map(holds_only_numbers, hiding)):
                return mark
            possible.append(name)
    if len(possible) > 1:
        raise ValueError(f"its separator is unclear; pass --separator {' or --separator '.join(possible)}")
    return SEPARATORS[possible[0]] if possible else ","


def _hides_numbers(cell: str) -> bool:
    return not is_number(cell) and (
        holds_only_numbers(cell) or any(map(is_number, re.split("[\t;|,]", cell)))
    )
