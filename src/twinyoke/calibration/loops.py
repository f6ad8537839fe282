"""What one core does with plain loops, from which the time of a user's compiled program is predicted."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from twinyoke.planning.cost import Work
from twinyoke.planning.machine import OpClass
from twinyoke.timing import median_seconds

from .experiments import Experiment, Rates

Vector = NDArray[np.float64]
_STEPS = 1 << 19
"""The fewest loop iterations in one call, so that the cost of the call itself is negligible."""


def _arithmetic(x: Vector, times: int) -> float:
    """Eight sums that do not wait for each other, and that a compiler may not put in vectors."""
    a = b = c = d = e = f = g = h = 0.0
    for _ in range(times):
        for i in range(len(x) - 1):
            p, q = x[i], x[i + 1]
            a, b, c, d, e, f, g, h = a + p * q, b + p, c + q, d - p, e * p, f * q, g - q, h + p * p
    return a + b + c + d + e + f + g + h


def _chain(x: Vector, times: int) -> float:
    total = 0.0
    for _ in range(times):
        for value in x:
            total += value
    return total


def _divide(x: Vector, times: int) -> float:
    total = 0.0
    for turn in range(times):
        for value in x:
            total += (turn + 0.1) / value
    return total


def _function(x: Vector, times: int) -> float:
    total = 0.0
    for turn in range(times):
        for value in x:
            total += math.exp(value / (turn + 1))
    return total


def _stream(x: Vector, times: int) -> float:
    first, second = x[: len(x) // 2], x[len(x) // 2 :]
    for _ in range(times):
        for i in range(len(second)):
            second[i] += first[i]
    return float(second[0])


def _columns(x: Vector, times: int) -> float:
    total = 0.0
    for turn in range(times):
        for row in range(len(x)):
            total += x[row, turn % len(x)]
    return total


def loop_experiments(rates: Rates, threads: int) -> list[Experiment]:
    """A profile's rates are for all units, so they are stored as if each core had a loop of its own."""
    compiled: dict[Any, Any] = {
        loop: numba.njit(loop, error_model="numpy")
        for loop in (_arithmetic, _chain, _divide, _function, _stream, _columns)
    }

    def measure(op: OpClass, loop: Callable[[Vector, int], float], shape: tuple[int, ...], ops: int) -> None:
        x, times = np.ones(shape), max(1, _STEPS // shape[0])
        run = partial(compiled[loop], x)
        run(1)
        size = x.nbytes if loop in (_stream, _columns) else 1
        work = Work(op, "float64", ops * shape[0] * times, size)
        rates.add(work, median_seconds(partial(run, times)), threads)

    def measure_all() -> None:
        measure("loop_arithmetic", _arithmetic, (1024,), 12)  # Ten operations, a load and a branch.
        measure("loop_chain", _chain, (1024,), 1)
        measure("loop_divide", _divide, (1024,), 1)
        measure("loop_function", _function, (1024,), 1)
        for power in (11, 15, 19, 21, 24):
            measure("loop_stream", _stream, (1 << power,), 8)
        for side in (100, 500, 1000, 3000):
            measure("loop_stride", _columns, (side, side), 1)
        for side in (128, 512, 1024, 2048):  # All of a column falls in a few sets of the cache.
            measure("loop_conflict", _columns, (side, side), 1)

    return [Experiment(measure_all)]
