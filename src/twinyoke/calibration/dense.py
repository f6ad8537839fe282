"""Rates of linear algebra, from real factorizations: cache misses and page faults are then included."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from twinyoke import linalg
from twinyoke.arrays import Array
from twinyoke.devices.torch_device import Attached
from twinyoke.planning.linalg.tilings import Factorization, Substitution, Workers
from twinyoke.planning.lowering import lower
from twinyoke.planning.machine import DType, Host
from twinyoke.planning.placement import Places
from twinyoke.planning.program import HOST, Program, Step
from twinyoke.planning.simulator import Slot, simulate
from twinyoke.runtime.executor import execute
from twinyoke.timing import median_seconds, repeat

from .experiments import GROWTH, Experiment, Rates, typical

_SKEW = 8
"""Spare columns, so that rows are not a power of two apart."""
_LARGEST_BYTES = 200 << 20


def _positive_definite(size: int, dtype: DType) -> Array:
    a = np.full((size, size), 0.5, dtype)
    np.fill_diagonal(a, 2.0)
    return a


def fitting(tiles: Sequence[int], refinement: int, dtype: DType) -> list[int]:
    """The tile sides whose matrix, of `refinement` tiles a side, is small enough to calibrate with."""
    return [tile for tile in tiles if (tile * refinement) ** 2 * np.dtype(dtype).itemsize <= _LARGEST_BYTES]


def _runs(
    tile: int, refinement: int, dtype: DType, host: Host, device: Attached | None = None
) -> tuple[Program, list[tuple[float, list[Slot]]]]:
    """A factorization, and the time and slots of a few runs. A device gets every task that it can do."""
    size, devices = tile * refinement, [device] if device else []
    places = Places(host, [attached.profile for attached in devices])
    graph = Factorization(size, dtype).graph("overlap", refinement, Workers(host.units, host.units))
    placement = [0 if device and places.can(0, task.work) else HOST for task in graph.tasks]
    program = lower(graph, placement, places)
    source = _positive_definite(size + _SKEW, dtype).T
    source.copy()  # A virtual machine's first touch of a page is a cost that later runs do not have.
    return program, repeat(
        lambda: execute(program, {"source": source, "factor": np.zeros(source.shape, dtype)}, devices)
    )


def timed_steps(
    tile: int, refinement: int, dtype: DType, host: Host, device: Attached | None = None
) -> list[tuple[Step, float]]:
    program, runs = _runs(tile, refinement, dtype, host, device)
    return [(program.steps[slot.step], slot.end - slot.start) for _, slots in runs for slot in slots]


def add_tasks(rates: Rates, steps: list[tuple[Step, float]], units: int) -> None:
    rates.add_pooled([(step.task.work, seconds) for step, seconds in steps if step.task], units, round)


def overheads(host: Host) -> tuple[float, float]:
    """(startup, dispatch). Startup is what a small run takes beyond an ideal schedule of its own steps."""
    program, runs = _runs(160, 3, "float64", host)
    beyond = []
    for seconds, slots in runs:
        steps = list(program.steps)
        for slot in slots:
            steps[slot.step] = steps[slot.step]._replace(seconds=slot.end - slot.start)
        beyond.append(max(0.0, seconds - simulate(Program(steps, program.lanes)).seconds))
    workers = len({slot.unit for slot in runs[0][1]})
    _, tiny = _runs(32, 8, "float64", host)
    return typical(beyond) / max(1, workers - 1), typical([seconds / len(slots) for seconds, slots in tiny])


def tile_experiments(rates: Rates, dtype: DType, host: Host) -> list[Experiment]:
    refinement = max(4, math.ceil(2 * math.sqrt(host.units)))
    timed_steps(8, 2, dtype, host)  # Compiles the kernels.

    def measure(tile: int) -> None:
        # A tile's Cholesky is timed alone: its rate matters most when one tile is the whole matrix.
        together, alone = timed_steps(tile, refinement, dtype, host), timed_steps(tile, 1, dtype, host)
        add_tasks(rates, [pair for pair in together if pair[0].name != "factor"], host.units)
        add_tasks(rates, [pair for pair in alone if pair[0].name == "factor"], host.units)

    tiles = fitting((64, 128, 256, 512, 1024), refinement, dtype) or [64]
    return [Experiment(partial(measure, tile), GROWTH if tile > 128 else 0) for tile in tiles]


def lapack_experiments(rates: Rates, dtype: DType) -> list[Experiment]:
    def measure(size: int) -> None:
        a, b = _positive_definite(size, dtype), np.ones((size, min(max(8, size // 4), 400)), dtype, "F")
        factoring = partial(linalg.cholesky, a, plan="lapack")
        solving = partial(linalg.solve_triangular, a, b, check_finite=False, plan="lapack")
        rates.add(Factorization(size, dtype).whole, median_seconds(factoring))
        rates.add(Substitution(size, dtype, b.shape[1], True).whole, median_seconds(solving))

    # No powers of two, whose rows collide in the cache.
    sizes = (12, 45, 90, 210, 450, 900, *((1800, 3600) if dtype == "float64" else ()))
    return [Experiment(partial(measure, size), GROWTH if size > 450 else 0) for size in sizes]
