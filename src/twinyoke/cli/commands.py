"""The list of commands."""

from typing import Annotated

import typer

from . import ggml, plan
from .analyze import analyze
from .bench import bench
from .calibrate import calibrate
from .cholesky import cholesky
from .convert import convert
from .doctor import doctor
from .evaluate import evaluate
from .generate import generate
from .pca import pca
from .solve import solve
from .svd import svd

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (convert, generate, evaluate, cholesky, solve, svd, pca, analyze, calibrate, doctor, bench):
    app.command()(command)
app.add_typer(plan.app, name="plan")
app.add_typer(ggml.app, name="ggml")


def _print_version(wanted: bool) -> None:
    if wanted:
        from twinyoke.doctor.packages import version_of

        print(f"twinyoke {version_of('twinyoke', 'twinyoke')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Make Hugging Face models faster on long inputs, within a quality budget; factor and solve faster."""
