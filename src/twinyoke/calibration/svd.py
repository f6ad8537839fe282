"""Rates of the SVD's tasks, from whole decompositions, and of LAPACK's SVD."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from twinyoke import linalg
from twinyoke.arrays import Array
from twinyoke.planning.linalg.svd.shapes import SvdShape
from twinyoke.planning.machine import SVD_CLASSES, DType
from twinyoke.runtime import record
from twinyoke.timing import median_seconds

from .experiments import GROWTH, Experiment, Rates, net_of

_PLANS = ((16, 5), (32, 4), (64, 4))
"""Bands and depths."""
_SIZE = 1000


def _random(rows: int, columns: int, dtype: DType) -> Array:
    """A matrix whose singular values seldom deflate, so that divide and conquer does its full work."""
    return np.random.default_rng(0).standard_normal((rows, columns)).astype(dtype)


def stage_experiments(
    rates: Rates, dtype: DType, units: int, dispatch: Callable[[], float]
) -> list[Experiment]:
    """`dispatch` gives the cost of a call from Python, which is no part of a rate."""

    def plan(band: int, depth: int | None = None) -> linalg.Plan:
        return linalg.Plan(band=band, depth=depth, refinement=min(units, 64))

    def decompose(size: int) -> None:
        for band, depth in _PLANS:
            linalg.svd(_random(size, size, dtype), plan=plan(band, depth))

    def measure() -> None:
        with record() as recording:
            decompose(_SIZE)
            for band, _ in _PLANS[1:]:
                linalg.svdvals(_random(2 * _SIZE, 2 * _SIZE, dtype), plan=plan(band))
        timed = [
            (task.work, net_of(task.work.calls * dispatch(), slot.end - slot.start))
            for run in recording.runs
            for slot in run._slots
            if (task := run._program.steps[slot.step].task) and task.work.op in SVD_CLASSES
        ]
        # Tasks come in all sizes, so those within each doubling make one sample.
        rates.add_pooled(timed, units, lambda size: math.floor(math.log2(size) + 0.1))

    decompose(100)  # Compiles the kernels.
    # The first only times a small SVD. If that is too slow, the second is skipped and its rates stay assumed.
    return [Experiment(partial(decompose, 100)), Experiment(measure, 12.0)]


def lapack_svd_experiments(rates: Rates, dtype: DType) -> list[Experiment]:
    def measure(rows: int, columns: int) -> None:
        a = _random(columns, rows, dtype)
        for vectors in (0, rows):
            seconds = median_seconds(partial(linalg.svd, a, False, bool(vectors), plan="lapack"))
            rates.add(SvdShape(rows, columns, dtype, vectors, vectors).lapack_calls[0], seconds)

    sizes = (20, 90, 300, 600, 1200)
    squares = [Experiment(partial(measure, size, size), GROWTH if size > 300 else 0) for size in sizes]
    return [
        Experiment(partial(measure, 20, 10000)),
        Experiment(partial(measure, 200, 12000), GROWTH),
        *squares,
    ]
