"""Read a classifier's data: a folder of images, or a table of texts."""

from __future__ import annotations

import csv
import io
import re
from pathlib import Path
from typing import Any, NamedTuple

from .inputs import read_text

_TEXTS = ("sentence", "sentence1", "sentence2", "text", "text1", "text2", "question", "question1",
          "question2", "premise", "hypothesis")  # fmt: skip
_IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")


class Labelled(NamedTuple):
    examples: list[Any]
    labels: list[int] | None

    def pick(self, numbers: list[int]) -> Labelled:
        return Labelled(
            [self.examples[i] for i in numbers], self.labels and [self.labels[i] for i in numbers]
        )


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


def _classes(config: Any) -> dict[str, int]:
    """By name. ImageNet's list several names with commas, and the first will do."""
    names = {int(number): str(name) for number, name in config.id2label.items()}
    first = {_plain(name.partition(",")[0]): number for number, name in names.items()}
    return first | {_plain(name): number for number, name in names.items()}


def read_images(folder: Path, config: Any) -> Labelled:
    """An image is labelled by a folder that has its class's name, or by a name such as 207_retriever.jpg."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    paths = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in _IMAGES
        and not any(part[0] == "." for part in path.relative_to(folder).parts)
    )
    if not paths:
        raise ValueError(f"{folder} holds no images (files that end in {', '.join(_IMAGES)})")
    classes = _classes(config)

    def label(path: Path) -> int | None:
        if path.parent != folder and _plain(path.parent.name) in classes:
            return classes[_plain(path.parent.name)]
        named = re.fullmatch(r"([0-9]+)_(.+)", path.stem)
        name = named and config.id2label.get(int(named[1]))
        # A camera numbers its files too, so the name must be that class's.
        return int(named[1]) if named and name and _plain(named[2]) in _plain(name) else None

    labels = [own for own in map(label, paths) if own is not None]
    return Labelled(paths, labels if len(labels) == len(paths) else None)


def _rows(text: str, separator: str) -> list[tuple[int, list[str]]]:
    """Each with its line. GLUE's files have loose quotes, so between tabs only a whole field is unquoted."""
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL,
    )
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    if separator == "\t":
        quoted = re.compile(r'"((?:[^"]|"")*+)"')
        rows = [
            (line, [own[1].replace('""', '"') if (own := quoted.fullmatch(cell)) else cell for cell in row])
            for line, row in rows
        ]
    return [(line, row) for line, row in rows if any(row)]


def read_table(path: Path, config: Any) -> Labelled:
    text = read_text(path)
    lines = text.split("\n", 20)[:20]
    starts = [
        (number, separator)
        for number, line in enumerate(lines)
        for separator in "\t,;|"
        if {_plain(cell) for cell in line.split(separator)} & set(_TEXTS)
    ]
    if not starts:
        raise ValueError(
            f"{path} has no header that names a column of text, such as sentence, or sentence1 and sentence2"
        )
    skipped, separator = starts[0]
    try:
        (_, header), *rows = _rows("\n" * skipped + text.split("\n", skipped)[-1], separator)
    except csv.Error as error:
        raise ValueError(f"{path} cannot be read as a table: {error}") from None
    names = [_plain(cell) for cell in header]
    columns = sorted((i for i, name in enumerate(names) if name in _TEXTS), key=lambda i: _order(names[i]))
    if len(columns) > 2 or not rows:
        raise ValueError(
            f"{path} must have one or two columns of text, and some rows: its header is {header}"
        )
    labelled = next((i for i, name in enumerate(names) if name in ("label", "labels", "class")), None)
    classes, examples, labels = _classes(config), [], []
    for line, row in rows:
        if any(row[len(header) :]) or len(row) <= max(*columns, labelled or 0):
            raise ValueError(
                f"{path}, line {line}: there are {len(row)} fields, and the header has {len(header)}"
            )
        if not all(row[column] for column in columns):
            raise ValueError(f"{path}, line {line}: a text is empty")
        examples.append(row[columns[0]] if len(columns) == 1 else (row[columns[0]], row[columns[1]]))
        if labelled is not None:
            number = re.fullmatch(r"([0-9]{1,9})([.,]0+)?([eE]\+?0+)?", cell := row[labelled])
            label = int(number[1]) if number else classes.get(_plain(cell) if cell[:1] != "-" else "")
            if label is None or label >= config.num_labels:
                raise ValueError(
                    f"{path}, line {line}: the label {cell!r} is neither the name of one of the model's "
                    f"classes, such as {config.id2label[0]!r}, nor a number below {config.num_labels}"
                )
            labels.append(label)
    return Labelled(examples, labels or None)


def _order(name: str) -> int:
    """The order of a pair, whatever that of its columns."""
    return int(name in ("sentence", "text", "hypothesis") or name.endswith("2"))
