"""Call `twinyoke.linalg` as a command's options say, with progress bars, and collect what ran."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from twinyoke.devices import TorchDevice
from twinyoke.linalg import Plan
from twinyoke.runtime import record
from twinyoke.runtime.cluster.extra import require_installed
from twinyoke.timing import timed

from ..display import progress_bars
from ..inputs import lowered
from .options import RunOptions

Result = TypeVar("Result")
_RUN_KEYS = ("work", "plan", "seconds", "predicted_seconds", "steps")


def library_keywords(
    options: RunOptions,
    model: str | None,
    refinement: int | None = None,
    on_cluster: bool = False,
    **svd: int | None,
) -> dict[str, Any]:
    """The `plan=` and `devices=` of the call. `svd` has the band and the depth."""
    device_names, gigabytes, lowest = options.device, options.device_memory, options.lowest_precision
    if gigabytes is not None and not (device_names and 1e-9 <= gigabytes < 1e9):
        raise ValueError("--device-memory needs --device, and a positive number of GB")
    limit = None if gigabytes is None else int(gigabytes * 1e9)
    plan = Plan(model=lowered(model), refinement=refinement, lowest_precision=lowered(lowest), **svd)
    if on_cluster:  # The workers open the devices, which this machine may lack.
        return {"plan": plan, "devices": device_names and [(name, limit) for name in device_names]}
    return {"plan": plan, "devices": [TorchDevice(name, memory_bytes=limit) for name in device_names or ()]}


def connection(scheduler: str | None, trace: Path | None) -> AbstractContextManager[object]:
    """Connects to the Dask cluster, if there is one."""
    if scheduler is None:
        return nullcontext()
    require_installed("dask", "distributed")
    from twinyoke.runtime.cluster.client import connected

    if trace:
        raise ValueError("--trace is for one machine; Dask's dashboard shows a cluster's timeline")
    return connected(scheduler)


def run(
    function: Callable[[], Result], trace: Path | None, cluster_work: str | None = None
) -> tuple[Result, dict[str, Any]]:
    """The result and the report. `cluster_work` describes the call, if it is for a cluster."""
    if cluster_work:
        return _run_on_cluster(function, cluster_work)
    seen: list[str] = []
    with progress_bars() as update:

        def progress(work: str, share: float) -> None:
            if work not in seen:
                seen.append(work)
                update(work, 0, 100)
            update(work, max(1, round(100 * share)), 100)

        with record(progress) as recording:
            seconds, result = timed(function)
    if trace:
        recording.save_trace(trace)
    runs = [{key: getattr(recorded, key) for key in _RUN_KEYS} for recorded in recording.runs]
    return result, {"seconds": seconds, "runs": runs, "notes": recording.notes}


def _run_on_cluster(function: Callable[[], Result], work: str) -> tuple[Result, dict[str, Any]]:
    from twinyoke.runtime.cluster.client import persist

    with progress_bars() as update:
        result, (seconds, threads, notes) = persist(function, lambda done, total: update(work, done, total))
    plan = f"overlap, on {len(threads)} workers with {sum(threads)} threads in all"
    runs = [{"work": work, "plan": plan, "seconds": seconds}]
    return result, {"seconds": seconds, "runs": runs, "notes": notes}
