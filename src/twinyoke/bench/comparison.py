"""Check the result of each implementation in a benchmark, then time them in turns."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from twinyoke.timing import in_turns, median_seconds, queued, rest, timed

Verdict = Literal["faster", "level", "slower"]

_TURN_SECONDS = 0.1


@dataclass(frozen=True)
class Implementation:
    name: str
    call: Callable[[], Any]
    error: Callable[[Any], float]
    """The error of what `call` returns, relative to a reference."""


@dataclass(frozen=True)
class Benchmark:
    work: str
    ours: Implementation
    baselines: list[Implementation]
    tolerance: float


@dataclass
class Timing:
    name: str
    first_seconds: float | None = None
    """Of the call that is checked, which also compiles and plans."""
    error: float | None = None
    fault: str | None = None
    """Why it was not timed."""
    seconds: float | None = None
    turns: tuple[float, ...] = ()


@dataclass(frozen=True)
class Result:
    """Its fields, and those of `Timing`, are the keys of `bench --json`. A peer is a baseline."""

    work: str
    ours: Timing
    peers: list[Timing]
    best_peer: str | None = None
    speedup: float | None = None
    verdict: Verdict | None = None
    """It is "level" where our turns and the best peer's overlap."""


def compare(
    benchmark: Benchmark, rounds: int, wait: Callable[[], None], progress: Callable[[float], None]
) -> Result:
    """`wait` returns once the device is idle."""

    def turn(call: Callable[[], Any]) -> float:
        rest()
        return median_seconds(queued(call, wait), _TURN_SECONDS, most=math.inf)

    progress(0.0)
    implementations = [benchmark.ours, *benchmark.baselines]
    timings = [_checked(implementation, benchmark.tolerance, wait) for implementation in implementations]
    sound = [pair for pair in zip(implementations, timings, strict=True) if not pair[1].fault]
    turns = in_turns([partial(turn, passed.call) for passed, _ in sound], rounds, progress=progress)
    for (_, timing), samples in zip(sound, turns, strict=True):
        timing.turns, timing.seconds = tuple(samples), statistics.median(samples)

    ours, *peers = timings
    best = min(peers, key=lambda peer: peer.seconds or math.inf)
    if not (ours.seconds and best.seconds):
        return Result(benchmark.work, ours, peers)
    is_faster, is_slower = max(ours.turns) < min(best.turns), min(ours.turns) > max(best.turns)
    verdict: Verdict = "faster" if is_faster else "slower" if is_slower else "level"
    return Result(benchmark.work, ours, peers, best.name, best.seconds / ours.seconds, verdict)


def _checked(implementation: Implementation, tolerance: float, wait: Callable[[], None]) -> Timing:
    def first_call() -> Any:
        result = implementation.call()
        wait()
        return result

    wait()
    try:
        seconds, result = timed(first_call)
    except Exception as failure:  # Such as a missing compiler. The others are still timed.
        cause = " ".join(f"{type(failure).__name__}: {failure}".split())
        return Timing(implementation.name, fault=f"it failed ({cause[:300]})")
    if not (error := implementation.error(result)) <= tolerance:
        fault = f"its result is wrong (a relative error of {error:.2g}, where {tolerance:g} is allowed)"
        return Timing(implementation.name, seconds, fault=fault)
    return Timing(implementation.name, seconds, error)
