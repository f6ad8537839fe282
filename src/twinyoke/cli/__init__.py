"""The `twinyoke` command. Commands import torch only when they run, so that `--help` is quick."""

import io
import sys

from . import exits
from .termination import unwinding_on_termination

__all__: list[str] = []


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # Generated text may not fit the encoding.
    try:
        from .commands import app  # Imported here, so that Ctrl-C during the import prints no traceback.

        try:
            with unwinding_on_termination():
                app(prog_name="twinyoke")
        except SystemExit:
            exits.flush()
            raise
    except BaseException as error:
        if (status := exits.status_after(error)) is None:
            raise
        sys.exit(status)
