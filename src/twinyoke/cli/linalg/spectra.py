"""What `svd` and `pca` share: a finite matrix from a file, and several results to files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from twinyoke.devices.blas import Array

from .. import inputs
from ..matrix_files import check_suffix, reader, write_archive, write_matrix

SHOWN = 10


def read_finite(path: Path, header: bool | None, index: bool, lazily: bool = False) -> Array:
    """A vector is one column. A lazy matrix is checked as it is used."""
    a: Array = reader(lazily)(path, header=header, index=index)
    a = a[:, None] if a.ndim == 1 else a
    if not lazily and not (finite := np.isfinite(a)).all():
        row, column = np.unravel_index(finite.argmin(), a.shape)
        raise ValueError(
            f"{path} must not contain infs or NaNs, and "
            f"row {row + 1}, column {column + 1} of its numbers is {a[row, column]}"
        )
    return a


def output_paths(
    out: Path | None, names: Sequence[str], others: Sequence[Path | None], source: Path
) -> dict[str, Path]:
    """An .npz holds every result. Any other file holds the first, and the rest go beside it."""
    paths = dict.fromkeys(names, out) if out else {}
    if out and out.suffix.lower() != ".npz":
        check_suffix(out, ".npz")
        paths |= {name: out.with_suffix(f".{name}{out.suffix}") for name in names[1:]}
    inputs.check_outputs([*dict.fromkeys(paths.values()), *others], [source])
    return paths


def write_results(paths: dict[str, Path], results: dict[str, Array]) -> None:
    for path in dict.fromkeys(paths.values()):
        if path.suffix.lower() == ".npz":
            write_archive(path, results)
        else:
            write_matrix(path, next(results[name] for name in paths if paths[name] == path))


def written(paths: dict[str, Path]) -> list[str]:
    return [
        f"Wrote {', '.join(name for name in paths if paths[name] == path)} to {path}"
        for path in dict.fromkeys(paths.values())
    ]
