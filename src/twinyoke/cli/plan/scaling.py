"""`twinyoke plan ... --nodes`"""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .predictions import marked_time, print_plan, save_files

if TYPE_CHECKING:
    from twinyoke.planning.machine import Link
    from twinyoke.planning.network import Scale
    from twinyoke.planning.report import Report

Nodes = Annotated[
    int | None, typer.Option(help="Predict scaling to this many copies of the machine, up to 64.")
]
Network = Annotated[
    float | None, typer.Option(help="GB/s of each node's link. Default: the profile's, or 1.25.")
]


def link_of(nodes: int | None, gigabytes: float | None) -> Link | None:
    from twinyoke.planning.network import ASSUMED_NETWORK

    if gigabytes is None:
        return None
    if nodes is None or not 1e-9 <= gigabytes < math.inf:
        raise ValueError("--network needs --nodes, and a positive number of GB/s")
    return ASSUMED_NETWORK.model_copy(update={"bandwidth": gigabytes * 1e9})


def show_scaling(report: Report[Scale], plot: Path | None, trace: Path | None, as_json: bool) -> None:
    chosen, scales = report.chosen, report.candidates
    rows = [
        [
            str(own.nodes),
            marked_time(own, chosen),
            f"{own.speedup:.1f}x",
            f"{own.bytes_moved / 1e9:.3g}",
            own.bound,
        ]
        for own in scales
    ]
    summary, lines = (
        f"{chosen.nodes} node{'s' * (chosen.nodes > 1)}",
        {"predicted": [(own.nodes, own.seconds) for own in scales]},
    )
    save_files(report, summary, plot, trace, lines, "nodes", chosen.nodes)
    print_plan(
        report, summary, ["nodes", "predicted", "speed-up", "GB over the links", "bound by"], rows, as_json
    )
