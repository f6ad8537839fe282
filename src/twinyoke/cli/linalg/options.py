"""The options that the linear algebra commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from ..inputs import AsJson, LowestPrecision, Trace, option

MatrixFile = Annotated[
    Path, typer.Argument(metavar="A", help="A positive definite matrix: .npy, .mtx or .csv.")
]
Triangle = Annotated[str | None, typer.Option(help="Read only A's lower or upper triangle.")]
Header = Annotated[bool | None, typer.Option(help="Whether a table's first row of numbers is a header.")]
Index = Annotated[bool, typer.Option("--index", help="A table's first column numbers the rows: skip it.")]
Scheduler = Annotated[
    str | None, option("ADDRESS", "Run on this Dask cluster, whose workers read .npy or .zarr.")
]


@dataclass(frozen=True)
class RunOptions:
    device: Annotated[
        list[str] | None, typer.Option(help="A torch device that may take work; repeatable.")
    ] = None
    device_memory: Annotated[float | None, typer.Option(help="GB that tiles may take on each device.")] = None
    lowest_precision: LowestPrecision = None
    trace: Trace = None
    as_json: AsJson = False
