"""Matrices in .npy, .mtx and .csv files."""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Literal

import numpy as np
import scipy.io

from twinyoke.arrays import check_size, common_type, is_lazy, require_numbers
from twinyoke.devices.blas import Array
from twinyoke.files import open_atomically
from twinyoke.io.text import read_text

from .delimited import parse_delimited
from .matrix_market import read_matrix_market

MAX_DELIMITED_BYTES = 1 << 30
_DELIMITED = {".csv": ",", ".tsv": "\t", ".txt": " "}


def check_suffix(path: Path, also: str = "") -> str:
    if (suffix := path.suffix.lower()) not in (".npy", ".mtx", *_DELIMITED):
        raise ValueError(f"{path} must end in {also and also + ', '}.npy, .mtx, .csv, .tsv or .txt")
    return suffix


def reader(lazily: bool) -> Callable[..., Any]:
    if not lazily:
        return read_matrix
    from .lazy_files import read_lazily

    return read_lazily


def read_matrix(
    path: Path,
    rows: int | Literal["square"] | None = None,
    *,
    gaps: bool = False,
    header: bool | None = None,
    index: bool = False,
) -> Array:
    """One or two dimensions, in the type that it will be computed in. The options are for tables."""
    if path.suffix.lower() == ".zarr":
        raise ValueError(f"{path} is read in chunks by a cluster's workers, so it needs --scheduler")
    suffix = check_suffix(path)
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file")
    text = read_text(path, MAX_DELIMITED_BYTES) if suffix in _DELIMITED else ""
    with reading(path):
        if text:
            matrix = parse_delimited(text, str(path), rows, gaps=gaps, header=header, index=index)
        else:
            matrix = _read_npy(path) if suffix == ".npy" else read_matrix_market(path)
    return matrix.astype(computed_type(matrix, path), copy=False)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise MemoryError(f"cannot read {path}: {error}") from None
    except (ValueError, OverflowError, EOFError, SyntaxError, TokenError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def computed_type(matrix: Array, path: Path) -> np.dtype[Any]:
    require_numbers(matrix, str(path))
    return np.dtype(np.float64) if matrix.dtype.kind in "biu" else common_type(matrix)


def _read_npy(path: Path) -> Array:
    npy_header(path, is_read_whole=True)
    matrix: Array = np.load(path, allow_pickle=False)
    return matrix


def npy_header(path: Path, *, is_read_whole: bool) -> tuple[tuple[int, ...], np.dtype[Any]]:
    formats = np.lib.format
    with path.open("rb") as file:
        header = (
            formats.read_array_header_1_0
            if formats.read_magic(file) == (1, 0)
            else formats.read_array_header_2_0
        )
        shape, _, dtype = header(file)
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


def write_archive(path: Path, matrices: dict[str, Array]) -> None:
    """As `np.savez` does, but a Dask array is never whole in memory."""
    with open_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, matrix in matrices.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write(member, ".npy", matrix)


def _write(file: IO[bytes], suffix: str, matrix: Array) -> None:
    if is_lazy(matrix):
        from .lazy_files import write_npy

        if suffix == ".npy":
            return write_npy(file, matrix)
        check_size(matrix.shape, matrix.nbytes)
        matrix = np.asarray(matrix)
    if suffix == ".npy":
        np.save(file, matrix)
        return
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if suffix == ".mtx":
        scipy.io.mmwrite(file, matrix, symmetry="general")
    elif matrix.size:
        cell = "%.17g%+.17gj" if matrix.dtype.kind == "c" else "%.17g"
        np.savetxt(file, matrix, _DELIMITED[suffix].join([cell] * matrix.shape[1]))
