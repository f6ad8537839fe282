"""An analysis's task graph: the tasks from top to bottom in the program's order, coloured by engine."""

import math
from collections import Counter
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, Patch

from twinyoke.analysis.results import Analysis, Task

from ..display import duration
from ..plots import new_figure

_COLOURS = ("#f9b872", "#9fd89f", "#d7b5e8", "#f4a6a6")
_HOST, _MOVED, _KEPT = "#bcd7f0", "#c62828", "#9e9e9e"
_WIDTH, _ROW = 9.0, 0.36
"""In inches, which are the plot's units too."""


def plot_analysis(path: Path, result: Analysis) -> None:
    parents = {task.within for task in result.tasks}
    leaves = sorted((task for task in result.tasks if task.id not in parents), key=lambda task: task.id)
    with new_figure(path, _WIDTH, 2 + _ROW * (len(leaves) + 1)) as figure:
        _draw(figure, result, leaves)


def _draw(figure: Figure, result: Analysis, leaves: list[Task]) -> None:
    """Arrows on the right go forward. Those on the left go back, to a later pass of a loop."""
    rows = {task.id: -_ROW * number for number, task in enumerate(leaves, 1)}
    last = -_ROW * (len(leaves) + 1)
    axes = figure.subplots()
    axes.set(xlim=(-3, 6), ylim=(last - _ROW / 2, _ROW / 2))
    axes.axis("off")

    def box(height: float, text: str, colour: str) -> None:
        axes.barh(height, 4, 0.8 * _ROW, -2, color=colour, edgecolor="#555555", linewidth=0.5)
        axes.text(0, height, text, ha="center", va="center", fontsize=8)

    engines = sorted({task.engine for task in leaves if task.engine})
    colours = {"host": _HOST} | {name: _COLOURS[at % len(_COLOURS)] for at, name in enumerate(engines)}
    box(0, "inputs", "white")
    box(last, "results", "white")
    for task in leaves:
        runs = f", {task.runs:,} runs" if task.runs > 1 else ""
        text = f"{task.name[:32]} ({task.kind}{runs}): {duration(task.host_seconds)} on the host"
        box(rows[task.id], text, colours[task.engine or "host"])

    offloaded = {rows[task.id] for task in leaves if task.engine}
    edges: Counter[tuple[float, float]] = Counter()
    for flow in result.flows:
        for reader in flow.readers:
            source = 0 if flow.writer is None else rows[flow.writer]
            edges[source, last if reader is None else rows[reader]] += flow.bytes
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
