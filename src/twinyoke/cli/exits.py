"""How a command ends. docs/commands.md lists the statuses; 2, for a line that does not parse, is typer's."""

import os
import sys
from collections.abc import Iterator

MISTAKE, FAULT_FOUND, INTERRUPTED, CLOSED_PIPE = 1, 3, 130, 141


def status_after(error: BaseException) -> int | None:
    """Print what the user should know, and return the status. None for a bug, which keeps its traceback."""
    causes = list(_causes(error))
    # Libraries wrap both in errors of their own, and typer and rich exit with 1 for a closed pipe.
    if any(isinstance(own, KeyboardInterrupt) for own in causes):
        return INTERRUPTED
    if any(isinstance(own, BrokenPipeError) for own in causes[: 1 + isinstance(error, SystemExit)]):
        _drop_output()
        return CLOSED_PIPE
    if (message := _message(error, causes)) is None:
        return None
    try:
        flush()
    except OSError:
        _drop_output()
    print(f"error: {message}", file=sys.stderr)
    return MISTAKE


def flush() -> None:
    """While a failure can still be handled, which it cannot as Python exits."""
    if sys.stdout:
        sys.stdout.flush()


def _drop_output() -> None:
    """Or Python would try to write the rest as it exits, and report that."""
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def _message(error: BaseException, causes: list[BaseException]) -> str | None:
    from twinyoke.doctor.packages import package_of

    missing = (package_of(own.name) for own in causes if isinstance(own, ModuleNotFoundError))
    piece, torch = next(filter(None, missing), None), sys.modules.get("torch")
    if piece and isinstance(error, ImportError | ValueError) and "pip install" not in str(error):
        return f"{piece.name} is not installed. It is needed {piece.advice}"
    if isinstance(error, ImportError):
        return f"{error}; `twinyoke doctor` checks the installation"
    if isinstance(error, OSError) and error.strerror and not error.filename2:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, ValueError | OSError | MemoryError):  # What the library raises for a user's mistake.
        return str(error) or "there is not enough memory"
    if isinstance(error, getattr(torch, "OutOfMemoryError", ())):
        return "the device ran out of memory: use a shorter input, or --device cpu"
    return None
