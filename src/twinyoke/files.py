"""Where twinyoke keeps its own files, and how it reads and writes them."""

import json
import os
import signal
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import MappingProxyType
from typing import BinaryIO, TypeVar

import platformdirs
from pydantic import BaseModel, ValidationError

Record = TypeVar("Record", bound=BaseModel)

STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
)
"""The signals that ask a program to stop, and let it clean up first."""
_temporaries: ContextVar[Mapping[Path, Path]] = ContextVar("temporaries", default=MappingProxyType({}))
"""For each path that a `replaced_together` block lists, where it is written meanwhile."""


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
    return path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:12]}.tmp")  # A name may have 255 bytes.


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Readers see the old file or the new one, never a part, even after a power cut."""
    with replaced_together([path]):
        temporary = _temporaries.get()[path]
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with _naming(path, temporary), temporary.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            _remove([temporary])  # At once, or a group whose block goes on would take it as finished.
            raise


def write_atomically(path: Path, content: bytes) -> None:
    with open_atomically(path) as file:
        file.write(content)


@contextmanager
def replaced_together(paths: Iterable[Path | None]) -> Iterator[None]:
    """What `open_atomically` writes to `paths` in this block appears when it ends: every file, or none.

    A path that an enclosing block lists waits for that block.
    """
    outer = _temporaries.get()
    own = {path: temporary_sibling(path) for path in paths if path and path not in outer}
    token = _temporaries.set({**outer, **own})
    try:
        yield
        if written := {path: temporary for path, temporary in own.items() if temporary.exists()}:
            _replace_all(written)
    finally:
        _temporaries.reset(token)
        _remove(own.values())


def _replace_all(written: Mapping[Path, Path]) -> None:
    """Rename each temporary file to its path, and undo it all if one fails.

    Every old file moves aside before a new one moves in. So even SIGKILL cannot leave old beside new.
    """
    if len(written) == 1:
        ((path, temporary),) = written.items()
        with _naming(path, temporary):
            temporary.replace(path)
        return
    aside = {path: temporary_sibling(path) for path in written if path.is_file() or path.is_symlink()}
    moves = [(path, path, old) for path, old in aside.items()]
    moves += [(path, temporary, path) for path, temporary in written.items()]
    done = []
    with _signals_held():
        try:
            for path, source, destination in moves:
                with _naming(path, source):
                    source.replace(destination)
                done.append((source, destination))
        except BaseException:
            for source, destination in reversed(done):
                destination.replace(source)
            raise
        _remove(aside.values())


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):  # It was never made, and the error that tells why must not be hidden.
            path.unlink()


@contextmanager
def _naming(path: Path, temporary: Path) -> Iterator[None]:
    """The system's errors name the temporary file, or no file. Name the one that the user asked for."""
    try:
        yield
    except OSError as error:
        if (
            not error.errno
            or isinstance(error, ConnectionError)
            or error.filename not in (None, str(temporary))
        ):
            raise  # It comes from the source of the data.
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from error


@contextmanager
def _signals_held() -> Iterator[None]:
    """A signal that would stop the program waits until the block ends."""
    held: list[int] = []

    def deliver() -> None:
        for number in held:
            signal.raise_signal(number)

    with ExitStack() as restoring:
        restoring.callback(deliver)
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if (handler := signal.getsignal(number)) is not None:  # None is a handler that C has set.
                restoring.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, _: held.append(number))
        yield
