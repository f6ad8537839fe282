"""What the `plan` commands share: their options, files and tables."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from ..display import duration, print_json, show, show_notes, table
from ..inputs import AsJson, LowestPrecision, MachineName, Plot, Trace, check_outputs, lowered

if TYPE_CHECKING:
    from twinyoke.planning.report import Report
    from twinyoke.planning.simulator import Schedule

Accelerators = Annotated[int | None, typer.Option(help="How many to use; the machine's last is repeated.")]
MatrixType = Annotated[str, typer.Option(help="float32, float64, complex64 or complex128.")]
TensorType = Annotated[str | None, typer.Option(help="Default: the best that the machine has, from float32.")]


@dataclasses.dataclass(frozen=True)
class PlanOptions:
    machine: MachineName = "local"
    lowest_precision: LowestPrecision = None
    plot: Plot = None
    trace: Trace = None
    as_json: AsJson = False

    def __post_init__(self) -> None:
        check_outputs([self.trace], [Path(self.machine)], self.plot)

    @property
    def lowest(self) -> Any:
        return lowered(self.lowest_precision)


class Curves(NamedTuple):
    """Predicted seconds against the setting `axis`, whose chosen value is `chosen`."""

    axis: str
    lines: dict[str, list[tuple[int, float]]]
    chosen: int
    logarithmic: bool = True


def marked_time(candidate: Any, chosen: Any) -> str:
    return "" if candidate is None else duration(candidate.seconds) + (" *" if candidate is chosen else "")


def plot_title(report: "Report[Any]") -> str:
    return f"{report.work}\npredicted for {report.machine.name}"


def save_trace(path: Path, title: str, schedules: "dict[str, Schedule]") -> None:
    from twinyoke.runtime.trace import Timeline, write_trace

    write_trace(path, [Timeline(name, title, run.program, run.slots) for name, run in schedules.items()])


def save_files(report: "Report[Any]", options: PlanOptions, summary: str, curves: Curves) -> None:
    from twinyoke.files import replaced_together

    with replaced_together([options.plot, options.trace]):
        if options.plot:
            from ..plots import plot_times

            chosen = (curves.chosen, report.chosen.seconds)
            plot_times(
                options.plot, plot_title(report), curves.axis, curves.lines, chosen, curves.logarithmic
            )
        if options.trace:
            save_trace(options.trace, f"{report.work}: {summary}", {"predicted": report.schedule})


def print_plan(
    report: "Report[Any]",
    as_json: bool,
    summary: str,
    columns: list[str],
    rows: list[list[str]],
    **more: float,
) -> None:
    """`more` has further keys for the JSON."""
    machine, chosen = report.machine, report.chosen
    if as_json:
        about = {"work": report.work, "machine": machine.name, "source": machine.source}
        choice = {"chosen": chosen, "candidates": report.candidates, "notes": report.notes}
        print_json({**about, "figures": "predicted", **choice, **more})
        return
    show(f"Predicted for {machine.name}: {report.work}", f"Profile: {machine.source}")
    show(table(columns, rows), min_width=max(16 * len(columns), 120))
    show(f"Chosen (*): {summary}; {duration(chosen.seconds)}, predicted.", f"Bound by {chosen.bound}.")
    show_notes(report.notes)
