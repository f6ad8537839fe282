"""Estimate a positive definite matrix's condition number in the 1-norm, as tasks of a Dask graph.

The method is Hager's and Higham's, as in LAPACK's `pocon`. A graph cannot loop until it converges, so there
are always three solves. Each gives a lower bound of |A^-1|:

    y = A^-1 x, for an even x and an alternating one       |y|_1 / |x|_1
    z = A^-1 sign(y)                                       |z|_inf, since A is Hermitian
    w = A^-1 e_j, where j is the place of the largest z    |w|_1

Right-hand sides are scaled by sqrt|A|, so that neither a huge matrix nor a tiny one makes a solve overflow.
"""

import functools
import math
import sys
import warnings
from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import LinAlgWarning

from twinyoke.arrays import Array
from twinyoke.planning.graph import Region, Span
from twinyoke.planning.machine import DType
from twinyoke.runtime.cluster.building import ChunkMap, DaskGraphBuilder, Key
from twinyoke.runtime.cluster.tiles import current_worker, tell

from ..systems import ill_conditioned

_URGENT_SECONDS = 1e6
"""Puts the norm's tasks before all others. Run late, they would keep the whole input in memory."""


def add_check(
    builder: DaskGraphBuilder, tiles: Sequence[Span], solve: Callable[[int], None], raises: bool
) -> Key:
    """The task that warns if the array "source", given by its lower triangle, is ill-conditioned.

    `solve(count)` adds tasks that solve in place for the `count` rows of the array "x".
    """
    size, kept = tiles[-1][1], builder.arrays["x"]
    regions = [Region("source", rows, columns) for i, rows in enumerate(tiles) for columns in tiles[: i + 1]]
    sums = [builder.read("sums", functools.partial(_sums, at.rows == at.columns), at) for at in regions]
    norm = builder.call("norm", functools.partial(_norm, size, regions), *sums, seconds=_URGENT_SECONDS)

    def solved(count: int, sides: Callable[..., Array], *earlier: Key) -> Key:
        whole = Region("x", (0, count), (0, size))
        probe = builder.call("probe", functools.partial(_scaled, sides, builder.dtype), norm, *earlier)
        builder.arrays["x"] = [ChunkMap.of({whole: probe})]
        solve(count)
        return builder.read("probed", np.asarray, whole)

    y = solved(2, functools.partial(_starts, size))
    z = solved(2, _signs, y)
    w = solved(1, _unit_at_largest, z)
    builder.arrays["x"] = kept
    return builder.call("condition", functools.partial(_judge, raises), norm, y, z, w)


def is_warning_an_error() -> bool:
    """Whether this process's filters raise the warning. A worker has its own, so it must be told."""
    for action, text, category, module, _ in warnings.filters:
        if (
            issubclass(LinAlgWarning, category)
            and not module
            and (not text or text.match(ill_conditioned(0)))
        ):
            return action == "error"
    return False


def _sums(is_diagonal: bool, tile: Array) -> tuple[Array, Array]:
    """What a tile adds to the column sums of |A|: for its own columns, and for those of its mirror image."""
    with np.errstate(all="ignore"):
        sizes = np.tril(np.abs(tile), -1) if is_diagonal else np.abs(tile)
        diagonal = np.abs(tile.diagonal().real) if is_diagonal else 0
        return sizes.sum(0, np.float64) + diagonal, sizes.sum(1, np.float64)


def _norm(size: int, regions: Sequence[Region], *sums: tuple[Array, Array]) -> float:
    totals = np.zeros(size)
    with np.errstate(all="ignore"):
        for region, (own, mirrored) in zip(regions, sums, strict=True):
            totals[slice(*region.columns)] += own
            totals[slice(*region.rows)] += mirrored
    return float(np.fmin(totals.max(), sys.float_info.max))


def _scaled(sides: Callable[..., Array], dtype: DType, norm: float, *earlier: Array) -> Array:
    with np.errstate(all="ignore"):
        return (sides(*earlier) * math.sqrt(norm)).astype(dtype)


def _starts(size: int) -> Array:
    starts = np.stack([np.ones(size), np.linspace(1, 2, size) * (-1) ** np.arange(size)])
    result: Array = starts / np.abs(starts).sum(1, keepdims=True)
    return result


def _signs(y: Array) -> Array:
    return np.where(np.isfinite(signs := y / np.abs(y)), signs, 1)


def _unit_at_largest(z: Array) -> Array:
    return np.eye(1, z.shape[1], int(np.abs(z).max(0).argmax()))


def _judge(raises: bool, norm: float, y: Array, z: Array, w: Array) -> float:
    """The reciprocal of the condition number. It is 0 if a solve overflowed."""
    with np.errstate(all="ignore"):
        bounds = [*np.abs(y).sum(1, np.float64), np.abs(z).max(), np.abs(w).sum(dtype=np.float64)]
        reciprocal = float(np.nan_to_num(1 / (np.max(bounds) * math.sqrt(norm))))
    if reciprocal < np.finfo(y.dtype).eps:
        message = ill_conditioned(reciprocal)
        if raises:
            raise LinAlgWarning(message)
        if current_worker():
            tell(message)
            sys.modules["distributed"].warn(message, LinAlgWarning)  # It reaches the clients too.
        else:
            warnings.warn(message, LinAlgWarning, stacklevel=1)
    return reciprocal
