"""Matrices in files, as Dask arrays. A worker reads its own chunks, and results are written one at a time."""

import functools
from pathlib import Path
from typing import IO, Any

import dask.array as da
import numpy as np

from twinyoke.devices.blas import Array
from twinyoke.linalg.cluster.setup import cluster_in_use
from twinyoke.linalg.operands import NAMES
from twinyoke.runtime.cluster.building import spans_of

from .cluster import require
from .display import note
from .matrix_files import computed_type, npy_header, read_matrix, reading


def read_lazily(path: Path, *rows: Any, **options: Any) -> da.Array:
    """The other arguments are `read_matrix`'s."""
    suffix = path.suffix.lower()
    if suffix == ".zarr":
        array = _zarr(path)
        return array.astype(computed_type(array._meta, path))
    if suffix != ".npy" or not path.is_file():
        whole = read_matrix(path, *rows, **options)
        note(f"{path} is read here, and sent to the workers; they would read .npy or .zarr themselves")
        return da.from_array(whole, _chunks(whole.shape, whole.dtype))
    with reading(path):
        shape, stored = npy_header(path, is_read_whole=False)
    dtype, status = computed_type(np.empty(0, stored), path), path.stat()
    read = functools.partial(_npy_chunk, path.resolve(), status.st_size, dtype)
    name = f"read-{path.resolve()}-{status.st_mtime_ns}"
    return da.map_blocks(
        read, chunks=_chunks(shape, dtype), meta=np.empty((0,) * len(shape), dtype), token=name
    )


def _chunks(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[tuple[int, ...], ...]:
    cluster = cluster_in_use()
    tiles = (cluster.tiles(side, NAMES[dtype.char]) if side else [(0, 0)] for side in shape)
    return tuple(tuple(stop - start for start, stop in own) for own in tiles)


def _npy_chunk(path: Path, size: int, dtype: np.dtype[Any], block_info: Any) -> Array:
    if not path.is_file() or path.stat().st_size != size:
        raise FileNotFoundError(f"a worker does not see {path}: put it on a file system that they all share")
    where = tuple(slice(*own) for own in block_info[None]["array-location"])
    return np.array(np.load(path, mmap_mode="r", allow_pickle=False)[where], dtype)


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
    return da.from_array(stored, stored.chunks)


def write_npy(file: IO[bytes], array: da.Array) -> None:
    """A band of rows at a time, of at most about 256 MB."""
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": tuple(map(int, array.shape))}
    np.lib.format.write_array_header_2_0(file, header)
    step = max(1, (256 << 20) * len(array) // max(1, array.nbytes))
    for start, stop in spans_of(array.chunks[0]):
        for top in range(start, stop, step):
            file.write(np.ascontiguousarray(array[top : min(stop, top + step)].compute()).data)
