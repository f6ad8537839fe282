"""The list of commands."""

from collections.abc import Callable
from typing import Annotated

import typer

from .analyze.command import analyze
from .ggml import commands as ggml
from .linalg.cholesky import cholesky
from .linalg.pca import pca
from .linalg.solve import solve
from .linalg.svd import svd
from .machine.bench import bench
from .machine.calibrate import calibrate
from .machine.doctor import doctor
from .models.chat import chat
from .models.convert import convert
from .models.evaluate import evaluate
from .models.generate import generate
from .models.serve import serve
from .option_groups import expand_groups
from .plan import commands as plan
from .plan.svd import svd as plan_svd

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
plan_app = typer.Typer(
    help="Predict what work costs on a machine, and explain the choice.", no_args_is_help=True
)
ggml_app = typer.Typer(
    help="Run llama.cpp on our kernels or another device, and check that device.", no_args_is_help=True
)


def _add(parent: typer.Typer, *commands: Callable[..., None]) -> None:
    for command in commands:
        parent.command()(expand_groups(command))


_add(app, convert, generate, evaluate, serve, chat)
_add(app, cholesky, solve, svd, pca, analyze, calibrate, doctor, bench)
_add(plan_app, plan.attention, plan.cholesky, plan.fused, plan_svd)
_add(ggml_app, ggml.library, ggml.run, ggml.report, ggml.diff)
app.add_typer(plan_app, name="plan")
app.add_typer(ggml_app, name="ggml")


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
