"""Where twinyoke keeps its own files, and how it writes them."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import platformdirs


def cache_folder() -> Path:
    """The folder for files that can be made again: `TWINYOKE_CACHE`, or the user's cache."""
    return Path(os.environ.get("TWINYOKE_CACHE") or platformdirs.user_cache_dir("twinyoke"))


def temporary_sibling(path: Path) -> Path:
    """An unused name beside `path`: on the same file system, so renaming it is atomic."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.tmp")


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Readers see the old file or the new one, never a part, even after a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_sibling(path)
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with open_atomically(path) as file:
        file.write(content)
