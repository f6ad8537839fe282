"""Matrices in .npy, .mtx and .csv files."""

import math
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO, Literal

import numpy as np
import scipy.io

from twinyoke.devices.blas import Array
from twinyoke.files import open_atomically
from twinyoke.linalg.operands import as_array, check_size, common_type

from .delimited import parse_delimited
from .inputs import read_text
from .matrix_market import read_matrix_market

MAX_DELIMITED_BYTES = 1 << 30
_DELIMITED = {".csv": ",", ".tsv": "\t", ".txt": " "}


def check_suffix(path: Path, also: str = "") -> str:
    if (suffix := path.suffix.lower()) not in (".npy", ".mtx", *_DELIMITED):
        raise ValueError(f"{path} must end in {also and also + ', '}.npy, .mtx, .csv, .tsv or .txt")
    return suffix


def read_matrix(
    path: Path,
    rows: int | Literal["square"] | None = None,
    *,
    gaps: bool = False,
    header: bool | None = None,
    index: bool = False,
) -> Array:
    """One or two dimensions, in the type that it will be computed in. The options are for tables."""
    suffix = check_suffix(path)
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file")
    text = read_text(path, MAX_DELIMITED_BYTES) if suffix in _DELIMITED else ""
    try:
        if text:
            matrix = parse_delimited(text, str(path), rows, gaps=gaps, header=header, index=index)
        else:
            matrix = _read_npy(path) if suffix == ".npy" else read_matrix_market(path)
    except MemoryError as error:
        raise MemoryError(f"cannot read {path}: {error}") from None
    except (ValueError, OverflowError, EOFError, SyntaxError, TokenError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    matrix = as_array(matrix, str(path))
    return matrix.astype(np.float64 if matrix.dtype.kind in "biu" else common_type(matrix), copy=False)


def _read_npy(path: Path) -> Array:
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
        check_size(shape, math.prod(shape) * max(dtype.itemsize, 8 if dtype.kind in "biu" else 4))
        if not dtype.hasobject and path.stat().st_size - file.tell() < size:
            raise ValueError(f"it is too short for the shape {shape} in its header")
    matrix: Array = np.load(path, allow_pickle=False)
    return matrix


def write_matrix(path: Path, matrix: Array) -> None:
    with open_atomically(path) as file:
        _write(file, check_suffix(path), matrix)


def _write(file: BinaryIO, suffix: str, matrix: Array) -> None:
    if suffix == ".npy":
        np.save(file, matrix)
        return
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if suffix == ".mtx":
        scipy.io.mmwrite(file, matrix, symmetry="general")
    elif matrix.size:
        cell = "%.17g%+.17gj" if matrix.dtype.kind == "c" else "%.17g"
        np.savetxt(file, matrix, _DELIMITED[suffix].join([cell] * matrix.shape[1]))
