"""The `twinyoke` command. Commands import torch only when they run, so that `--help` is quick."""

import io
import sys

from . import exits

__all__: list[str] = []


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # A model may write what the encoding lacks.
    try:
        from .commands import app  # Here, so that Ctrl-C is quiet from the start.

        try:
            app(prog_name="twinyoke")
        except SystemExit:
            exits.flush()
            raise
    except BaseException as error:
        if (status := exits.status_after(error)) is None:
            raise
        sys.exit(status)
