"""An analysis as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.filesize import decimal

from ..display import duration, show, show_notes, table

if TYPE_CHECKING:
    from twinyoke.analysis.results import Analysis, Task


def print_analysis(result: Analysis) -> None:
    total = result.total
    flops = f"{total.counted_flops:,} floating-point operations"
    if total.flops is None:
        flops = f"an unknown number of floating-point operations ({total.counted_flops:,} were counted)"
    elif any(unknown.counted == "at its most" for unknown in result.unknowns):
        flops = f"at most {flops}"
    show(
        f"{result.entry}: {flops}; it reads {decimal(total.bytes_read)} and writes "
        f"{decimal(total.bytes_written)}."
    )
    for precision, classes in total.operations.items():
        show(f"  {precision}: " + ", ".join(f"{count:,} {name}" for name, count in classes.items()))
    show(f"Predicted for {result.machine}. Profile: {result.source}")

    alike: dict[tuple[str, ...], list[Task]] = {}
    for task in result.tasks:
        if task.kind != "statements" or task.host_seconds > 0.01 * result.host_seconds:
            key = task.name, task.function, str(task.lines), task.reason, f"{task.host_seconds:.1e}"
            alike.setdefault(key, []).append(task)
    columns = ["task", "lines", "kind", "runs", "flops", "on host", "on device", "where", "why"]
    show(table(columns, map(_row, alike.values())), min_width=130)

    part = "" if total.flops is not None else ", for the work that was counted"
    show(f"On the host, as written: {duration(result.host_seconds)}{part}.")
    if result.library_seconds < 0.9 * result.host_seconds:
        show(f"On the host, with a tuned library on all cores: {duration(result.library_seconds)}.")
    if result.chosen:
        names = ", ".join(dict.fromkeys(task.name for task in result.tasks if task.id in result.chosen))
        show(
            f"Chosen (*): {names}, on {result.accelerators} x {result.accelerator}, moving "
            f"{decimal(result.bytes_moved)}.\nWith them: {duration(result.seconds)}, a predicted speed-up of "
            f"{result.speedup:,.{0 if result.speedup > 100 else 2}f}x."
        )
    else:
        show("Chosen: nothing, so the predicted speed-up is 1x.")
    show(f"Bound by {result.bound}.")
    for name, line, call in dict.fromkeys((task.function, task.lines[0], task.call) for task in result.tasks):
        if call:
            show(
                f"The work at line {line} of {name} has the counts of this call; "
                f"check its triangle and signs:\n  {call}"
            )
    for unknown in result.unknowns:
        counted = (
            "its array has no known size" if unknown.counted == "no size" else f"it is {unknown.counted}"
        )
        option = f" Supply it with {unknown.option}" if unknown.option else ""
        show(f"Unknown, at line {unknown.line} of {unknown.function}: {unknown.what}; {counted}.{option}")
    show_notes(result.notes)


def _row(tasks: list[Task]) -> list[str]:
    """One row for tasks that are alike. Its figures are for one task, not for their sum."""
    task = tasks[0]
    name = f"{task.name} (x{len(tasks)})" if len(tasks) > 1 else task.name
    return [
        f"{name} *" if task.reason == "chosen" else name,
        "-".join(map(str, dict.fromkeys(task.lines))),
        task.kind,
        f"{task.runs:,}",
        "unknown" if task.total.flops is None else f"{task.total.flops:.3g}",
        duration(task.host_seconds),
        "" if task.device_seconds is None else duration(task.device_seconds),
        task.engine or task.place,
        "" if task.reason == "chosen" else task.reason,
    ]
