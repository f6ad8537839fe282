"""The options that the linear algebra commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from ..inputs import AsJson, LowestPrecision, Trace, option

MatrixFile = Annotated[
    Path, typer.Argument(metavar="A", help="A positive definite matrix: .npy, .mtx or .csv.")
]
Triangle = Annotated[str | None, typer.Option(help="Read only A's lower or upper triangle.")]
Scheduler = Annotated[
    str | None, option("ADDRESS", "Run on this Dask cluster, whose workers read .npy or .zarr.")
]


def table_option(help: str, *names: str, metavar: str | None = None, **limits: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel="Reading a table", **limits)


@dataclass(frozen=True)
class ReadOptions:
    """The fields of `io.table_layout.TableOptions`, as the command line spells them."""

    header: Annotated[bool | None, table_option("Whether the first row of numbers is a header.")] = None
    index: Annotated[bool | None, table_option("Whether a first column of numbers is labels.")] = None
    comments: Annotated[bool | None, table_option("Whether a row that starts with # is a comment.")] = None
    skip_totals: Annotated[
        bool | None, table_option("Rows and columns such as Total.", "--skip-totals/--keep-totals")
    ] = None
    decimal: Annotated[str | None, table_option("The decimal mark: point or comma.", metavar="MARK")] = None
    separator: Annotated[str | None, table_option("comma, semicolon, tab, bar or space.", metavar="NAME")] = (
        None
    )
    skip_line: Annotated[
        list[int] | None, table_option("Leave out this line; repeatable.", metavar="N", min=1)
    ] = None
    skip_column: Annotated[
        list[str] | None,
        table_option("Leave out this column, by name or from 1; repeatable.", metavar="NAME"),
    ] = None


@dataclass(frozen=True)
class RunOptions:
    device: Annotated[
        list[str] | None, typer.Option(help="A torch device that may take work; repeatable.")
    ] = None
    device_memory: Annotated[float | None, typer.Option(help="GB that tiles may take on each device.")] = None
    lowest_precision: LowestPrecision = None
    trace: Trace = None
    as_json: AsJson = False
