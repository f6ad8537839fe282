"""Run experiments within a budget, and turn their times into rates."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from twinyoke.planning.cost import Work
from twinyoke.planning.machine import DType, OpClass

Result = TypeVar("Result")

_VISIT = 0.02
"""Seconds for which a short experiment is repeated, so that caches and threads are warm."""


class Experiment(NamedTuple):
    run: Callable[[], None]
    growth: float = 0.0
    """How many times longer than the experiment before it this is likely to take; 0 if it must run."""


def run_in_rounds(
    experiments: Sequence[Experiment], seconds: float, progress: Callable[[float], None]
) -> None:
    """Each round visits them all, so a burst of noise spoils only one of an experiment's samples.

    An experiment that would take a tenth of the budget is left out, and with it the larger ones after it.
    """
    begin, quickest = time.perf_counter(), [float("inf")] * len(experiments)
    for turn in range(1000):
        for number, experiment in enumerate(experiments):
            start = time.perf_counter()
            progress(min(1.0, (start - begin) / seconds))
            if turn and start - begin > seconds:
                return
            if not experiment.growth or quickest[number - 1] * experiment.growth < seconds / 10:
                experiment.run()
                quickest[number] = min(quickest[number], time.perf_counter() - start)


def repeat(function: Callable[[], Result]) -> list[tuple[float, Result]]:
    """Times and results of one visit. The first run warms up, and counts only if it is alone."""
    runs: list[tuple[float, Result]] = []
    begin = time.perf_counter()
    while len(runs) < 50 and (start := time.perf_counter()) - begin < _VISIT:
        result = function()
        runs.append((time.perf_counter() - start, result))
    return runs[1:] or runs


def median_seconds(function: Callable[[], object]) -> float:
    return statistics.median(seconds for seconds, _ in repeat(lambda: function() is None))


class Rates:
    """Samples of work and its time, as an engine's table of rates."""

    def __init__(self) -> None:
        self._samples: dict[tuple[OpClass, DType, int], list[float]] = {}

    def add(self, work: Work, seconds: float, units: int = 1) -> None:
        """`seconds` on one unit, with `units` of them at work."""
        key = work.op, work.dtype, max(1, round(work.size))
        self._samples.setdefault(key, []).append(units * work.operations / seconds)

    def table(self, *ops: OpClass) -> dict[OpClass, dict[DType, dict[int, float]]]:
        table: dict[OpClass, dict[DType, dict[int, float]]] = {}
        for (op, dtype, size), samples in sorted(self._samples.items()):
            if op in ops:
                table.setdefault(op, {}).setdefault(dtype, {})[size] = typical(samples)
        return table


def typical(samples: Sequence[float]) -> float:
    return float(f"{statistics.median(samples):.4g}")
