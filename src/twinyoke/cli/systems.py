"""What `cholesky` and `solve` share: a Hermitian matrix from a file, a watched run, and its report."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from twinyoke.devices import TorchDevice
from twinyoke.devices.blas import Array
from twinyoke.linalg import Plan
from twinyoke.linalg.operands import require_finite
from twinyoke.runtime import record

from .display import duration, open_console, progress_bars
from .inputs import lowered
from .matrix_files import read_matrix

_BLOCK = 256


def read_hermitian(path: Path, triangle: str | None) -> Array:
    """The library reads one triangle, so a file that is not symmetric would give a wrong answer."""
    triangle = lowered(triangle)
    if triangle not in (None, "lower", "upper"):
        raise ValueError(f"--triangle must be lower or upper, not {triangle!r}")
    a = read_matrix(path, "square", gaps=bool(triangle))
    if a.ndim != 2 or a.shape[0] != a.shape[1]:
        raise ValueError(f"expected a square matrix, but {path} has shape {a.shape}")
    view, tolerance = a.T if triangle == "upper" else a, np.sqrt(np.finfo(a.dtype).eps)
    roots = np.sqrt(np.abs(a.diagonal()))
    for top in range(0, len(a), _BLOCK):
        stop = min(top + _BLOCK, len(a))
        kept, mirror = view[top:stop, :stop], view[:stop, top:stop].T
        if triangle:
            np.copyto(mirror, kept.conj(), where=np.tri(stop - top, stop, top - 1, np.bool_))
        require_finite(kept, str(path))
        require_finite(mirror, str(path))
        with np.errstate(over="ignore"):
            sizes = np.maximum(roots[top:stop, None] * roots[:stop], np.abs(kept))
            differs = np.abs(kept - mirror.conj()) > tolerance * sizes
        if differs.any():
            i, j = np.argwhere(differs)[0] + (top, 0)
            if i == j:
                raise ValueError(f"{path} is not Hermitian: its diagonal holds {a[i, i]:g} in row {i + 1}")
            raise ValueError(
                f"{path} is not {'Hermitian' if a.dtype.kind == 'c' else 'symmetric'}: "
                f"row {i + 1}, column {j + 1} is {a[i, j]:g}, "
                f"and row {j + 1}, column {i + 1} is {a[j, i]:g}; "
                "if it holds one triangle, pass --triangle lower or --triangle upper"
            )
    return a


def options(
    devices: list[str] | None,
    memory: float | None,
    model: str | None,
    refinement: int | None,
    lowest: str | None,
) -> dict[str, Any]:
    if memory is not None and not (devices and 1e-9 <= memory < 1e9):
        raise ValueError("--device-memory needs --device, and a positive number of GB")
    limit = None if memory is None else int(memory * 1e9)
    return {
        "plan": Plan(model=lowered(model), refinement=refinement, lowest_precision=lowered(lowest)),
        "devices": [TorchDevice(name, memory_bytes=limit) for name in devices or ()],
    }


def watch(function: Callable[[], Array], trace: Path | None) -> tuple[Array, dict[str, Any]]:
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


def largest_entry(a: Array) -> float:
    """Of a positive definite matrix. Dividing by it keeps norms from overflowing."""
    return float(np.abs(a.diagonal()).max(initial=np.finfo(a.dtype).tiny))


def print_result(report: dict[str, Any], residual: str, written: str, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report))
        return
    console = open_console()
    alike: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for run in report["runs"]:
        alike.setdefault((run["work"], run["plan"]), []).append(run)
    for (work, plan), runs in alike.items():
        measured, predicted = (
            duration(sum(run[key] for run in runs)) for key in ("seconds", "predicted_seconds")
        )
        times = f", {len(runs)} times" if len(runs) > 1 else ""
        console.print(f"{work}{times}\n  {plan}: {measured} measured, {predicted} predicted")
    for message in report["notes"]:
        console.print(f"Note: {message}.")
    console.print(f"Relative residual {residual}: {report['residual']:.2g}")
    console.print(f"Wrote {written} to {report['out']}")
