"""`twinyoke.linalg` against SciPy and torch, on the host and in float64."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
import torch

from twinyoke import linalg

from .setting import Setting, relative_error
from .timing import Contender, Race

_TOLERANCE = 1e-12


def _race(work: str, error: Callable[[Any], float], *calls: Callable[[], Any]) -> Race:
    names = ("twinyoke", "SciPy", "torch")
    ours, *peers = (Contender(name, call, error) for name, call in zip(names, calls, strict=True))
    return Race(work, ours, peers, _TOLERANCE)


def races(setting: Setting) -> Iterator[Race]:
    yield from _systems(setting.sizes.order)
    yield from _singular(setting.sizes.svd_order)


def _systems(n: int) -> Iterator[Race]:
    """SciPy gets the order and triangle that it is fastest with, and skips its check for NaN."""
    random = np.random.default_rng(0)
    thin, b = random.standard_normal((n, 32)), random.standard_normal((n, 1))
    a = thin @ thin.T / n + np.eye(n) / 16
    tensor = torch.from_numpy(a)

    def factor_error(factor: Any) -> float:
        return relative_error(np.asarray(factor) @ (np.asarray(factor).T @ thin), a @ thin)

    yield _race(
        f"cholesky, n = {n}",
        factor_error,
        partial(linalg.cholesky, a, lower=True),
        partial(scipy.linalg.cholesky, a.T, lower=True, check_finite=False),
        partial(torch.linalg.cholesky, tensor),
    )
    yield _race(
        f"positive definite solve, n = {n}",
        lambda x: relative_error(a @ np.asarray(x), b),
        partial(linalg.solve, a, b, assume_a="pos"),
        lambda: scipy.linalg.cho_solve(scipy.linalg.cho_factor(a.T, True, False, False), b, False, False),
        lambda: torch.cholesky_solve(torch.from_numpy(b), torch.linalg.cholesky(tensor)),
    )


def _singular(n: int) -> Iterator[Race]:
    random = np.random.default_rng(0)
    a, probes = random.standard_normal((n, n)), random.standard_normal((n, 32))
    tensor, squares = torch.from_numpy(a), np.linalg.eigvalsh(a.T @ a)[::-1].copy()

    def vectors_error(result: Any) -> float:
        u, s, vh = map(np.asarray, result)
        errors = [
            relative_error(u @ (s[:, None] * (vh @ probes)), a @ probes),
            *(relative_error(own.T @ (own @ probes), probes) for own in (u, vh)),
        ]
        return float(np.max(errors))

    yield _race(
        f"svdvals, n = {n}",
        lambda s: relative_error(s**2, squares),
        partial(linalg.svdvals, a),
        partial(scipy.linalg.svdvals, a, check_finite=False),
        partial(torch.linalg.svdvals, tensor),
    )
    yield _race(
        f"svd, n = {n}",
        vectors_error,
        partial(linalg.svd, a),
        partial(scipy.linalg.svd, a, check_finite=False),
        partial(torch.linalg.svd, tensor),
    )
