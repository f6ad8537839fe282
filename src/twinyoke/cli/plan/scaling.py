"""`twinyoke plan ... --nodes`"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated

import typer

from .predictions import Curves, PlanOptions, marked_time, print_plan, save_files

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


def show_scaling(report: Report[Scale], options: PlanOptions) -> None:
    chosen, rows, points = report.chosen, [], []
    for scale in report.candidates:
        speedup, gigabytes = f"{scale.speedup:.1f}x", f"{scale.bytes_moved / 1e9:.3g}"
        rows.append([str(scale.nodes), marked_time(scale, chosen), speedup, gigabytes, scale.bound])
        points.append((scale.nodes, scale.seconds))
    columns = ["nodes", "predicted", "speed-up", "GB over the links", "bound by"]
    summary = "1 node" if chosen.nodes == 1 else f"{chosen.nodes} nodes"
    save_files(report, options, summary, Curves("nodes", {"predicted": points}, chosen.nodes))
    print_plan(report, options.as_json, summary, columns, rows)
