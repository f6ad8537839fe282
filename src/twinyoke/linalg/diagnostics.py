"""Figures that tell how good a result is. Matrices may be Dask arrays, except in `variance_shares`.

Each function scales its operands, so that no norm overflows or underflows where the result itself does not.
"""

import numpy as np

from twinyoke.arrays import Array, is_lazy

RANDOM_VECTORS = 32
"""Products with this many give a Frobenius norm to a few percent, for far less than a matrix product."""


def _random_vectors(length: int) -> Array:
    return np.random.default_rng(0).standard_normal((length, RANDOM_VECTORS))


def _largest_entry(a: Array) -> float:
    """That of a positive definite matrix is on its diagonal."""
    return float(np.abs(np.asarray(np.diagonal(a))).max(initial=np.finfo(a.dtype).tiny))


def cholesky_residual(a: Array, lower: Array) -> float:
    """An estimate of |A - L L^H| / |A|, in the Frobenius norm."""
    vectors = (_random_vectors(len(a)) / np.sqrt(_largest_entry(a))).astype(a.real.dtype)
    expected, found = np.asarray(a @ vectors), np.asarray(lower @ np.asarray(lower.T @ vectors).conj())
    scale = np.abs(expected).max(initial=0) or 1
    return float(np.linalg.norm((expected - found) / scale) / (np.linalg.norm(expected / scale) or 1))


def solve_residual(a: Array, b: Array, x: Array) -> float:
    """The largest |b - A x| / (|A| |x|) among the columns, in the 1-norm. A is positive definite."""
    a_scale, height = _largest_entry(a), max(1, len(a) if is_lazy(a) else 64)
    blocks = (a[top : top + height] for top in range(0, len(a), height))
    a_norm = max((float(np.abs(block / a_scale).sum(1).max()) for block in blocks), default=1.0)
    x_scales = np.maximum(np.asarray(np.abs(x).max(0)) if len(x) else 0, np.finfo(x.dtype).tiny)
    residuals = np.asarray((np.abs(b - a @ x) / a_scale / x_scales).sum(0)) / a_norm
    residuals /= np.asarray((np.abs(x) / x_scales).sum(0)).clip(min=1)
    return float(np.max(residuals, initial=0))


def svd_residual(a: Array, u: Array, s: Array, vh: Array) -> float:
    """An estimate of |A - U S Vh| / |A|, in the Frobenius norm. A is not zero."""
    root = np.sqrt(s[0])
    vectors = _random_vectors(a.shape[1]).astype(s.dtype) / root
    expected = np.asarray(a @ vectors) / root
    found = np.asarray(u[:, : len(s)] @ ((s / root)[:, None] * np.asarray(vh[: len(s)] @ vectors)))
    return float(np.linalg.norm(expected - found) / np.linalg.norm(expected))


def numerical_rank(a: Array, s: Array) -> int:
    """From A's singular values, with the tolerance of `np.linalg.matrix_rank`."""
    return int(np.count_nonzero(s > s.max(initial=0) * (max(a.shape) * np.finfo(a.dtype).eps)))


def variance_shares(samples: Array, variances: Array) -> tuple[Array, Array]:
    """Each principal component's share of the total variance; and the samples' mean, in double precision."""
    mean, scale = samples.mean(0, np.promote_types(samples.dtype, np.float64)), np.sqrt(variances[0]) or 1.0
    blocks = np.array_split(samples, 1 + samples.size // 2**20)
    total = sum(np.sum(np.abs((block - mean) / scale) ** 2) for block in blocks) / (len(samples) - 1)
    return variances / scale**2 / (total or 1), mean
