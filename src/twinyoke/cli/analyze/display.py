"""An analysis as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.filesize import decimal

from ..display import duration, open_console, table

if TYPE_CHECKING:
    from twinyoke.analysis.results import Analysis, Task


def print_analysis(result: Analysis) -> None:
    console, total = open_console(), result.total
    console.width = max(console.width, 130)
    flops = f"{total.counted_flops:,} floating-point operations"
    if total.flops is None:
        flops = f"an unknown number of floating-point operations ({total.counted_flops:,} were counted)"
    elif any(own.counted == "at its most" for own in result.unknowns):
        flops = f"at most {flops}"
    console.print(
        f"{result.entry}: {flops}; it reads {decimal(total.bytes_read)} and writes "
        f"{decimal(total.bytes_written)}."
    )
    for precision, classes in total.operations.items():
        console.print(f"  {precision}: " + ", ".join(f"{own:,} {name}" for name, own in classes.items()))
    console.print(f"Predicted for {result.machine}. Profile: {result.source}")

    alike: dict[tuple[str, ...], list[Task]] = {}
    for task in result.tasks:
        if task.kind != "statements" or task.host_seconds > 0.01 * result.host_seconds:
            key = task.name, task.function, str(task.lines), task.reason, f"{task.host_seconds:.1e}"
            alike.setdefault(key, []).append(task)
    columns = ["task", "lines", "kind", "runs", "flops", "on host", "on device", "where", "why"]
    console.print(table(columns, map(_row, alike.values())), soft_wrap=False)

    part = "" if total.flops is not None else ", for the work that was counted"
    console.print(f"On the host, as written: {duration(result.host_seconds)}{part}.")
    if result.library_seconds < 0.9 * result.host_seconds:
        console.print(f"On the host, with a tuned library on all cores: {duration(result.library_seconds)}.")
    if result.chosen:
        names = ", ".join(dict.fromkeys(own.name for own in result.tasks if own.id in result.chosen))
        console.print(
            f"Chosen (*): {names}, on {result.accelerators} x {result.accelerator}, moving "
            f"{decimal(result.bytes_moved)}.\nWith them: {duration(result.seconds)}, a predicted speed-up of "
            f"{result.speedup:,.{0 if result.speedup > 100 else 2}f}x."
        )
    else:
        console.print("Chosen: nothing, so the predicted speed-up is 1x.")
    console.print(f"Bound by {result.bound}.")
    for name, line, call in dict.fromkeys((own.function, own.lines[0], own.call) for own in result.tasks):
        if call:
            console.print(
                f"The work at line {line} of {name} has the counts of this call; "
                f"check its triangle and signs:\n  {call}"
            )
    for own in result.unknowns:
        counted = {"no size": "its array has no known size"}.get(own.counted, f"it is {own.counted}")
        option = f" Supply it with {own.option}" if own.option else ""
        console.print(f"Unknown, at line {own.line} of {own.function}: {own.what}; {counted}.{option}")
    for message in result.notes:
        console.print(f"Note: {message}.")


def _row(tasks: list[Task]) -> list[str]:
    """The figures are those of each."""
    task = tasks[0]
    return [
        task.name + f" (x{len(tasks)})" * (len(tasks) > 1) + " *" * (task.reason == "chosen"),
        "-".join(map(str, dict.fromkeys(task.lines))),
        task.kind,
        f"{task.runs:,}",
        "unknown" if task.total.flops is None else f"{task.total.flops:.3g}",
        duration(task.host_seconds),
        "" if task.device_seconds is None else duration(task.device_seconds),
        task.engine or task.place,
        "" if task.reason == "chosen" else task.reason,
    ]
