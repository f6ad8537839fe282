"""LAPACK on a real upper bidiagonal, in float64. With as many e as d, it has one column more than rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from twinyoke.arrays import Array
from twinyoke.devices import blas

_DOUBLE = np.dtype(np.float64)
_LAPACK_LEAF = 25
_TOLERATED = 16 * np.finfo(_DOUBLE).eps
"""The error accepted in a leaf's SVD, for each of its rows."""


class BidiagonalSvd(NamedTuple):
    """B = left^T diag(values) right. A last row of `right` beyond the values is B's null vector."""

    left: Array
    values: Array
    right: Array


def converges(routine: str, *arguments: Any) -> bool:
    info = np.zeros(1, np.int64)
    blas.call(routine, _DOUBLE, *arguments, info)
    return not info[0]


def _padded(e: Array) -> Array:
    return np.append(e, 0.0)


def _by_qr(d: Array, e: Array, left: Array, right: Array) -> BidiagonalSvd:
    """`left` and `right` are in Fortran's order."""
    size, values, work = len(d), d.copy(), np.empty(4 * len(d) + 4)
    shape = len(e) + 1 - size, size, right.shape[1], len(left), 0
    vectors = right, len(right), left, len(left), left, 1
    if not converges("lasdq", "U", *shape, values, _padded(e), *vectors, work):
        raise np.linalg.LinAlgError("SVD did not converge")
    return BidiagonalSvd(left.T, values, right)


def by_qr_iteration(d: Array, e: Array) -> BidiagonalSvd:
    return _by_qr(d, e, np.eye(len(d), order="F"), np.eye(len(e) + 1, order="F"))


def singular_values(d: Array, e: Array, note: Callable[[str], None]) -> Array:
    values = d.copy()
    if converges("lasq1", len(d), values, _padded(e), np.empty(4 * len(d))):
        return values
    note("dqds did not converge, so QR iteration found the singular values")
    # Without a row of vectors to rotate, LAPACK would go back to dqds.
    return -np.sort(-_by_qr(d, e, np.zeros((1, len(d))), np.zeros((len(d), 0))).values)


def solve_leaf(d: Array, e: Array, note: Callable[[str], None]) -> BidiagonalSvd:
    """LAPACK's divide and conquer can fail without saying so, so its result is checked."""
    rows, columns = len(d), len(e) + 1
    left, values, right = np.eye(rows, order="F"), d.copy(), np.eye(columns, order="F")
    integers, work = np.empty(8 * rows, np.int64), np.empty(3 * columns**2 + 4 * columns)
    arguments = rows, columns - rows, values, _padded(e), left, rows, right, columns, _LAPACK_LEAF
    solved = BidiagonalSvd(left.T, values, right)
    if converges("lasd0", *arguments, integers, work) and _is_accurate(d, e, solved):
        return solved
    note("a leaf of divide and conquer did not converge, so QR iteration solved it")
    return by_qr_iteration(d, e)


def _is_accurate(d: Array, e: Array, solved: BidiagonalSvd) -> bool:
    """Test orthogonality and the residual on one pseudo-random vector. einsum wakes no BLAS threads."""
    (left, values, right), size = solved, len(d)
    probe = np.sin(np.arange(1, len(right) + 1) ** 2.0)
    u, v = np.einsum("ij,i", left, probe[:size]), np.einsum("ij,i", right, probe)
    image = d * v[:size]
    image[: len(e)] += e * v[1:]
    errors = (
        np.einsum("ij,j", left, u) - probe[:size],
        np.einsum("ij,j", right, v) - probe,
        (np.einsum("ij,j", left, image) - values * probe[:size]) / values.max(),
    )
    return bool(values.min() >= 0 and np.abs(np.concatenate(errors)).max() <= _TOLERATED * max(size, 8))
