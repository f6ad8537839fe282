"""Positive definite systems: factor in single precision and refine where that pays, else in full.

Refinement works on the matrix scaled to a unit diagonal, in effect: residuals are divided, and solutions
multiplied, by the square roots of the diagonal. Cholesky's own accuracy is as blind to such scaling.
"""

import functools
import logging
import math
import sys
import traceback
import warnings
from typing import Any

import numpy as np
from scipy.linalg import LinAlgWarning

from twinyoke.arrays import Array, check_size
from twinyoke.devices import blas
from twinyoke.devices.device import NotPositiveDefinite
from twinyoke.planning.cost import CannotRun
from twinyoke.planning.linalg.tilings import VECTOR_SOLVES, Factorization, Substitution
from twinyoke.planning.machine import DType
from twinyoke.runtime.recording import note

from .factoring import attempt, factor, routine
from .operands import NAMES, all_finite, require_finite_triangle
from .running import Resources, Setup, predicted_seconds
from .substitution import substitute_twice

_SINGLE = {"d": np.dtype("f"), "D": np.dtype("F")}
_EPS = 2.0**-53
_EXPECTED_STEPS, _MOST_STEPS = 3, 12
_WORST_RATIO = 20
"""|b - Ax| / (|A| |x| eps) that is accepted once refinement stalls. LAPACK's tests accept 30."""
_STRIP = 128
_SECONDS_A_STEP = 1.5e-4
"""The overhead of NumPy's calls in one refinement step, whatever the size."""
_WIDEST_DIAGONAL = 1e8
"""With a condition number under 1e7 after scaling, this keeps the whole one below what merits a warning."""


class _NoConvergence(Exception):
    pass


def solve_positive(a: Array, x: Array, lower: bool, overwrite: bool, setup: Setup) -> None:
    """Replace x, whose columns are contiguous, with a^-1 x."""
    if not (a.flags.c_contiguous or a.flags.f_contiguous):
        check_size(a.shape, 2 * a.nbytes)
        a, overwrite = np.array(a), True
    if a.dtype.char in _SINGLE and _refining_pays(*x.shape, a.dtype.char, setup.resources):
        try:
            x[...] = _refine(a, x, lower, setup)
            return
        except _NoConvergence as reason:
            require_finite_triangle(a, lower, "a")
            note(f"factoring again in double precision, because {reason}", logging.WARNING)
    norm = _norm(a, lower)
    factored = factor(a, lower, overwrite, setup, solving=True)
    _warn_if_singular(factored, lower, norm)
    substitute_twice(factored, x, lower, setup)


@functools.lru_cache(maxsize=1024)
def _refining_pays(size: int, sides: int, kind: str, resources: Resources) -> bool:
    def factoring(dtype: DType) -> float:
        return predicted_seconds(Factorization(size, dtype), resources)

    def solving(dtype: DType, count: int) -> float:
        return 2 * predicted_seconds(Substitution(size, dtype, count, True), resources)

    double, single = NAMES[kind], NAMES[_SINGLE[kind].char]
    try:
        if factoring(double) < _EXPECTED_STEPS * _SECONDS_A_STEP:
            return False
        # A residual costs about as much as a pair of solves, and so does each of 4 steps of `pocon`.
        step = _SECONDS_A_STEP + solving(single, sides + 1) + solving(double, sides + 1)
        full = factoring(double) + solving(double, sides) + 4 * solving(double, 1)
        return factoring(single) + _EXPECTED_STEPS * step < full
    except CannotRun:
        return False


def _refine(a: Array, b: Array, lower: bool, setup: Setup) -> Array:
    """Solve by iterative refinement on a single-precision factor.

    Rounding can let a singular or indefinite matrix through that factorization, and b may still converge.
    A random right-hand side cannot, so one is added as a last column until it has converged to three digits.
    """
    diagonal, single = a.diagonal().real, _SINGLE[a.dtype.char]
    smallest, largest = float(diagonal.min()), float(diagonal.max())
    if not 0 < largest / _WIDEST_DIAGONAL <= smallest or largest == math.inf:
        raise _NoConvergence("the diagonal spans too wide a range for single precision")
    # Near the top of float32's range, which keeps small entries from becoming slow subnormals.
    scale = 2.0 ** min(40 - math.frexp(largest)[1], 1000)
    try:
        factored = attempt(a, lower, setup, dtype=single, scale=scale)
    except NotPositiveDefinite:
        raise _NoConvergence("the matrix is not positive definite in single precision") from None

    def correction(residual: Array) -> Array:
        sizes = np.abs(residual).max(0).clip(min=np.finfo(float).tiny)
        rounded = (residual / sizes).astype(single, "F")
        substitute_twice(factored, rounded, lower, setup)
        result: Array = rounded.astype(a.dtype) * (scale * largest) * (sizes / largest)
        return result

    sides, roots = b.shape[1], np.sqrt(diagonal)[:, None]
    residual = wanted = np.hstack([b, np.random.default_rng(0).standard_normal(roots.shape) * roots])
    x, errors, probe_error = np.zeros_like(wanted), np.full(sides, math.nan), math.inf
    with np.errstate(all="ignore"):
        for step in range(1, _MOST_STEPS + 1):
            x += correction(residual)
            residual = _residual(a, lower, x, wanted)
            if x.shape[1] > sides:
                before, probe_error = probe_error, float(np.linalg.norm(residual[:, sides:] / roots))
                if not probe_error < before / 4:
                    break
                if probe_error < 1e-3:
                    x, residual, wanted = x[:, :sides], residual[:, :sides], b
            # Backward errors in units of eps, or upper bounds of them: the scaled norm is at least 1.
            lengths = np.abs(residual[:, :sides] / roots).sum(0)
            if not all_finite(norms := np.abs(x[:, :sides] * roots).sum(0)):
                break
            now = np.where(lengths == 0, 0, lengths / norms / _EPS)
            rates, errors = now / errors, now
            if x.shape[1] > sides:
                continue
            if ((errors <= 1) | (errors * rates <= 1)).all():
                # At this rate one more correction is below the rounding error of a residual.
                x, steps = x + correction(residual), step + 1
            elif ((errors <= 4) | (rates > 1 / 4)).all():
                bound, steps = _WORST_RATIO * _EPS * _norm(a, lower) * np.abs(x).sum(0), step
                if not (all_finite(bound) and (np.abs(residual).sum(0) <= bound).all()):
                    break
            else:
                continue
            note(f"factored in {single}, and refined to {a.dtype} in {steps} steps")
            return x
    raise _NoConvergence("refinement in single precision does not converge")


def _as_fortran(a: Array, lower: bool) -> tuple[Array, str]:
    """A contiguous Hermitian matrix or factor as LAPACK sees it: conjugated, if its rows are contiguous."""
    return (a, "L" if lower else "U") if a.flags.f_contiguous else (a.T, "U" if lower else "L")


def _residual(a: Array, lower: bool, x: Array, b: Array) -> Array:
    """b - a x, a strip at a time. BLAS's symv sums whole columns in order, and that rounding error alone
    can exceed what refinement is to reach."""
    if a.flags.f_contiguous and not a.flags.c_contiguous:
        return _residual(a.T, not lower, x.conj(), b.conj()).conj()
    x, residual = np.asfortranarray(x), b.copy("F")
    few = x.shape[1] <= VECTOR_SOLVES
    inside = np.tri(_STRIP, dtype=bool) if lower else np.tri(_STRIP, dtype=bool).T
    for top in range(0, len(a), _STRIP):
        rows, others = slice(top, top + _STRIP), slice(top) if lower else slice(top + _STRIP, None)
        strip, block = a[rows, others], a[rows, rows]
        corner = np.where(inside[: len(block), : len(block)], block, block.conj().T)
        np.fill_diagonal(corner, block.diagonal().real)
        for columns, out in zip(x.T, residual.T, strict=True) if few else [(x, residual)]:
            out[rows] -= strip @ columns[others] + corner @ columns[rows]
            out[others] -= (columns[rows].conj().T @ strip).conj().T
    return residual


def _norm(a: Array, lower: bool) -> float:
    seen, side = _as_fortran(a, lower)
    return float(blas.call("lansy", a.dtype, "1", side, len(a), seen, len(a), np.empty(len(a))))


@functools.cache
def _epsilon(dtype: np.dtype[Any]) -> float:
    return float(np.finfo(dtype).eps)


def _first_level_outside() -> int:
    packages = (frame.f_globals.get("__package__") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, package in enumerate(packages, 1) if package != __package__), 1)


def ill_conditioned(reciprocal: float) -> str:
    return f"Ill-conditioned matrix (rcond={reciprocal:.3g}): the result may not be accurate"


def _warn_if_singular(factored: Array, lower: bool, norm: float) -> None:
    if norm < math.inf:
        seen, side = _as_fortran(factored, lower)
        reciprocal, _ = routine("pocon", seen.dtype)(seen, norm, side)
        if reciprocal < _epsilon(seen.dtype):
            note(message := ill_conditioned(reciprocal), logging.DEBUG)
            warnings.warn(message, LinAlgWarning, stacklevel=_first_level_outside())
