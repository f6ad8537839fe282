"""The files that a command's options name. With `on_cluster`, a matrix is read as a Dask array."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from twinyoke.io.matrix_files import read_matrix, require_finite_entries, result_paths
from twinyoke.linalg.hermitian import as_hermitian
from twinyoke.linalg.operands import require_finite

from ..inputs import check_outputs, lowered


def _read(path: Path, on_cluster: bool, **table_options: Any) -> Any:
    if on_cluster:
        from twinyoke.linalg.cluster.files import read_lazily

        return read_lazily(path, **table_options)
    return read_matrix(path, **table_options)


def read_hermitian(path: Path, on_cluster: bool, triangle: str | None) -> Any:
    triangle = lowered(triangle)
    if triangle not in (None, "lower", "upper"):
        raise ValueError(f"--triangle must be lower or upper, not {triangle!r}")
    return as_hermitian(_read(path, on_cluster, height="square", gaps=bool(triangle)), str(path), triangle)


def read_right_sides(path: Path, on_cluster: bool, height: int, matrix: Path) -> Any:
    """`height` is the order of the system in the file `matrix`."""
    sides = _read(path, on_cluster, height=height)
    if not on_cluster:
        require_finite(sides, str(path))
    if sides.shape == (1, height):
        sides = sides.T  # One right-hand side, saved as a row.
    if len(sides) != height:
        raise ValueError(f"{matrix} has {height} rows, but {path} has {len(sides)}")
    return sides


def read_finite(path: Path, on_cluster: bool, header: bool | None, index: bool) -> Any:
    """A vector becomes one column. A Dask array is not checked here, but by the tasks that use it."""
    matrix = _read(path, on_cluster, header=header, index=index)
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
