"""Run experiments within a budget, and turn their times into rates."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from twinyoke.planning.cost import Work
from twinyoke.planning.machine import DType, OpClass
from twinyoke.timing import in_turns, seconds_of

GROWTH = 6.0
"""How much longer an experiment takes when its size doubles: eight times the work, at a better rate."""
_MOST_ROUNDS = 1000


class Experiment(NamedTuple):
    run: Callable[[], None]
    growth: float = 0.0
    """How many times longer than the experiment before it this is likely to take; 0 if it must run."""


def run_experiments(
    experiments: Sequence[Experiment], seconds: float, progress: Callable[[float], None]
) -> None:
    """In turns. One that would take a tenth of `seconds` is left out, and so are the larger ones after it."""
    quickest = [math.inf] * len(experiments)

    def visit(number: int) -> None:
        run, growth = experiments[number]
        if not growth or quickest[number - 1] * growth < seconds / 10:
            quickest[number] = min(quickest[number], seconds_of(run))

    in_turns([partial(visit, number) for number in range(len(experiments))], _MOST_ROUNDS, seconds, progress)


class Rates:
    """Samples of work and its time, as an engine's table of rates."""

    def __init__(self) -> None:
        self._samples: dict[tuple[OpClass, DType, int], list[float]] = {}

    def add(self, work: Work, seconds: float, units: int = 1) -> None:
        """`seconds` on one unit, with `units` of them at work."""
        key = work.op, work.dtype, max(1, round(work.size))
        self._samples.setdefault(key, []).append(units * work.operations / seconds)

    def add_pooled(self, timed: list[tuple[Work, float]], units: int, bucket: Callable[[float], int]) -> None:
        """One sample for each op class and `bucket` of sizes: the total, as a schedule's length is a sum."""
        pools: dict[tuple[OpClass, DType, int], list[tuple[Work, float]]] = {}
        for work, seconds in timed:
            pools.setdefault((work.op, work.dtype, bucket(work.size)), []).append((work, seconds))
        for (op, dtype, _), pool in pools.items():
            operations = sum(work.operations for work, _ in pool)
            size = sum(work.size * work.operations for work, _ in pool) / operations
            self.add(Work(op, dtype, operations, size), sum(seconds for _, seconds in pool), units)

    def table(self, *ops: OpClass) -> dict[OpClass, dict[DType, dict[int, float]]]:
        table: dict[OpClass, dict[DType, dict[int, float]]] = {}
        for (op, dtype, size), samples in sorted(self._samples.items()):
            if op in ops:
                table.setdefault(op, {}).setdefault(dtype, {})[size] = typical(samples)
        return table


def net_of(overhead: float, seconds: float) -> float:
    """`seconds` less a fixed cost. A quarter always remains, since the cost is itself a noisy measurement."""
    return max(seconds - overhead, seconds / 4)


def typical(samples: Sequence[float]) -> float:
    """The median, to four digits."""
    return float(f"{statistics.median(samples):.4g}")
