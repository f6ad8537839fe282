"""The files that a command's options name. With `on_cluster`, a matrix is read as a Dask array."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from twinyoke.io.matrix_files import read_matrix, require_finite_entries, result_paths
from twinyoke.io.table_layout import TableOptions
from twinyoke.linalg.hermitian import as_hermitian
from twinyoke.linalg.operands import require_finite

from ..inputs import check_outputs, lowered
from .options import ReadOptions


def _read(path: Path, on_cluster: bool, reading: ReadOptions, skipped: list[str], **shape: Any) -> Any:
    """What a table holds beside its numbers is described in `skipped`, for the report."""
    keywords = {"options": TableOptions(**vars(reading)), "skipped": skipped, **shape}
    if on_cluster:
        from twinyoke.linalg.cluster.files import read_lazily

        return read_lazily(path, **keywords)
    return read_matrix(path, **keywords)


def read_hermitian(
    path: Path, on_cluster: bool, triangle: str | None, reading: ReadOptions, skipped: list[str]
) -> Any:
    triangle = lowered(triangle)
    if triangle not in (None, "lower", "upper"):
        raise ValueError(f"--triangle must be lower or upper, not {triangle!r}")
    matrix = _read(path, on_cluster, reading, skipped, height="square", gaps=bool(triangle))
    return as_hermitian(matrix, str(path), triangle)


def read_right_sides(
    path: Path, on_cluster: bool, height: int, matrix: Path, reading: ReadOptions, skipped: list[str]
) -> Any:
    """`height` is the order of the system in the file `matrix`."""
    try:
        sides = _read(path, on_cluster, reading, skipped, height=height)
    except ValueError as error:  # These options have other names for B than for A.
        raise ValueError(
            re.sub(r" --(no-)?(?=header|index|decimal|separator|skip-[lc])", r" --\1b-", str(error))
        ) from None
    if not on_cluster:
        require_finite(sides, str(path))
    if sides.shape == (1, height):
        sides = sides.T  # One right-hand side, saved as a row.
    if len(sides) != height:
        raise ValueError(f"{matrix} has {height} rows, but {path} has {len(sides)}")
    return sides


def read_finite(path: Path, on_cluster: bool, reading: ReadOptions, skipped: list[str]) -> Any:
    """A vector becomes one column. A Dask array is not checked here, but by the tasks that use it."""
    matrix = _read(path, on_cluster, reading, skipped)
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if not on_cluster:
        require_finite_entries(matrix, path)
    return matrix


def checked_result_paths(
    out: Path | None, names: Sequence[str], source: Path, trace: Path | None, plot: Path | None
) -> dict[str, Path]:
    paths = result_paths(out, names) if out else {}
    check_outputs([*dict.fromkeys(paths.values()), trace], [source], plot)
    return paths
