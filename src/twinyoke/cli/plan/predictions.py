"""What the `plan` commands share: their options, files and tables."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..display import duration, open_console, table
from ..inputs import check_outputs, check_plot

if TYPE_CHECKING:
    from twinyoke.planning.report import Report

Plot = Annotated[Path | None, typer.Option(help="Plot the candidates' times to a .png, .svg or .pdf file.")]


def marked_time(candidate: Any, chosen: Any) -> str:
    return "" if candidate is None else duration(candidate.seconds) + " *" * (candidate is chosen)


def check_files(plot: Path | None, trace: Path | None, machine: str) -> None:
    check_outputs([plot, trace], [Path(machine)])
    check_plot(plot)


def save_files(
    report: Report[Any],
    summary: str,
    plot: Path | None,
    trace: Path | None,
    lines: dict[str, list[tuple[int, float]]],
    axis: str,
    chosen: int,
) -> None:
    if plot:
        from ..plots import plot_times

        title = f"{report.work}\npredicted for {report.machine.name}"
        plot_times(
            plot, title, axis, lines, (chosen, report.chosen.seconds), logarithmic=axis != "window heads"
        )
    if trace:
        from twinyoke.runtime.trace import Timeline, write_trace

        schedule = report.schedule
        write_trace(
            trace, [Timeline("predicted", f"{report.work}: {summary}", schedule.program, schedule.slots)]
        )


def print_plan(
    report: Report[Any],
    summary: str,
    columns: list[str],
    rows: list[list[str]],
    as_json: bool,
    more: dict[str, float] | None = None,
) -> None:
    machine, chosen = report.machine, report.chosen
    if as_json:
        content = {
            "work": report.work,
            "machine": machine.name,
            "source": machine.source,
            "figures": "predicted",
            "chosen": dataclasses.asdict(chosen),
            "candidates": [dataclasses.asdict(own) for own in report.candidates],
            "notes": report.notes,
        }
        print(json.dumps(content | (more or {})))
        return
    console, candidates = open_console(), table(columns, rows)
    console.width = max(console.width, 16 * len(columns), 120)
    console.print(f"Predicted for {machine.name}: {report.work}\nProfile: {machine.source}")
    console.print(candidates, soft_wrap=False)
    console.print(f"Chosen (*): {summary}; {duration(chosen.seconds)}, predicted.\nBound by {chosen.bound}.")
    for message in report.notes:
        console.print(f"Note: {message}.")
