"""The Cholesky factor of one matrix.

Tiles are always those of a lower triangle with contiguous rows. An upper one is the same problem
transposed: the lower triangle of A^T is that of conj(A), whose factor is U^T.
"""

import functools
from typing import Any

import numpy as np
from scipy.linalg import lapack

from twinyoke.arrays import Array, check_size
from twinyoke.devices.device import NotPositiveDefinite
from twinyoke.planning.linalg.tilings import Factorization

from .operands import NAMES, all_finite, require_finite, require_finite_triangle
from .running import Setup


@functools.cache
def routine(name: str, dtype: np.dtype[Any]) -> Any:
    return lapack.get_lapack_funcs(name, dtype=dtype)


def factor(a: Array, lower: bool, overwrite: bool, setup: Setup, *, solving: bool = False) -> Array:
    """NaN or inf anywhere in the triangle ends up on the factor's diagonal, or stops the factorization.
    So the input is scanned only after a failure, or before it is overwritten."""
    overwrite = overwrite and a.flags.writeable
    if overwrite:
        require_finite_triangle(a, lower, "a")
    elif a.dtype.kind == "c":
        require_finite(a.diagonal(), "a")  # Its imaginary parts are never used.
    try:
        return attempt(a, lower, setup, overwrite=overwrite)
    except NotPositiveDefinite as failure:
        minor = failure.minor
    if not overwrite:
        require_finite_triangle(a, lower, "a")
    lowest = setup.resources.plan.lowest_precision if setup.devices else None
    raise not_positive_definite(minor, lowest, solving)


def not_positive_definite(minor: int, lowest: str | None, solving: bool) -> np.linalg.LinAlgError:
    """SciPy's `solve` calls such a matrix singular, and programs look for that word."""
    hint = ", so the matrix is singular or indefinite" if solving else ""
    hint += f" (products as coarse as {lowest} were allowed, which may be the cause)" if lowest else ""
    return np.linalg.LinAlgError(f"{minor}-th leading minor of the array is not positive definite{hint}")


def attempt(
    a: Array,
    lower: bool,
    setup: Setup,
    *,
    overwrite: bool = False,
    dtype: np.dtype[Any] | None = None,
    scale: float = 1.0,
) -> Array:
    """The factor of `scale` times `a`, in `dtype`, with zeros in its other triangle."""
    dtype = a.dtype if dtype is None else dtype
    decision = setup.decide(Factorization(len(a), NAMES[dtype.char]))
    if decision.choice.model == "lapack":
        if dtype != a.dtype:
            with np.errstate(all="ignore"):
                a = np.multiply(a, scale, out=np.empty(a.shape, dtype, "F"), casting="unsafe")
            overwrite = True
        elif overwrite and not a.flags.f_contiguous:
            check_size(a.shape, a.nbytes)  # LAPACK works on a copy after all.
        result, info = setup.call(decision, lambda: routine("potrf", dtype)(a, lower, True, overwrite))
        if info:
            raise NotPositiveDefinite(info)
    else:
        source = a if lower else a.T
        if overwrite and source.flags.c_contiguous:
            result = source
            for row in range(len(a)):
                result[row, row + 1 :] = 0
        else:
            result = np.zeros(a.shape, dtype)
        setup.run(decision, {"source": source, "factor": result}, {"copy": {"scale": scale}})
        result = result if lower else result.T
    return require_finite_factor(result)


def require_finite_factor(factored: Array, offset: int = 0) -> Array:
    if not all_finite(diagonal := factored.diagonal()):
        raise NotPositiveDefinite(offset + int(np.isfinite(diagonal).argmin()) + 1)
    return factored
