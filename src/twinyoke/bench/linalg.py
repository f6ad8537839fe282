"""`twinyoke.linalg` against SciPy and torch, on the host and in float64."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
import torch

from twinyoke import linalg
from twinyoke.arrays import Array

from .comparison import Benchmark, Implementation
from .setting import Setting, relative_error

_TOLERANCE = 1e-12

Calls = dict[str, Callable[[], Any]]


def cholesky_baselines(a: Array) -> Calls:
    """For the lower factor. SciPy gets the memory order that it is fastest with, and checks for no NaN."""
    return {
        "SciPy": partial(scipy.linalg.cholesky, a.T, lower=True, check_finite=False),
        "torch": partial(torch.linalg.cholesky, torch.from_numpy(a)),
    }


def solve_baselines(a: Array, b: Array) -> Calls:
    """For a positive definite system."""
    tensor, sides = torch.from_numpy(a), torch.from_numpy(b).reshape(len(b), -1)
    factor = partial(scipy.linalg.cho_factor, a.T, lower=True, check_finite=False)
    return {
        "SciPy": lambda: scipy.linalg.cho_solve(factor(), b, check_finite=False),
        "torch": lambda: torch.cholesky_solve(sides, torch.linalg.cholesky(tensor)),
    }


def svd_baselines(a: Array, vectors: bool) -> Calls:
    """For the thin SVD, or its values alone."""
    by_torch = partial(torch.linalg.svd, full_matrices=False) if vectors else torch.linalg.svdvals
    return {
        "SciPy": partial(scipy.linalg.svd, a, False, vectors, check_finite=False),
        "torch": partial(by_torch, torch.from_numpy(a)),
    }


def _benchmark(work: str, error: Callable[[Any], float], ours: Callable[[], Any], theirs: Calls) -> Benchmark:
    baselines = [Implementation(name, call, error) for name, call in theirs.items()]
    return Benchmark(work, Implementation("twinyoke", ours, error), baselines, _TOLERANCE)


def benchmarks(setting: Setting) -> Iterator[Benchmark]:
    yield from _systems(setting.sizes.order)
    yield from _singular(setting.sizes.svd_order)


def _systems(n: int) -> Iterator[Benchmark]:
    random = np.random.default_rng(0)
    thin, b = random.standard_normal((n, 32)), random.standard_normal((n, 1))
    a = thin @ thin.T / n + np.eye(n) / 16

    def factor_error(factor: Any) -> float:
        return relative_error(np.asarray(factor) @ (np.asarray(factor).T @ thin), a @ thin)

    def solution_error(x: Any) -> float:
        return relative_error(a @ np.asarray(x), b)

    factor, solve = partial(linalg.cholesky, a, lower=True), partial(linalg.solve, a, b, assume_a="pos")
    yield _benchmark(f"cholesky, n = {n}", factor_error, factor, cholesky_baselines(a))
    yield _benchmark(f"positive definite solve, n = {n}", solution_error, solve, solve_baselines(a, b))


def _singular(n: int) -> Iterator[Benchmark]:
    random = np.random.default_rng(0)
    a, probes = random.standard_normal((n, n)), random.standard_normal((n, 32))
    squares = np.linalg.eigvalsh(a.T @ a)[::-1].copy()

    def vectors_error(result: Any) -> float:
        u, s, vh = map(np.asarray, result)
        errors = [
            relative_error(u @ (s[:, None] * (vh @ probes)), a @ probes),
            *(relative_error(basis.T @ (basis @ probes), probes) for basis in (u, vh)),
        ]
        return float(np.max(errors))

    def values_error(s: Any) -> float:
        return relative_error(s**2, squares)

    yield _benchmark(f"svdvals, n = {n}", values_error, partial(linalg.svdvals, a), svd_baselines(a, False))
    yield _benchmark(f"svd, n = {n}", vectors_error, partial(linalg.svd, a), svd_baselines(a, True))
