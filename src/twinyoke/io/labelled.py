"""Read examples: a folder of images, or a table of texts. With a classifier's `config`, their labels too."""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .rows import Row, find_header, text_rows
from .text import format_suffix, read_text

log = logging.getLogger("twinyoke")

_TEXTS = ("sentence", "sentence1", "sentence2", "text", "text1", "text2", "question", "question1",
          "question2", "premise", "hypothesis")  # fmt: skip
_SEARCH_TEXTS = ("query", "passage", "document")
"""More columns of text, for a model that is not a classifier."""
_LABELS = ("label", "labels", "class")
_IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")


class Labelled(NamedTuple):
    examples: list[Any]
    labels: list[int] | None


def _normalized(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


def _class_finder(config: Any) -> Callable[[str], int | None]:
    """A function from a name to its class's number, or to None.

    It tries the exact name, then any letter case, then no punctuation, and takes the first that fits only one
    class. Where a class has several names, as ImageNet's "tench, Tinca tinca", the first alone fits too.
    """
    spellings: list[Callable[[str], str]] = [str, str.casefold, _normalized]
    names = [(int(number), str(name)) for number, name in config.id2label.items()]
    tables = []
    for aliases in (names, [(number, name.partition(",")[0]) for number, name in names]):
        for spell in spellings:
            table: dict[str, int | None] = {}
            for number, name in aliases:
                table[spell(name)] = None if spell(name) in table else number
            tables.append((spell, table))

    def find(name: str) -> int | None:
        # A number keeps its punctuation, or -1 would match 1.
        is_number = not any(map(str.isalpha, name))
        found = (
            table.get(spell(name)) for spell, table in tables if not (is_number and spell is _normalized)
        )
        return next((number for number in found if number is not None), None)

    return find


def _image_paths(folder: Path) -> Iterator[Path]:
    """Linked folders are followed, each once."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != ".")
        yield from (Path(parent, name) for name in files if name[0] != "." and name.lower().endswith(_IMAGES))


def read_images(folder: Path, config: Any) -> Labelled:
    """An image is labelled by a folder that has its class's name, or by a name such as 207_retriever.jpg."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    paths = sorted(_image_paths(folder))
    if not paths:
        raise ValueError(f"{folder} holds no images (files that end in {', '.join(_IMAGES)})")
    if config is None:
        return Labelled(paths, None)
    find = _class_finder(config)

    def label(path: Path) -> int | None:
        if path.parent != folder and (number := find(path.parent.name)) is not None:
            return number
        named = re.fullmatch(r"([0-9]+)_(.+)", path.stem)
        name = named and config.id2label.get(int(named[1]))
        # Cameras number their files too, so the rest of the name must match the class.
        return int(named[1]) if named and name and _normalized(named[2]) in _normalized(name) else None

    labels = [number for number in map(label, paths) if number is not None]
    if 0 < len(labels) < len(paths):
        unlabelled = next(path for path in paths if label(path) is None)
        log.warning("No labels are used, as %s names no class.", unlabelled)
    return Labelled(paths, labels if len(labels) == len(paths) else None)


def _rows(text: str, separator: str, path: Path) -> list[Row]:
    """Quotes in a TSV are read as plain text, as GLUE's are, if they pair badly or would enclose a tab."""
    if separator != "\t":
        return text_rows(text, separator, path)
    with contextlib.suppress(ValueError):
        rows = text_rows(text, separator, path)
        if not any("\t" in cell for _, row in rows for cell in row):
            return rows
    quoted = re.compile(r'"((?:[^"]|"")*+)"')
    rows = [
        (line, [found[1].replace('""', '"') if (found := quoted.fullmatch(cell)) else cell for cell in row])
        for line, row in text_rows(text, separator, path, quotes=False)
    ]
    return [(line, row) for line, row in rows if any(row)]


def read_table(path: Path, config: Any) -> Labelled:
    text_names = {*_TEXTS, *(_SEARCH_TEXTS if config is None else ())}

    def known_names(cells: list[str]) -> int:
        names = set(map(_normalized, cells))
        return len(names & {*text_names, *_LABELS}) if names & text_names else 0

    if not (found := find_header(read_text(path), known_names)):
        raise ValueError(
            f"{path} has no header that names a column of text, such as sentence, or sentence1 and sentence2"
        )
    text, separator = found
    if separator not in text.lstrip("\n").partition("\n")[0] and format_suffix(path) == ".csv":
        separator = "\x1f"  # One column. With a separator that never occurs, commas are text.
    (_, header), *rows = _rows(text, separator, path)
    names = [_normalized(cell) for cell in header]
    texts = (i for i, name in enumerate(names) if name in text_names)
    columns = sorted(texts, key=lambda i: _pair_position(names[i]))
    if len(columns) > 2 or not rows:
        raise ValueError(
            f"{path} must have one or two columns of text, and some rows: its header is {header}"
        )
    label_column = next((i for i, name in enumerate(names) if name in _LABELS and config), None)
    examples = []
    for line, row in rows:
        if any(row[len(header) :]) or len(row) <= max(*columns, label_column or 0):
            raise ValueError(
                f"{path}, line {line}: there are {len(row)} fields, and the header has {len(header)}"
            )
        if not all(row[column] for column in columns):
            raise ValueError(f"{path}, line {line}: a text is empty")
        examples.append(row[columns[0]] if len(columns) == 1 else (row[columns[0]], row[columns[1]]))
    if label_column is None:
        return Labelled(examples, None)
    return Labelled(examples, _labels(path, {line: row[label_column] for line, row in rows}, config))


def _labels(path: Path, cells: dict[int, str], config: Any) -> list[int]:
    """`cells` has each line's label. Numbers are classes' indices, unless every cell is a class's name."""
    find, whole = _class_finder(config), re.compile(r"(-?[0-9]{1,9})([.,]0+)?([eE]\+?0+)?")
    numbers = {cell: int(found[1]) for cell in cells.values() if (found := whole.fullmatch(cell))}
    labels = {cell: find(str(numbers.get(cell, cell))) for cell in set(cells.values())}
    if None in labels.values():
        labels |= numbers
    result = []
    for line, cell in cells.items():
        if (label := labels[cell]) is None or not 0 <= label < config.num_labels:
            raise ValueError(
                f"{path}, line {line}: the label {cell!r} is neither the name of one of the model's "
                f"classes, such as {config.id2label[0]!r}, nor a number below {config.num_labels}"
            )
        result.append(label)
    return result


def _pair_position(name: str) -> int:
    """Whether a column holds the first or the second text of a pair, wherever it stands in the table."""
    return int(name in ("sentence", "text", "hypothesis", "passage", "document") or name.endswith("2"))
