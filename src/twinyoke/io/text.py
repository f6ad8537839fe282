"""Plain text: a user's file, which may be gzipped, or the text that comes with Python."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

MAX_TEXT_BYTES = 256 << 20


def format_suffix(path: Path) -> str:
    """The suffix that names the file's format: ".csv" for both a.CSV and a.csv.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def checked_size(path: Path, limit: int) -> int:
    """The size in bytes, unpacked. A .gz is unpacked only as far as the limit, and nothing is kept."""
    size = path.stat().st_size
    if path.suffix.lower() == ".gz" and size <= limit:
        try:
            with gzip.open(path) as file:
                while file.read(1 << 20) and file.tell() <= limit:
                    pass
                size = file.tell()
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is not a whole gzip file ({error})") from None
    if size > limit:
        raise ValueError(f"{path} is larger than the limit of {limit >> 20} MB")
    return size


def open_text(path: Path, errors: str = "strict") -> IO[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", errors=errors)


def text_blocks(path: Path, limit: int) -> Iterator[str]:
    """The text in pieces of whole lines, so that a large file need not be in memory."""
    length, is_blank = 0, True
    with open_text(path) as file:
        try:
            while block := file.read(1 << 16) + file.readline(limit):
                if (length := length + len(block)) > limit:  # A pipe has no size to check beforehand.
                    raise ValueError(f"{path} is larger than the limit of {limit >> 20} MB")
                if "\0" in block:
                    raise ValueError(f"{path} is not UTF-8 text (it holds zero bytes); save it as UTF-8")
                is_blank &= block.isspace()
                yield block
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    if is_blank:
        raise ValueError(f"{path} is empty")


def read_text(path: Path) -> str:
    checked_size(path, MAX_TEXT_BYTES)
    return "".join(text_blocks(path, MAX_TEXT_BYTES))


def bundled_text() -> str:
    """Python's help topics. Many quote one another, so repeats are dropped to keep held-out text unseen."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs)))
