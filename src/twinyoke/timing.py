"""The one timing harness: `calibrate`, `bench`, the ggml backend and benchmarks/ all measure through it."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

Result = TypeVar("Result")

_REPEAT_SECONDS, _MOST_REPEATS = 0.02, 50
"""Enough to warm the caches and the threads of a short call."""


def stopwatch() -> Callable[[], float]:
    """A function that gives the seconds since this call."""
    start = time.perf_counter()
    return lambda: time.perf_counter() - start


def timed(call: Callable[[], Result]) -> tuple[float, Result]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def seconds_of(call: Callable[[], object]) -> float:
    """Freeing the call's result is part of the time."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def queued(call: Callable[[], object], wait: Callable[[], object], count: int = 1) -> Callable[[], None]:
    """For an asynchronous device: a function that makes the call `count` times, and then waits."""

    def run() -> None:
        for _ in range(count):
            call()
        wait()

    return run


def rest(seconds: float = 0.1) -> None:
    """Idle BLAS and OpenMP threads spin for about this long, and would slow the next call."""
    time.sleep(seconds)


def repeat(
    call: Callable[[], Result], seconds: float = _REPEAT_SECONDS, most: float = _MOST_REPEATS
) -> list[tuple[float, Result]]:
    """Times and results of calls that fill `seconds`. The first warms up, and counts only if it is alone."""
    runs = [timed(call)]
    spent = runs[0][0]
    while spent < seconds and len(runs) < most:
        runs.append(timed(call))
        spent += runs[-1][0]
    return runs[1:] or runs


def median_seconds(
    call: Callable[[], object], seconds: float = _REPEAT_SECONDS, most: float = _MOST_REPEATS
) -> float:
    """Of the calls that `repeat` makes. No result is kept."""
    return statistics.median(spent for spent, _ in repeat(lambda: call() is None, seconds, most))


def in_turns(
    measurements: Sequence[Callable[[], Result]],
    rounds: int,
    budget: float = math.inf,
    progress: Callable[[float], None] = lambda _: None,
) -> list[list[Result]]:
    """The samples of each measurement. Every round takes one of each, so that all meet the same noise.

    After the first round, it stops once `budget` seconds have passed. `progress` gets the share that is done.
    """
    elapsed = stopwatch()
    samples: list[list[Result]] = [[] for _ in measurements]
    for turn in range(turns := rounds * len(measurements)):
        done = max(turn / turns, elapsed() / budget)
        if done > 1 and turn >= len(measurements):
            break
        progress(min(1.0, done))
        index = turn % len(measurements)
        samples[index].append(measurements[index]())
    progress(1.0)
    return samples
