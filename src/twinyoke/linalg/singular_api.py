"""`svd`, `svdvals` and `pca`. `devices` and `plan` are as for Cholesky.

NaN and inf raise ValueError whatever `check_finite` says. The input is never overwritten, so that a call of
LAPACK that fails can be tried again.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from twinyoke.arrays import Array, check_size, common_type, is_lazy
from twinyoke.planning.linalg.plan import Plan
from twinyoke.planning.linalg.svd.shapes import SvdShape
from twinyoke.planning.report import check_count

from .operands import NAMES, as_array, converted, like, require_finite, require_finite_values
from .running import Setup, announce, setup_for
from .singular.lapack import by_lapack
from .singular.routes import route_for
from .singular.stages import decompose

_SCAN_ELEMENTS = 1 << 22


class Components(NamedTuple):
    components: Any
    """One in each row, with its largest entry positive."""
    explained_variance: Any
    scores: Any
    """The centred samples in the components' coordinates."""


def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
    *,
    devices: Any = None,
    plan: Plan | str | None = None,
) -> Any:
    """(U, s, Vh) with a = U diag(s) Vh and s descending; or s alone, unless `compute_uv`."""
    if not isinstance(lapack_driver, str):
        raise TypeError(f"lapack_driver must be a string, not {lapack_driver!r}")
    if lapack_driver not in ("gesdd", "gesvd"):
        raise ValueError(f"lapack_driver must be 'gesdd' or 'gesvd', not {lapack_driver!r}")
    if is_lazy(a):
        from .cluster import singular

        if lapack_driver == "gesvd":
            raise ValueError("lapack_driver='gesvd' is one call of LAPACK, which cannot take a Dask array")
        return singular.svd(a, bool(full_matrices), bool(compute_uv), devices, plan)
    setup, matrix = setup_for(devices, plan, a), as_array(a, "a")
    if matrix.ndim < 2:
        raise ValueError(f"expected a matrix, but a has shape {matrix.shape}")
    if lapack_driver == "gesvd":
        if setup.resources.plan.rules_out_lapack:
            raise ValueError("lapack_driver='gesvd' asks for LAPACK, and the plan for two stages")
        plan = dataclasses.replace(setup.resources.plan, model="lapack")
        setup.resources = setup.resources._replace(plan=plan)
    small, large = sorted(matrix.shape[-2:])
    vectors = (small, large if full_matrices else small) if compute_uv else None
    if matrix.ndim == 2 and small:
        results = _svd_of_matrix(matrix, common_type(matrix), vectors, setup, lapack_driver)
    else:
        results = _svd_of_batch(matrix, vectors, setup, lapack_driver)
    return tuple(like(result, a) for result in results) if compute_uv else like(results[0], a)


def svdvals(
    a: Any,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    devices: Any = None,
    plan: Plan | str | None = None,
) -> Any:
    """The singular values, in descending order."""
    return svd(a, compute_uv=False, devices=devices, plan=plan)


def pca(
    x: Any, components: int | None = None, *, devices: Any = None, plan: Plan | str | None = None
) -> Components:
    """The leading principal components of the samples in x's rows; by default, all of them.

    Signs and variances are scikit-learn's. Only the components asked for are back-transformed.
    """
    setup, samples = setup_for(devices, plan, x), as_array(x, "x")
    if samples.ndim != 2 or len(samples) < 2 or not samples.size:
        raise ValueError(f"x must hold two or more samples, one in each row, but has shape {samples.shape}")
    count = min(samples.shape) if components is None else components
    check_count("components", count, 1, min(samples.shape))
    count, dtype = int(count), np.dtype(np.float64) if samples.dtype.kind in "biu" else common_type(samples)
    needed = _shape(samples, dtype, (count, count)).peak_bytes(True) + samples.size * dtype.itemsize
    check_size(samples.shape, needed)
    _scan_for_nan(samples, "x")
    try:
        with np.errstate(all="ignore", over="raise"):
            mean = samples.mean(0, np.promote_types(dtype, np.float64))
            centred = np.subtract(samples, mean, out=np.empty_like(samples, dtype), casting="same_kind")
            u, s, vh = _svd_of_matrix(centred, dtype, (count, count), setup, "gesdd")
            variance = np.square(s[:count] / math.sqrt(len(samples) - 1))
    except FloatingPointError:
        raise np.linalg.LinAlgError(f"the mean or the variance of x overflows {dtype}") from None
    vh = vh[:count]
    largest = vh[np.arange(count), np.abs(vh).argmax(1)]
    with np.errstate(under="ignore"):
        signs = largest / np.abs(largest)
        results = vh / signs[:, None], variance, u[:, :count] * (s[:count] * signs)
    return Components(*(like(result, x) for result in results))


def _scan_for_nan(a: Array, name: str) -> None:
    if a.size <= _SCAN_ELEMENTS:
        require_finite(a, name)
        return
    outer_axis = int(np.argmax(np.where(np.array(a.shape) > 1, np.abs(a.strides), 0)))
    for part in np.array_split(a, a.size // _SCAN_ELEMENTS, outer_axis):
        require_finite(part, name)


def _shape(a: Array, dtype: np.dtype[Any], vectors: tuple[int, int] | None) -> SvdShape:
    small, large = sorted(a.shape[-2:])
    left, right = vectors or (0, 0)
    return SvdShape(small, large, NAMES[dtype.char], left, right)


def _svd_of_matrix(
    a: Array, dtype: np.dtype[Any], vectors: tuple[int, int] | None, setup: Setup, driver: str
) -> tuple[Array, ...]:
    """`vectors` is the least number of singular vectors to return for the shorter and the longer side."""
    shape, copy = _shape(a, dtype, vectors), 0 if a.dtype == dtype else a.size * dtype.itemsize
    largest = (shape.right, shape.columns) if shape.right > shape.rows else a.shape
    check_size(largest, copy + min(shape.peak_bytes(True), shape.peak_bytes(False)))
    route = route_for(shape, setup.resources)
    check_size(largest, copy + shape.peak_bytes(not route.lapack))
    for message in route.notes:
        announce(message)
    a = converted(a, dtype)
    if route.lapack:
        _scan_for_nan(a, "a")
        results = setup.call(route.lapack, lambda: by_lapack(a, shape, driver))
    else:
        is_tall = len(a) > a.shape[1]
        with np.errstate(all="ignore"):
            left, values, right = decompose(a.T if is_tall else a, route, setup)
            results = (values.astype(a.real.dtype),)
        if left is not None and right is not None:
            left = np.conjugate(left, out=left) if dtype.kind == "c" else left
            results = (right.T, *results, left) if is_tall else (left.T, *results, right)
    require_finite_values(results[len(results) // 2])
    return results


def _svd_of_batch(a: Array, vectors: tuple[int, int] | None, setup: Setup, driver: str) -> tuple[Array, ...]:
    """The SVD of each matrix in a batch. It also takes an empty matrix, whose full bases are identities."""
    dtype, (*batch, rows, columns) = common_type(a), a.shape
    shapes = [(min(rows, columns),)]
    if vectors:
        left, right = reversed(vectors) if rows > columns else vectors
        shapes = [(rows, left), *shapes, (right, columns)]
    check_size(max(shapes, key=math.prod), math.prod(batch) * sum(map(math.prod, shapes)) * dtype.itemsize)
    _scan_for_nan(a, "a")
    results = [np.zeros((*batch, *dims), dtype if len(dims) > 1 else dtype.char.lower()) for dims in shapes]
    for index in np.ndindex(*batch) if a.size else ():
        for into, part in zip(results, _svd_of_matrix(a[index], dtype, vectors, setup, driver), strict=True):
            into[index] = part
    for basis in results[::2] if vectors and not a.size else ():
        diagonal = np.arange(min(basis.shape[-2:]))
        basis[..., diagonal, diagonal] = 1
    return tuple(results)
