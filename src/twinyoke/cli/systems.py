"""What `cholesky` and `solve` share: a Hermitian matrix from a file, and the report."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from twinyoke.devices.blas import Array
from twinyoke.linalg.operands import require_finite

from .inputs import lowered
from .matrix_files import read_matrix
from .watching import print_runs

_BLOCK = 256


def read_hermitian(path: Path, triangle: str | None) -> Array:
    """The library reads one triangle, so a file that is not symmetric would give a wrong answer."""
    triangle = lowered(triangle)
    if triangle not in (None, "lower", "upper"):
        raise ValueError(f"--triangle must be lower or upper, not {triangle!r}")
    a = read_matrix(path, "square", gaps=bool(triangle))
    if a.ndim != 2 or a.shape[0] != a.shape[1]:
        raise ValueError(f"expected a square matrix, but {path} has shape {a.shape}")
    view, tolerance = a.T if triangle == "upper" else a, np.sqrt(np.finfo(a.dtype).eps)
    roots = np.sqrt(np.abs(a.diagonal()))
    for top in range(0, len(a), _BLOCK):
        stop = min(top + _BLOCK, len(a))
        kept, mirror = view[top:stop, :stop], view[:stop, top:stop].T
        if triangle:
            np.copyto(mirror, kept.conj(), where=np.tri(stop - top, stop, top - 1, np.bool_))
        require_finite(kept, str(path))
        require_finite(mirror, str(path))
        with np.errstate(over="ignore"):
            sizes = np.maximum(roots[top:stop, None] * roots[:stop], np.abs(kept))
            differs = np.abs(kept - mirror.conj()) > tolerance * sizes
        if differs.any():
            i, j = np.argwhere(differs)[0] + (top, 0)
            if i == j:
                raise ValueError(f"{path} is not Hermitian: its diagonal holds {a[i, i]:g} in row {i + 1}")
            raise ValueError(
                f"{path} is not {'Hermitian' if a.dtype.kind == 'c' else 'symmetric'}: "
                f"row {i + 1}, column {j + 1} is {a[i, j]:g}, "
                f"and row {j + 1}, column {i + 1} is {a[j, i]:g}; "
                "if it holds one triangle, pass --triangle lower or --triangle upper"
            )
    return a


def largest_entry(a: Array) -> float:
    """Of a positive definite matrix. Dividing by it keeps norms from overflowing."""
    return float(np.abs(a.diagonal()).max(initial=np.finfo(a.dtype).tiny))


def print_result(report: dict[str, Any], residual: str, written: str, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report))
        return
    console = print_runs(report)
    console.print(f"Relative residual {residual}: {report['residual']:.2g}")
    console.print(f"Wrote {written} to {report['out']}")
