"""What `cholesky` and `solve` share: a Hermitian matrix from a file, and the report."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from twinyoke.devices.blas import Array
from twinyoke.linalg.operands import require_finite

from ..inputs import lowered
from ..matrix_files import reader
from .watching import print_runs

_BLOCK = 256


def read_hermitian(path: Path, triangle: str | None, lazily: bool) -> Any:
    """The library reads one triangle, so a file that is not symmetric would give a wrong answer."""
    triangle = lowered(triangle)
    if triangle not in (None, "lower", "upper"):
        raise ValueError(f"--triangle must be lower or upper, not {triangle!r}")
    a = reader(lazily)(path, "square", gaps=bool(triangle))
    if a.ndim != 2 or a.shape[0] != a.shape[1]:
        raise ValueError(f"expected a square matrix, but {path} has shape {a.shape}")
    if lazily:
        return _lazy_hermitian(a, path, triangle)
    view = a.T if triangle == "upper" else a
    roots = np.sqrt(np.abs(a.diagonal()))
    for top in range(0, len(a), _BLOCK):
        stop = min(top + _BLOCK, len(a))
        kept, mirror = view[top:stop, :stop], view[:stop, top:stop].T
        if triangle:
            np.copyto(mirror, kept.conj(), where=np.tri(stop - top, stop, top - 1, np.bool_))
        require_finite(kept, str(path))
        require_finite(mirror, str(path))
        if (differs := _differs(kept, mirror, roots[top:stop, None] * roots[:stop])).any():
            raise _not_hermitian(a, path, *np.argwhere(differs)[0] + (top, 0))
    return a


def _differs(kept: Array, mirror: Array, scales: Array) -> Array:
    with np.errstate(over="ignore"):
        sizes = np.maximum(scales, np.abs(kept))
        differs: Array = ~(np.abs(kept - mirror.conj()) <= np.sqrt(np.finfo(kept.dtype).eps) * sizes)
    return differs


def _not_hermitian(a: Array, path: Path, i: int, j: int) -> ValueError:
    below, above = np.asarray(a[i, j]), np.asarray(a[j, i])
    require_finite(np.array([below, above]), str(path))
    if i == j:
        return ValueError(f"{path} is not Hermitian: its diagonal holds {below:g} in row {i + 1}")
    return ValueError(
        f"{path} is not {'Hermitian' if a.dtype.kind == 'c' else 'symmetric'}: "
        f"row {i + 1}, column {j + 1} is {below:g}, and row {j + 1}, column {i + 1} is {above:g}; "
        "if it holds one triangle, pass --triangle lower or --triangle upper"
    )


def _lazy_hermitian(a: Any, path: Path, triangle: str | None) -> Any:
    import dask.array as da

    from ..lazy_files import tiles_of

    a = a.rechunk(tiles_of(a.shape, a.dtype), method="tasks")
    if triangle:
        lower = a if triangle == "lower" else a.T.conj()
        a = da.map_blocks(_mirrored, lower, lower.T.conj(), meta=a._meta)
    roots = da.sqrt(abs(da.diagonal(a)))
    differs = da.map_blocks(_differs, a, a.T, roots[:, None] * roots, meta=np.empty((0, 0), bool))
    if len(rows := np.flatnonzero(differs.any(1).compute())):
        raise _not_hermitian(a, path, int(differs[rows[0]].argmax().compute()), int(rows[0]))
    return a


def _mirrored(lower: Array, upper: Array, block_id: tuple[int, int]) -> Array:
    row, column = block_id
    if row == column:
        return np.where(np.tri(len(lower), dtype=bool), lower, upper)
    return lower if row > column else upper


def largest_entry(a: Array) -> float:
    """Of a positive definite matrix. Dividing by it keeps norms from overflowing."""
    return float(np.abs(np.asarray(np.diagonal(a))).max(initial=np.finfo(a.dtype).tiny))


def print_result(report: dict[str, Any], residual: str, written: str, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report))
        return
    console = print_runs(report)
    console.print(f"Relative residual {residual}: {report['residual']:.2g}")
    console.print(f"Wrote {written} to {report['out']}")
