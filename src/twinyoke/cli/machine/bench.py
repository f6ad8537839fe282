"""`twinyoke bench`"""

from __future__ import annotations

import dataclasses
import enum
import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..display import duration, note, open_console, progress_bars, table
from ..exits import FAULT_FOUND
from ..inputs import AsJson, DeviceName, DTypeName

if TYPE_CHECKING:
    from twinyoke.bench.comparison import Result

_LOOK_SECONDS, _BUSY_PERCENT = 0.3, 25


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
    rounds: Annotated[int, typer.Option(metavar="N", min=2, max=1000, help="Turns that each gets.")] = 3,
    torch_compile: Annotated[
        bool,
        typer.Option("--torch-compile", help="Add the peers that torch compiles, which can take minutes."),
    ] = False,
    device: DeviceName = None,
    dtype: DTypeName = None,
    as_json: AsJson = False,
) -> None:
    """Time our operators against torch, SciPy and transformers on this machine, in about a minute."""
    import psutil
    import torch

    from twinyoke.attention.dispatch import path_name
    from twinyoke.bench import setting
    from twinyoke.bench.running import run_benchmarks
    from twinyoke.models.loading import choose_hardware
    from twinyoke.planning.profiles import local_machine
    from twinyoke.planning.threads import blas_threads

    hardware = choose_hardware(device, dtype, None)
    report: dict[str, Any] = {
        "figures": "measured",
        "device": str(hardware.device),
        "dtype": str(hardware.dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "blas_threads": blas_threads(),
        "kernels": path_name(hardware.device),
        "profile": local_machine().name,
        "busy_percent": psutil.cpu_percent(_LOOK_SECONDS),
        "rounds": rounds,
        "torch_compile": torch_compile,
    }
    if report["busy_percent"] > _BUSY_PERCENT:
        note(f"The CPU is {report['busy_percent']:.0f}% busy, so this will be slow and its figures poor.")
    names = list(dict.fromkeys(families or Family))
    with progress_bars() as progress:
        results = run_benchmarks(
            names, setting.Setting(*hardware, setting.Sizes(), torch_compile), rounds, progress
        )
    if as_json:
        print(json.dumps(report | {"results": results}, default=dataclasses.asdict))
    else:
        _print_results(report, results, names)
    if any(own.ours.fault for own in results):
        sys.exit(FAULT_FOUND)


def _print_results(report: dict[str, Any], results: list[Result], families: list[Family]) -> None:
    def shown(seconds: float | None) -> str:
        return "" if seconds is None else duration(seconds)

    rows = []
    for result in results:
        peer = next((own for own in result.peers if own.name == result.best_peer), None)
        speed = f"{result.speedup:.2f}x" + f" {result.verdict}" * (result.verdict != "faster") if peer else ""
        theirs = [peer.name, shown(peer.seconds)] if peer else ["", ""]
        rows.append(
            [result.work, *theirs, shown(result.ours.seconds), speed, shown(result.ours.first_seconds)]
        )
    console = open_console()
    console.width = console.width if console.is_terminal else 120
    place = f"{report['threads']} threads" if report["device"] == "cpu" else report["device"]
    console.print(f"Measured in {report['dtype']} on {place}, with {report['kernels']} kernels.")
    if Family.linalg in families:
        threads, profile = report["blas_threads"], report["profile"]
        console.print(f"Linear algebra: float64, {threads} threads, planned with the {profile} profile.")
    columns = ["work", "fastest peer", "its time", "ours", "our speed", "our first call"]
    console.print(table(columns, rows), soft_wrap=False)
    console.print("A first call is checked against a reference, and is the only one that includes compiling.")
    for result in results:
        for own in (result.ours, *result.peers):
            if own.fault:
                console.print(f"{result.work}: {own.name} was not timed, because {own.fault}.")
    if not report["torch_compile"] and {Family.attention, Family.fused} & set(families):
        console.print("--torch-compile adds torch.compile and flex_attention, which can be stronger peers.")
