"""Where twinyoke keeps its own files, and how it reads and writes them."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

import platformdirs
from pydantic import BaseModel, ValidationError

Record = TypeVar("Record", bound=BaseModel)


def cache_folder() -> Path:
    """The folder for files that can be made again: `TWINYOKE_CACHE`, or the user's cache."""
    return Path(os.environ.get("TWINYOKE_CACHE") or platformdirs.user_cache_dir("twinyoke"))


def read_record(path: Path, record: type[Record], what: str, newest_format: int, max_bytes: int) -> Record:
    """A JSON object with a `format` number. Errors call the file "the `what`"."""

    def invalid(cause: object) -> ValueError:
        return ValueError(f"the {what} {path} is not valid: {cause}")

    if path.stat().st_size > max_bytes:
        raise invalid(f"it is larger than {max_bytes >> 20} MB")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise invalid(f"it is not JSON ({error})") from None
    if not isinstance(content, dict):
        raise invalid("it is not a JSON object")
    if isinstance(version := content.get("format"), int) and version > newest_format:
        raise ValueError(
            f"the {what} {path} has format {version}, "
            f"and this twinyoke reads up to {newest_format}: upgrade it"
        )
    try:
        return record.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(str(part) for part in first["loc"] if part != "" and not str(part).startswith("["))
        raise invalid(f"{field or 'it'}: {first['msg'].removeprefix('Value error, ')}") from None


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
