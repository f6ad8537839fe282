"""How a command ends. docs/commands.md lists the statuses. Typer itself exits with 2 on a usage error."""

import os
import sys
from collections.abc import Iterator

MISTAKE, FAULT_FOUND, INTERRUPTED, CLOSED_PIPE = 1, 3, 130, 141


def status_after(error: BaseException) -> int | None:
    """Print what the user should know, and return the status. None for a bug, which keeps its traceback."""
    causes = list(causes_of(error))
    # Libraries wrap Ctrl-C in other errors, and typer and rich turn a closed pipe into SystemExit(1).
    if any(isinstance(cause, KeyboardInterrupt) for cause in causes):
        return INTERRUPTED
    if any(isinstance(cause, BrokenPipeError) for cause in causes[: 1 + isinstance(error, SystemExit)]):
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
    """Flush now, while a closed pipe or a full disk can still be reported. At exit it is too late."""
    if sys.stdout:
        sys.stdout.flush()


def _drop_output() -> None:
    """Discard what cannot be written, or Python would try again at exit and print that error too."""
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def _message(error: BaseException, causes: list[BaseException]) -> str | None:
    from twinyoke.doctor.packages import package_of

    missing = (package_of(cause.name) for cause in causes if isinstance(cause, ModuleNotFoundError))
    package, torch = next(filter(None, missing), None), sys.modules.get("torch")
    if package and isinstance(error, ImportError | ValueError) and "pip install" not in str(error):
        return f"{package.name} is not installed. It is needed {package.advice}"
    if isinstance(error, ImportError):
        return f"{error}; `twinyoke doctor` checks the installation"
    if isinstance(error, OSError) and error.strerror and not error.filename2:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, ValueError | OSError | MemoryError):  # What the library raises for a user's mistake.
        return str(error) or "there is not enough memory"
    if isinstance(error, getattr(torch, "OutOfMemoryError", ())):
        return "the device ran out of memory: use a shorter input, or --device cpu"
    return None
