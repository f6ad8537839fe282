"""The options that several jobs share, and the checks of what they name."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from twinyoke.io.text import read_text


def option(metavar: str, help: str, shown_default: str | bool = True, **limits: Any) -> Any:
    """An option that takes a value. `shown_default` says in words what the help gives as its default."""
    return typer.Option(metavar=metavar, help=help, show_default=shown_default, **limits)


ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face model's name, or a folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
DeviceName = Annotated[str | None, option("NAME", "A torch device, such as cpu or cuda:1.", "a GPU, if any")]
DTypeName = Annotated[
    str | None, option("NAME", "float32, bfloat16 or float16.", "16 bits on a GPU, float32 elsewhere")
]
Prompt = Annotated[str | None, option("TEXT", "The text to continue.")]
PromptFile = Annotated[Path | None, option("FILE", "A text file that holds the prompt.")]
MaxNewTokens = Annotated[int, option("N", "The most tokens to generate.", min=1)]
Model = Annotated[str | None, typer.Option(help="lapack, recursive, iterative, blocked or overlap.")]
Refinement = Annotated[int | None, typer.Option(help="Parts to cut the matrix's side into.")]
SvdModel = Annotated[
    str | None, typer.Option(help="lapack, or stage 1's model: iterative, blocked or overlap.")
]
Strips = Annotated[int | None, typer.Option(help="Strips to cut the matrix into in stage 1.")]
Band = Annotated[int | None, typer.Option(help="The band's width.")]
Depth = Annotated[int | None, typer.Option(help="Levels of divide and conquer.")]
MachineName = Annotated[
    str, typer.Option(help="local, gaudi1, gaudi2, kunpeng920-ascend910, wormhole-n300, or a profile file.")
]
LowestPrecision = Annotated[
    str | None, typer.Option(help="Let an engine that lacks the data's precision go down to this one.")
]
Plot = Annotated[Path | None, typer.Option(help="Plot the result to a .png, .svg or .pdf file.")]
Trace = Annotated[Path | None, typer.Option(help="Write a timeline as Chrome trace JSON, for Perfetto.")]


def lowered(name: str | None) -> Any:
    """Names are accepted in any letter case. The result is Any because the library checks the name."""
    return name and name.lower()


def read_prompt(prompt: str | None, file: Path | None) -> str:
    if (prompt is None) == (file is None):
        raise typer.BadParameter("give exactly one of --prompt and --prompt-file")
    if not (text := read_text(file) if file else prompt):
        raise ValueError("the prompt is empty")
    return text


def check_outputs(outputs: Iterable[Path | None], sources: list[Path], plot: Path | None = None) -> None:
    """Refuse a path that cannot be written, or that would overwrite an input, before any work is done."""
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"the plot {plot} must end in .png, .svg or .pdf")
    taken = [path.resolve() for path in sources]
    for path in filter(None, [*outputs, plot]):
        folder = next(parent for parent in path.resolve().parents if parent.exists()) if path.name else path
        if path.exists() and not path.is_file():
            raise ValueError(f"cannot write {path}: it is a folder or a device")
        if path.resolve() in taken:
            raise ValueError(f"cannot write {path}: it is also an input or another output")
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise PermissionError(f"cannot write {path}: {folder} is not a writable folder")
        taken.append(path.resolve())
