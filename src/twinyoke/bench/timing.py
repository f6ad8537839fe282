"""Check each contender's result, then time them in turns."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from twinyoke.doctor.findings import cause_of

REST_SECONDS = 0.1
"""Idle BLAS and OpenMP threads spin for about this long, and would slow whoever came next."""
TURN_SECONDS = 0.1


@dataclass(frozen=True)
class Contender:
    name: str
    call: Callable[[], Any]
    error: Callable[[Any], float]
    """Of what `call` returns, relative to a reference."""


@dataclass(frozen=True)
class Race:
    work: str
    ours: Contender
    peers: list[Contender]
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
    work: str
    ours: Timing
    peers: list[Timing]
    best_peer: str | None = None
    speedup: float | None = None
    verdict: Literal["faster", "level", "slower"] | None = None
    """It is "level" where our turns and the best peer's overlap."""


def run(race: Race, rounds: int, wait: Callable[[], None], step: Callable[[], None]) -> Result:
    """`wait` returns once the device is idle. `step` is called after the checks and after each round."""
    contenders = [race.ours, *race.peers]
    timings = [_checked(own, race.tolerance, wait) for own in contenders]
    step()
    for _ in range(rounds):
        for contender, timing in zip(contenders, timings, strict=True):
            if not timing.fault:
                timing.turns += (_turn(contender.call, wait),)
                timing.seconds = statistics.median(timing.turns)
        step()
    ours, *peers = timings
    best = min((own for own in peers if own.seconds), key=lambda own: own.seconds or 0, default=None)
    if not (ours.seconds and best and best.seconds):
        return Result(race.work, ours, peers)
    is_faster, is_slower = max(ours.turns) < min(best.turns), min(ours.turns) > max(best.turns)
    speedup = best.seconds / ours.seconds
    return Result(
        race.work,
        ours,
        peers,
        best.name,
        speedup,
        "faster" if is_faster else "slower" if is_slower else "level",
    )


def _checked(contender: Contender, tolerance: float, wait: Callable[[], None]) -> Timing:
    wait()
    start = time.perf_counter()
    try:
        result = contender.call()
        wait()
    except Exception as error:  # One that cannot run, such as a compiler that is not there, ends no race.
        return Timing(contender.name, fault=f"it failed ({cause_of(error)[:300]})")
    seconds, found = time.perf_counter() - start, contender.error(result)
    if not found <= tolerance:
        fault = f"its result is wrong (a relative error of {found:.2g}, where {tolerance:g} is allowed)"
        return Timing(contender.name, seconds, fault=fault)
    return Timing(contender.name, seconds, found)


def _turn(call: Callable[[], Any], wait: Callable[[], None]) -> float:
    """The median leaves out the cold start of a short call."""
    time.sleep(REST_SECONDS)
    times: list[float] = []
    while not times or sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
