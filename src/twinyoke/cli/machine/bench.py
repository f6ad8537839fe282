"""`twinyoke bench`"""

from __future__ import annotations

import enum
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..display import duration, note, print_json, progress_bars, show, table
from ..exits import FAULT_FOUND
from ..inputs import AsJson, DeviceName, DTypeName, option

if TYPE_CHECKING:
    from twinyoke.bench.comparison import Result

_BUSY_PERCENT = 25


class Family(enum.StrEnum):
    attention = enum.auto()
    fused = enum.auto()
    model = enum.auto()
    linalg = enum.auto()


def bench(
    families: Annotated[
        list[Family] | None,
        typer.Argument(help="The families to run.", case_sensitive=False, show_default="all"),
    ] = None,
    rounds: Annotated[int, option("N", "Times that each implementation is timed.", min=2, max=1000)] = 3,
    torch_compile: Annotated[
        bool,
        typer.Option("--torch-compile", help="Add the baselines that torch compiles. It can take minutes."),
    ] = False,
    device: DeviceName = None,
    dtype: DTypeName = None,
    as_json: AsJson = False,
) -> None:
    """Time our operators against torch, SciPy and transformers on this machine, in about a minute."""
    from twinyoke.bench import setting
    from twinyoke.bench.running import describe_conditions, run_benchmarks
    from twinyoke.models.loading import choose_hardware

    hardware = choose_hardware(device, dtype, None)
    report = describe_conditions(*hardware) | {"rounds": rounds, "torch_compile": torch_compile}
    if report["busy_percent"] > _BUSY_PERCENT:
        note(f"The CPU is {report['busy_percent']:.0f}% busy, so this will be slow and its figures poor.")
    names = list(dict.fromkeys(families or Family))
    with progress_bars() as progress:
        results = run_benchmarks(
            names, setting.Setting(*hardware, setting.Sizes(), torch_compile), rounds, progress
        )
    if as_json:
        print_json(report | {"results": results})
    else:
        _print_results(report, results, names)
    if any(result.ours.fault for result in results):
        sys.exit(FAULT_FOUND)


def _print_results(report: dict[str, Any], results: list[Result], families: list[Family]) -> None:
    def shown(seconds: float | None) -> str:
        return "" if seconds is None else duration(seconds)

    rows = []
    for result in results:
        best = next((timing for timing in result.peers if timing.name == result.best_peer), None)
        verdict = "" if result.verdict == "faster" else f" {result.verdict}"
        speed = f"{result.speedup:.2f}x{verdict}" if best else ""
        theirs = [best.name, shown(best.seconds)] if best else ["", ""]
        ours = shown(result.ours.seconds)
        rows.append([result.work, *theirs, ours, speed, shown(result.ours.first_seconds)])
    place = f"{report['threads']} threads" if report["device"] == "cpu" else report["device"]
    show(f"Measured in {report['dtype']} on {place}, with {report['kernels']} kernels.")
    if Family.linalg in families:
        threads, profile = report["blas_threads"], report["profile"]
        show(f"Linear algebra: float64, {threads} threads, planned with the {profile} profile.")
    columns = ["work", "fastest baseline", "its time", "ours", "our speed", "our first call"]
    show(table(columns, rows), min_width=0 if sys.stdout.isatty() else 120)
    show("A first call is checked against a reference, and is the only one that includes compiling.")
    for result in results:
        for side in (result.ours, *result.peers):
            if side.fault:
                show(f"{result.work}: {side.name} was not timed, because {side.fault}.")
    if not report["torch_compile"] and {Family.attention, Family.fused} & set(families):
        show("--torch-compile adds torch.compile and flex_attention, which can be stronger baselines.")
