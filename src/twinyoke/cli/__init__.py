"""The `twinyoke` command. Commands import torch only when they run, so that `--help` is quick."""

import sys

import typer

from .convert import convert
from .evaluate import evaluate
from .generate import generate

__all__: list[str] = []

app = typer.Typer(
    help="Make Hugging Face models faster on long inputs, within a quality budget.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (convert, generate, evaluate):
    app.command()(command)


def main() -> None:
    try:
        app()
    except (ValueError, OSError) as error:  # What the library raises for a user's mistake.
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
