"""An analysis's task graph: the tasks from top to bottom in the program's order, coloured by engine."""

import math
from collections import Counter
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, Patch

from twinyoke.analysis.results import Analysis

from ..display import duration
from ..plots import save

_COLOURS = ("#f9b872", "#9fd89f", "#d7b5e8", "#f4a6a6")
_HOST, _MOVED, _KEPT = "#bcd7f0", "#c62828", "#9e9e9e"
_WIDTH, _ROW = 9.0, 0.36
"""In inches, which are the plot's units too."""


@rc_context({"text.parse_math": False})  # Labels quote the user's names.
def plot_analysis(path: Path, result: Analysis) -> None:
    """Arrows on the right go forward. Those on the left go back, to a later pass of a loop."""
    holders = {own.within for own in result.tasks}
    pieces = sorted((own for own in result.tasks if own.id not in holders), key=lambda own: own.id)
    rows = {own.id: -_ROW * number for number, own in enumerate(pieces, 1)}
    last = -_ROW * (len(pieces) + 1)
    figure = Figure(figsize=(_WIDTH, 2 - last), layout="constrained")
    axes = figure.subplots()
    axes.set(xlim=(-3, 6), ylim=(last - _ROW / 2, _ROW / 2))
    axes.axis("off")

    def box(height: float, text: str, colour: str) -> None:
        axes.barh(height, 4, 0.8 * _ROW, -2, color=colour, edgecolor="#555555", linewidth=0.5)
        axes.text(0, height, text, ha="center", va="center", fontsize=8)

    engines = sorted({own.engine for own in pieces if own.engine})
    colours = {"host": _HOST} | {name: _COLOURS[at % len(_COLOURS)] for at, name in enumerate(engines)}
    box(0, "inputs", "white")
    box(last, "results", "white")
    for own in pieces:
        runs = f", {own.runs:,} runs" * (own.runs > 1)
        text = f"{own.name[:32]} ({own.kind}{runs}): {duration(own.host_seconds)} on the host"
        box(rows[own.id], text, colours[own.engine or "host"])

    offloaded = {rows[own.id] for own in pieces if own.engine}
    edges: Counter[tuple[float, float]] = Counter()
    for flow in result.flows:
        for reader in flow.readers:
            edges[
                0 if flow.writer is None else rows[flow.writer], last if reader is None else rows[reader]
            ] += flow.bytes
    for (start, end), size in edges.items():
        side, length = 2 if end < start else -2, abs(end - start)
        reach = (3.8 if side > 0 else 0.9) * math.sqrt(length / -last) * min(1.0, -last / 4)
        arrow = FancyArrowPatch(
            (side, start),
            (side, end),
            arrowstyle="-|>",
            connectionstyle=f"arc3,rad={-2 * reach / length}",
            mutation_scale=8,
            linewidth=0.4 + 2 * math.sqrt(size / max(edges.values())),
            color=_MOVED if (start in offloaded) != (end in offloaded) else _KEPT,
            alpha=0.7,
        )
        axes.add_patch(arrow)
    handles = [Patch(color=colour, label=name) for name, colour in colours.items()]
    lines = {"data that crosses the link": _MOVED, "data that stays": _KEPT}
    figure.legend(
        handles=[*handles, *(Line2D([], [], color=colour, label=name) for name, colour in lines.items())],
        loc="outside lower center",
        ncols=3,
        fontsize="small",
    )
    times = f"{duration(result.host_seconds)} on the host, {duration(result.seconds)} as placed"
    axes.set_title(f"{result.entry}, predicted for {result.machine}\n{times}", fontsize="medium")
    save(figure, path)
