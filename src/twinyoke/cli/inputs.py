"""The arguments that commands share, and checking what they name."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face model's name, or a folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
DeviceName = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="NAME",
        help="A torch device, such as cpu or cuda:1.",
        show_default="a GPU, if any",
    ),
]
DTypeName = Annotated[
    str | None,
    typer.Option(
        "--dtype",
        metavar="NAME",
        help="float32, bfloat16 or float16.",
        show_default="16 bits on a GPU, float32 elsewhere",
    ),
]
MatrixFile = Annotated[
    Path, typer.Argument(metavar="A", help="A positive definite matrix: .npy, .mtx or .csv.")
]
MatrixType = Annotated[str, typer.Option(help="float32, float64, complex64 or complex128.")]
Triangle = Annotated[str | None, typer.Option(help="Read only A's lower or upper triangle.")]
Devices = Annotated[list[str] | None, typer.Option(help="A torch device that may take work; repeatable.")]
DeviceMemory = Annotated[float | None, typer.Option(help="GB that tiles may take on each device.")]
Model = Annotated[str | None, typer.Option(help="lapack, recursive, iterative, blocked or overlap.")]
Refinement = Annotated[int | None, typer.Option(help="Parts to cut the matrix's side into.")]
SvdModel = Annotated[
    str | None, typer.Option(help="lapack, or stage 1's model: iterative, blocked or overlap.")
]
Strips = Annotated[int | None, typer.Option(help="Strips to cut the matrix into in stage 1.")]
Band = Annotated[int | None, typer.Option(help="The band's width.")]
Depth = Annotated[int | None, typer.Option(help="Levels of divide and conquer.")]
Header = Annotated[
    bool | None,
    typer.Option("--header/--no-header", help="Whether a table's first row of numbers is a header."),
]
Index = Annotated[bool, typer.Option("--index", help="A table's first column numbers the rows: skip it.")]
MachineName = Annotated[
    str, typer.Option(help="local, gaudi1, gaudi2, kunpeng920-ascend910, wormhole-n300, or a profile file.")
]
Accelerators = Annotated[int | None, typer.Option(help="How many to use; the machine's last is repeated.")]
LowestPrecision = Annotated[
    str | None, typer.Option(help="Let an engine that lacks the data's precision go down to this one.")
]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Run on this Dask cluster, whose workers read .npy or .zarr."),
]
Trace = Annotated[Path | None, typer.Option(help="Write a timeline as Chrome trace JSON, for Perfetto.")]


def lowered(name: str | None) -> Any:
    """A name in any letter case. The library checks it."""
    return name and name.lower()


def check_outputs(outputs: list[Path | None], sources: list[Path]) -> None:
    """Before the work, so that neither it nor an input is lost."""
    taken = [path.resolve() for path in sources]
    for path in filter(None, outputs):
        folder = next(parent for parent in path.resolve().parents if parent.exists()) if path.name else path
        if path.exists() and not path.is_file():
            raise ValueError(f"cannot write {path}: it is a folder or a device")
        if path.resolve() in taken:
            raise ValueError(f"cannot write {path}: it is also an input or another output")
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise PermissionError(f"cannot write {path}: {folder} is not a writable folder")
        taken.append(path.resolve())


def check_plot(path: Path | None) -> None:
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"the plot {path} must end in .png, .svg or .pdf")
