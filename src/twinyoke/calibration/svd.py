"""Rates of the SVD's tasks, from whole decompositions, and of LAPACK's SVD."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from twinyoke import linalg
from twinyoke.devices.blas import Array
from twinyoke.planning.cost import Work
from twinyoke.planning.linalg.svd.shapes import SvdShape
from twinyoke.planning.machine import SVD_CLASSES, DType
from twinyoke.runtime import record
from twinyoke.timing import median_seconds

from .experiments import GROWTH, Experiment, Rates

_PLANS = ((16, 5), (32, 4), (64, 4))
"""Bands and depths."""
_SIZE = 1000


def _random(rows: int, columns: int, dtype: DType) -> Array:
    """A matrix whose singular values seldom deflate, so that divide and conquer does its full work."""
    return np.random.default_rng(0).standard_normal((rows, columns)).astype(dtype)


def _add(rates: Rates, timed: list[tuple[Work, float]], units: int) -> None:
    """Tasks come in all sizes, so those within each doubling make one sample, at their mean size."""
    pools: dict[tuple[object, ...], list[tuple[Work, float]]] = {}
    for work, seconds in timed:
        pools.setdefault((work.op, work.dtype, math.floor(math.log2(work.size) + 0.1)), []).append(
            (work, seconds)
        )
    for pool in pools.values():
        operations = sum(work.operations for work, _ in pool)
        size = sum(work.size * work.operations for work, _ in pool) / operations
        rates.add(
            pool[0][0]._replace(operations=operations, size=size), sum(spent for _, spent in pool), units
        )


def stage_experiments(
    rates: Rates, dtype: DType, units: int, dispatch: Callable[[], float]
) -> list[Experiment]:
    """`dispatch` gives the cost of a call from Python, which is no part of a rate."""

    def decompose(size: int) -> None:
        for band, depth in _PLANS:
            linalg.svd(
                _random(size, size, dtype),
                plan=linalg.Plan(band=band, depth=depth, refinement=min(units, 64)),
            )

    def measure() -> None:
        with record() as recording:
            decompose(_SIZE)
            for band, _ in _PLANS[1:]:
                linalg.svdvals(
                    _random(2 * _SIZE, 2 * _SIZE, dtype),
                    plan=linalg.Plan(band=band, refinement=min(units, 64)),
                )
        timed = [
            (task.work, max(seconds - task.work.calls * dispatch(), seconds / 4))
            for run in recording.runs
            for step, seconds in (
                (run._program.steps[slot.step], slot.end - slot.start) for slot in run._slots
            )
            if (task := step.task) and task.work.op in SVD_CLASSES
        ]
        _add(rates, timed, units)

    decompose(100)  # Compiles the kernels.
    # The first only times a small SVD. If that is too slow, the second is skipped and its rates stay assumed.
    return [Experiment(partial(decompose, 100)), Experiment(measure, 12.0)]


def lapack_svd_experiments(rates: Rates, dtype: DType) -> list[Experiment]:
    def measure(rows: int, columns: int) -> None:
        a = _random(columns, rows, dtype)
        for vectors in (0, rows):
            seconds = median_seconds(partial(linalg.svd, a, False, bool(vectors), plan="lapack"))
            rates.add(SvdShape(rows, columns, dtype, vectors, vectors).lapack_calls[0], seconds)

    squares = [
        Experiment(partial(measure, size, size), GROWTH * (size > 300)) for size in (20, 90, 300, 600, 1200)
    ]
    return [
        Experiment(partial(measure, 20, 10000)),
        Experiment(partial(measure, 200, 12000), GROWTH),
        *squares,
    ]
