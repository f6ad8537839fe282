"""Check that a matrix is Hermitian, or make it so from one of its triangles.

Cholesky reads one triangle only, so a matrix that is not Hermitian would get a wrong answer and no error.
"""

from typing import Any

import numpy as np

from twinyoke.arrays import Array, is_lazy

from .operands import require_finite

_BLOCK_ROWS = 256


def as_hermitian(a: Any, name: str, triangle: str | None) -> Any:
    """`triangle`, "lower" or "upper", is mirrored onto the other: in place, unless `a` is a Dask array."""
    if a.ndim != 2 or a.shape[0] != a.shape[1]:
        raise ValueError(f"expected a square matrix, but {name} has shape {a.shape}")
    if is_lazy(a):
        return _as_lazy_hermitian(a, name, triangle)
    view = a.T if triangle == "upper" else a
    roots = np.sqrt(np.abs(a.diagonal()))
    for top in range(0, len(a), _BLOCK_ROWS):
        stop = min(top + _BLOCK_ROWS, len(a))
        rows, transposed = view[top:stop, :stop], view[:stop, top:stop].T
        if triangle:
            np.copyto(transposed, rows.conj(), where=np.tri(stop - top, stop, top - 1, np.bool_))
        require_finite(rows, name)
        require_finite(transposed, name)
        if (differs := _differs(rows, transposed, roots[top:stop, None] * roots[:stop])).any():
            raise _not_hermitian(a, name, *np.argwhere(differs)[0] + (top, 0))
    return a


def _as_lazy_hermitian(a: Any, name: str, triangle: str | None) -> Any:
    import dask.array as da

    from .cluster.files import tile_chunks

    a = a.rechunk(tile_chunks(a.shape, a.dtype), method="tasks")
    if triangle:
        lower = a if triangle == "lower" else a.T.conj()
        a = da.map_blocks(_join_triangles, lower, lower.T.conj(), meta=a._meta)
    roots = da.sqrt(abs(da.diagonal(a)))
    differs = da.map_blocks(_differs, a, a.T, roots[:, None] * roots, meta=np.empty((0, 0), bool))
    if len(rows := np.flatnonzero(differs.any(1).compute())):
        raise _not_hermitian(a, name, int(differs[rows[0]].argmax().compute()), int(rows[0]))
    return a


def _join_triangles(lower: Array, upper: Array, block_id: tuple[int, int]) -> Array:
    row, column = block_id
    if row == column:
        return np.where(np.tri(len(lower), dtype=bool), lower, upper)
    return lower if row > column else upper


def _differs(block: Array, transposed: Array, scales: Array) -> Array:
    """Where |a_ij - conj(a_ji)| is NaN or above sqrt(eps) max(|a_ij|, scale). A scale is sqrt|a_ii a_jj|."""
    with np.errstate(over="ignore"):
        sizes = np.maximum(scales, np.abs(block))
        differs: Array = ~(np.abs(block - transposed.conj()) <= np.sqrt(np.finfo(block.dtype).eps) * sizes)
    return differs


def _not_hermitian(a: Array, name: str, i: int, j: int) -> ValueError:
    below, above = np.asarray(a[i, j]), np.asarray(a[j, i])
    require_finite(np.array([below, above]), name)
    if i == j:
        return ValueError(f"{name} is not Hermitian: its diagonal holds {below:g} in row {i + 1}")
    return ValueError(
        f"{name} is not {'Hermitian' if a.dtype.kind == 'c' else 'symmetric'}: "
        f"row {i + 1}, column {j + 1} is {below:g}, and row {j + 1}, column {i + 1} is {above:g}; "
        "if it holds one triangle, pass --triangle lower or --triangle upper"
    )
