"""Read and write matrices in .npy, .mtx and .csv files."""

import itertools
import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import scipy.io

from twinyoke.arrays import Array, check_size, common_type, is_lazy, require_numbers
from twinyoke.files import open_atomically, replaced_together

from .delimited import read_delimited
from .matrix_market import read_matrix_market
from .table_layout import Height, TableOptions
from .text import checked_size, format_suffix

MAX_DELIMITED_BYTES = 1 << 30
_DELIMITED = {".csv": ",", ".tsv": "\t", ".txt": " "}


def check_suffix(path: Path, also: str = "") -> str:
    """`also` is another suffix that the caller accepts, for the error message to list."""
    if (suffix := path.suffix.lower()) not in (".npy", ".mtx", *_DELIMITED):
        raise ValueError(f"{path} must end in {f'{also}, ' if also else ''}.npy, .mtx, .csv, .tsv or .txt")
    return suffix


def read_matrix(
    path: Path,
    height: Height = None,
    *,
    gaps: bool = False,
    options: TableOptions | None = None,
    skipped: list[str] | None = None,
) -> Array:
    """A vector or matrix, in the type that it will be computed in. The options are `read_delimited`'s."""
    if path.suffix.lower() == ".zarr":
        raise ValueError(f"{path} is read in chunks by a cluster's workers, so it needs --scheduler")
    suffix = format_suffix(path) if format_suffix(path) in (".mtx", *_DELIMITED) else check_suffix(path)
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file")
    with errors_naming(path):
        if suffix == ".npy":
            matrix = _read_npy(path)
        elif suffix == ".mtx":
            is_packed = path.suffix.lower() == ".gz"
            size = checked_size(path, MAX_DELIMITED_BYTES) if is_packed else path.stat().st_size
            matrix = read_matrix_market(path, size)
        else:
            matrix = read_delimited(
                path, MAX_DELIMITED_BYTES, height, gaps, options or TableOptions(), skipped
            )
    return matrix.astype(computed_type(matrix, path), copy=False)


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise MemoryError(f"cannot read {path}: {error}") from None
    except (ValueError, OverflowError, EOFError, SyntaxError, TokenError) as error:
        is_named = str(error).startswith(str(path))
        raise ValueError(str(error) if is_named else f"cannot read {path}: {error}") from None


def computed_type(matrix: Array, path: Path) -> np.dtype[Any]:
    require_numbers(matrix, str(path))
    return np.dtype(np.float64) if matrix.dtype.kind in "biu" else common_type(matrix)


def require_finite_entries(matrix: Array, path: Path) -> None:
    if not (finite := np.isfinite(matrix)).all():
        row, column = np.unravel_index(finite.argmin(), matrix.shape)
        raise ValueError(
            f"{path} must not contain infs or NaNs, and "
            f"row {row + 1}, column {column + 1} of its numbers is {matrix[row, column]}"
        )


def _read_npy(path: Path) -> Array:
    npy_header(path, is_read_whole=True)
    matrix: Array = np.load(path, allow_pickle=False)
    return matrix


def npy_header(path: Path, *, is_read_whole: bool) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and type, checked against the file's size; and against free memory, if `is_read_whole`."""
    formats = np.lib.format
    with path.open("rb") as file:
        is_version_1 = formats.read_magic(file) == (1, 0)
        read_header = formats.read_array_header_1_0 if is_version_1 else formats.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if len(shape) not in (1, 2) or min(shape) < 0:
            raise ValueError(f"it has shape {shape}, which is no matrix")
        size = math.prod(shape) * dtype.itemsize
        if is_read_whole:
            check_size(shape, math.prod(shape) * max(dtype.itemsize, 8 if dtype.kind in "biu" else 4))
        if not dtype.hasobject and path.stat().st_size - file.tell() < size:
            raise ValueError(f"it is too short for the shape {shape} in its header")
    return shape, dtype


def write_matrix(path: Path, matrix: Array) -> None:
    with open_atomically(path) as file:
        _write(file, check_suffix(path), matrix)


def result_paths(out: Path, names: Sequence[str]) -> dict[str, Path]:
    """An .npz holds every result. Any other file holds the first, and the rest go beside it."""
    if out.suffix.lower() == ".npz":
        return dict.fromkeys(names, out)
    check_suffix(out, ".npz")
    return {names[0]: out} | {name: out.with_suffix(f".{name}{out.suffix}") for name in names[1:]}


def write_results(paths: dict[str, Path], results: dict[str, Array]) -> None:
    """`paths` is from `result_paths`. All of the files are replaced, or none."""
    with replaced_together(paths.values()):
        for path, name in {path: name for name, path in paths.items()}.items():
            if path.suffix.lower() == ".npz":
                _write_archive(path, results)
            else:
                write_matrix(path, results[name])


def _write_archive(path: Path, matrices: dict[str, Array]) -> None:
    """As `np.savez` does, but a Dask array is never whole in memory."""
    with open_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, matrix in matrices.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write(member, ".npy", matrix)


def _write(file: IO[bytes], suffix: str, matrix: Array) -> None:
    if is_lazy(matrix):
        if suffix == ".npy":
            return _write_npy_in_bands(file, matrix)
        check_size(matrix.shape, matrix.nbytes)
        matrix = np.asarray(matrix)
    if suffix == ".npy":
        # Given a real file, NumPy writes it from C, and loses the cause of a failure.
        np.save(SimpleNamespace(write=file.write), matrix)
        return
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if suffix == ".mtx":
        scipy.io.mmwrite(file, matrix, symmetry="general")
    elif matrix.size:
        cell = "%.17g%+.17gj" if matrix.dtype.kind == "c" else "%.17g"
        np.savetxt(file, matrix, _DELIMITED[suffix].join([cell] * matrix.shape[1]))


def _write_npy_in_bands(file: IO[bytes], array: Any) -> None:
    """Fetch and write a Dask array a band of rows at a time, of at most about 256 MB."""
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": tuple(map(int, array.shape))}
    np.lib.format.write_array_header_2_0(file, header)
    height = max(1, (256 << 20) * len(array) // max(1, array.nbytes))
    for start, stop in itertools.pairwise(itertools.accumulate(map(int, array.chunks[0]), initial=0)):
        for top in range(start, stop, height):
            file.write(np.ascontiguousarray(array[top : min(stop, top + height)].compute()).data)
