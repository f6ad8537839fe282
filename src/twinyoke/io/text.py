"""Plain text: a user's file, its rows if it is a table, or the text that comes with Python."""

import csv
import io
from pathlib import Path

MAX_TEXT_BYTES = 256 << 20


def read_text(path: Path, limit: int | None = None) -> str:
    limit = limit or MAX_TEXT_BYTES
    with path.open(encoding="utf-8-sig") as file:
        try:
            text = "" if path.stat().st_size > limit else file.read(limit + 1)
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    if max(len(text), path.stat().st_size) > limit:
        raise ValueError(f"{path} is larger than the limit of {limit >> 20} MB")
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it holds zero bytes); save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text


def table_rows(text: str, separator: str, path: Path, *, quotes: bool = True) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, each after the number of its first line. Cells are stripped."""
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    rows, line = [], 1
    # The default limit of 128 KB is less than a long context. The limit is global, so it is restored.
    limit = csv.field_size_limit(len(text))
    try:
        for row in reader:
            rows.append((line, [cell.strip() for cell in row]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}; check the row's quotes") from None
    finally:
        csv.field_size_limit(limit)
    return [(line, row) for line, row in rows if any(row)]


def bundled_text() -> str:
    """Python's help topics. Many quote one another, so repeats are dropped to keep held-out text unseen."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs)))
