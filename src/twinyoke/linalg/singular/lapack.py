"""The whole SVD by one of LAPACK's drivers.

They are called directly: for a small matrix, SciPy's checks and workspace query take as long as the work.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg

from twinyoke.arrays import MAX_ELEMENTS, Array
from twinyoke.planning.linalg.svd.shapes import SvdShape

from ..running import announce


@functools.lru_cache(maxsize=256)
def _prepared(
    driver: str, dtype: np.dtype[Any], sides: tuple[int, ...], vectors: bool, full: bool
) -> Callable[[Array], tuple[Array, Array, Array, int]]:
    routine, query = scipy.linalg.get_lapack_funcs((driver, f"{driver}_lwork"), dtype=dtype)
    options = {"compute_uv": vectors, "full_matrices": full}
    # The size comes back in the matrix's own precision, so it may have been rounded down.
    size = int(query(*sides, **options)[0].real * (1 + 2**-22))
    return functools.partial(routine, lwork=min(size, MAX_ELEMENTS), **options)


def by_lapack(a: Array, shape: SvdShape, driver: str) -> tuple[Array, ...]:
    u, s, vh, info = _prepared(driver, a.dtype, a.shape, shape.left > 0, shape.right > shape.rows)(a)
    if info < 0:
        raise np.linalg.LinAlgError(f"LAPACK's {driver} refused its argument {-info}")
    if info and driver == "gesvd":
        raise np.linalg.LinAlgError("the SVD did not converge")
    if info:
        del u, vh
        announce("LAPACK's divide and conquer did not converge, so its QR iteration computed the SVD")
        return by_lapack(a, shape, "gesvd")
    return (u, s, vh) if shape.left else (s,)
