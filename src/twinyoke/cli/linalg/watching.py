"""Run a call of `twinyoke.linalg` as a command's options say, with progress, and report what ran."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console

from twinyoke.devices import TorchDevice
from twinyoke.linalg import Plan
from twinyoke.runtime import record

from ..display import duration, open_console, progress_bars
from ..inputs import lowered
from .cluster import computed

Result = TypeVar("Result")


def options(
    devices: list[str] | None,
    memory: float | None,
    model: str | None,
    refinement: int | None,
    lowest: str | None,
    remote: bool = False,
    **stages: int | None,
) -> dict[str, Any]:
    if memory is not None and not (devices and 1e-9 <= memory < 1e9):
        raise ValueError("--device-memory needs --device, and a positive number of GB")
    limit = None if memory is None else int(memory * 1e9)
    return {
        "plan": Plan(model=lowered(model), refinement=refinement, lowest_precision=lowered(lowest), **stages),
        "devices": [TorchDevice(name, memory_bytes=limit) for name in devices or ()]
        if not remote
        else devices and [(name, limit) for name in devices],
    }


def watch(
    function: Callable[[], Result], trace: Path | None, remote: str | None = None
) -> tuple[Result, dict[str, Any]]:
    """`remote` names the work, if it is for a cluster."""
    if remote:
        return computed(function, remote)
    seen: list[str] = []
    with progress_bars() as update:

        def progress(work: str, share: float) -> None:
            if work not in seen:
                seen.append(work)
                update(work, 0, 100)
            update(work, max(1, round(100 * share)), 100)

        with record(progress) as recording:
            start = time.perf_counter()
            result = function()
            seconds = time.perf_counter() - start
    if trace:
        recording.save_trace(trace)
    runs = [
        {
            "work": run.work,
            "plan": run.plan,
            "seconds": run.seconds,
            "predicted_seconds": run.predicted_seconds,
            "steps": run.steps,
        }
        for run in recording.runs
    ]
    return result, {"seconds": seconds, "runs": runs, "notes": recording.notes}


def print_runs(report: dict[str, Any]) -> Console:
    console = open_console()
    alike: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for run in report["runs"]:
        alike.setdefault((run["work"], run["plan"]), []).append(run)
    for (work, plan), runs in alike.items():
        keys = {"seconds": "measured", "predicted_seconds": "predicted"}
        figures = (f"{duration(sum(run[key] for run in runs))} {keys[key]}" for key in keys if key in runs[0])
        times = f", {len(runs)} times" if len(runs) > 1 else ""
        console.print(f"{work}{times}\n  {plan}: {', '.join(figures)}")
    for message in report["notes"]:
        console.print(f"Note: {message}.")
    return console
