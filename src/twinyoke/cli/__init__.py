"""The `twinyoke` command. Commands import torch only when they run, so that `--help` is quick."""

import sys

import typer

from . import ggml, plan
from .analyze import analyze
from .calibrate import calibrate
from .cholesky import cholesky
from .convert import convert
from .evaluate import evaluate
from .generate import generate
from .pca import pca
from .solve import solve
from .svd import svd

__all__: list[str] = []

app = typer.Typer(
    help="Make Hugging Face models faster on long inputs, within a quality budget; factor and solve faster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (convert, generate, evaluate, cholesky, solve, svd, pca, analyze, calibrate):
    app.command()(command)
app.add_typer(plan.app, name="plan")
app.add_typer(ggml.app, name="ggml")


def main() -> None:
    try:
        app()
    except (ValueError, OSError, MemoryError) as error:  # What the library raises for a user's mistake.
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    except RuntimeError as error:
        torch = sys.modules.get("torch")
        if not (torch and isinstance(error, torch.OutOfMemoryError)):
            raise
        print("error: the device ran out of memory: use a shorter input, or --device cpu", file=sys.stderr)
        sys.exit(1)
