"""Plots, drawn with no display."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from twinyoke.files import open_atomically
from twinyoke.planning.simulator import Schedule


@contextmanager
def new_figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Sizes are in inches. The figure is saved to `path` when the block ends."""
    with rc_context({"text.parse_math": False}):  # Labels quote users' names, which may hold a $.
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        with open_atomically(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower())


def plot_times(
    path: Path,
    title: str,
    axis: str,
    lines: dict[str, list[tuple[int, float]]],
    chosen: tuple[int, float],
    logarithmic: bool,
) -> None:
    with new_figure(path, 9, 5) as figure:
        axes = figure.subplots()
        for number, (name, points) in enumerate(lines.items()):
            axes.plot(*zip(*points, strict=True), marker="osD^v"[number % 5], markersize=4, label=name)
        axes.plot(*chosen, "k*", markersize=14, label="chosen")
        if logarithmic:
            axes.loglog()
            levels = sorted({level for points in lines.values() for level, _ in points})
            axes.set_xticks(levels, [str(level) for level in levels])
            axes.set_xticks([], minor=True)
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(lambda value, _: f"{value:g}" if f"{value:e}"[0] in "235" else "")
        else:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.set_ylim(bottom=0)
        axes.set(xlabel=axis, ylabel="predicted seconds")
        axes.set_title(title, fontsize="medium")
        axes.grid(alpha=0.3)
        figure.legend(loc="outside right upper")


def plot_spectrum(path: Path, title: str, axis: str, values: list[float]) -> None:
    """On a logarithmic scale if they span more than two decades. Zeros are then left out."""
    with new_figure(path, 7, 4.5) as figure:
        axes, positive = figure.subplots(), [value for value in values if value > 0]
        axes.plot(range(1, len(values) + 1), values, marker="." if len(values) <= 200 else "")
        if positive and positive[0] > 100 * positive[-1]:
            axes.set_yscale("log", nonpositive="mask")
            axes.yaxis.set_major_formatter("{x:g}")  # The default writes TeX.
            axes.yaxis.set_minor_formatter("")
        else:
            axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel="number", ylabel=axis)
        axes.set_title(title, fontsize="medium")
        axes.grid(alpha=0.3)


def plot_timelines(path: Path, title: str, schedules: dict[str, Schedule]) -> None:
    with new_figure(path, 9, 5) as figure:
        colours: dict[str, str] = {}
        rows = figure.subplots(len(schedules), sharex=True)
        for axes, (name, schedule) in zip(rows, schedules.items(), strict=True):
            lanes = list(schedule.program.lanes)
            for slot in schedule.slots:
                step = schedule.program.steps[slot.step]
                label = None if step.name in colours else step.name
                colour = colours.setdefault(step.name, f"C{len(colours)}")
                span = [(slot.start, slot.end - slot.start)]
                height = (lanes.index(str(step.lane)) - 0.4, 0.8)
                axes.broken_barh(span, height, color=colour, linewidth=0, label=label)
            axes.set_yticks(range(len(lanes)), lanes)
            axes.set_title(name, fontsize="medium", loc="left")
        axes.set(xlabel="predicted seconds", xlim=0)
        figure.suptitle(title, fontsize="medium")
        figure.legend(loc="outside right upper")
