"""Matrices in files, as Dask arrays. A worker reads its own chunks, and results are written one at a time."""

import functools
import math
import zlib
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

import dask.array as da
import numpy as np

from twinyoke.devices.blas import Array
from twinyoke.linalg.cluster.setup import cluster_in_use
from twinyoke.linalg.operands import NAMES
from twinyoke.runtime.cluster.building import spans_of

from .display import note
from .linalg.cluster import require
from .matrix_files import computed_type, npy_header, read_matrix, reading


def read_lazily(path: Path, *rows: Any, **options: Any) -> da.Array:
    """The other arguments are `read_matrix`'s."""
    suffix = path.suffix.lower()
    if suffix == ".zarr":
        return _zarr(path)
    if suffix != ".npy" or not path.is_file():
        whole = read_matrix(path, *rows, **options)
        note(f"{path} is read here, and sent to the workers; they would read .npy or .zarr themselves")
        return da.from_array(whole, tiles_of(whole.shape, whole.dtype))
    with reading(path):
        shape, stored = npy_header(path, is_read_whole=False)
    dtype, status = computed_type(np.empty(0, stored), path), path.stat()
    read = functools.partial(_npy_chunk, path.resolve(), status.st_size, dtype)
    name = f"read-{path.resolve()}-{status.st_mtime_ns}"
    return da.map_blocks(
        read, chunks=tiles_of(shape, dtype), meta=np.empty((0,) * len(shape), dtype), token=name
    )


def tiles_of(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[tuple[int, ...], ...]:
    cluster = cluster_in_use()
    tiles = (cluster.tiles(side, NAMES[dtype.char]) if side else [(0, 0)] for side in shape)
    return tuple(tuple(stop - start for start, stop in own) for own in tiles)


def _npy_chunk(path: Path, size: int, dtype: np.dtype[Any], block_info: Any) -> Array:
    if not path.is_file() or path.stat().st_size != size:
        raise FileNotFoundError(f"a worker does not see {path}: put it on a file system that they all share")
    return np.array(np.load(path, mmap_mode="r", allow_pickle=False)[_place(block_info)], dtype)


def _zarr(path: Path) -> da.Array:
    require("zarr")
    import zarr
    from distributed import get_client

    if not path.is_dir():
        raise FileNotFoundError(f"{path} is not a folder")
    # A chunk that is not there would be read as zeros.
    if not all(get_client().run(path.resolve().is_dir).values()):
        raise FileNotFoundError(f"a worker does not see {path}: put it on a file system that they all share")
    try:
        stored = zarr.open_array(path.resolve(), mode="r")
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise ValueError(f"cannot read {path} as one Zarr array: {error}") from None
    if stored.ndim not in (1, 2):
        raise ValueError(f"{path} has shape {stored.shape}, which is no matrix")
    dtype = computed_type(np.empty(0, stored.dtype), path)
    chunks = tiles_of(stored.shape, dtype)
    if stored.size:  # Whole stored chunks, as many together as make a tile.
        each, most = list(map(min, stored.chunks, stored.shape)), math.prod(map(max, chunks))
        for axis, wanted in enumerate(map(max, chunks)):
            each[axis] *= max(1, min(wanted // each[axis], most // math.prod(each)))
        chunks = da.core.normalize_chunks(tuple(each), stored.shape)
    read = functools.partial(_zarr_chunk, stored, path, dtype)
    return da.map_blocks(
        read, chunks=chunks, meta=np.empty((0,) * stored.ndim, dtype), token=f"read-{uuid4()}"
    )


def _zarr_chunk(stored: Any, path: Path, dtype: np.dtype[Any], block_info: Any) -> Array:
    try:
        return np.asarray(stored[_place(block_info)], dtype)
    except (RuntimeError, ValueError, OSError, EOFError, zlib.error) as error:  # Each codec has its own.
        raise ValueError(f"cannot read chunk data of {path}: {error}") from None


def _place(block_info: Any) -> tuple[slice, ...]:
    return tuple(slice(*own) for own in block_info[None]["array-location"])


def write_npy(file: IO[bytes], array: da.Array) -> None:
    """A band of rows at a time, of at most about 256 MB."""
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": tuple(map(int, array.shape))}
    np.lib.format.write_array_header_2_0(file, header)
    step = max(1, (256 << 20) * len(array) // max(1, array.nbytes))
    for start, stop in spans_of(array.chunks[0]):
        for top in range(start, stop, step):
            file.write(np.ascontiguousarray(array[top : min(stop, top + step)].compute()).data)
