"""Read a matrix file as a Dask array. Each worker reads its own chunks of an .npy or .zarr."""

import functools
import math
import zlib
from pathlib import Path
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np

from twinyoke.arrays import Array
from twinyoke.io.matrix_files import computed_type, errors_naming, npy_header, read_matrix
from twinyoke.runtime.cluster.extra import require_installed
from twinyoke.runtime.recording import log

from ..operands import NAMES
from .setup import cluster_in_use
from .sources import Source


def read_lazily(path: Path, **table_options: Any) -> da.Array:
    """The options are those of `read_matrix`."""
    suffix = path.suffix.lower()
    if suffix == ".zarr":
        return _read_zarr(path)
    if suffix != ".npy" or not path.is_file():
        whole = read_matrix(path, **table_options)
        log.warning(
            "%s is read here, and sent to the workers; they would read .npy or .zarr themselves", path
        )
        return da.from_array(whole, tile_chunks(whole.shape, whole.dtype))
    source = Source.of(path)
    with errors_naming(path):
        shape, stored = npy_header(path, is_read_whole=False)
    dtype = computed_type(np.empty(0, stored), path)
    read = functools.partial(_npy_chunk, source, dtype)
    meta = np.empty((0,) * len(shape), dtype)
    return da.map_blocks(read, chunks=tile_chunks(shape, dtype), meta=meta, token=f"read-{uuid4()}")


def tile_chunks(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[tuple[int, ...], ...]:
    """Dask's `chunks` for the tiles that the cluster in use works on."""
    cluster = cluster_in_use()
    tiles = (cluster.tiles(side, NAMES[dtype.char]) if side else [(0, 0)] for side in shape)
    return tuple(tuple(stop - start for start, stop in spans) for spans in tiles)


def _npy_chunk(source: Source, dtype: np.dtype[Any], block_info: Any) -> Array:
    source.check()
    chunk = np.array(
        np.load(source.path, mmap_mode="r", allow_pickle=False)[_chunk_slices(block_info)], dtype
    )
    source.check()  # It may have been written meanwhile.
    return chunk


def _read_zarr(path: Path) -> da.Array:
    require_installed("zarr")
    import zarr

    if not path.is_dir():
        raise FileNotFoundError(f"{path} is not a folder")
    source = Source.of(path)
    try:
        stored = zarr.open_array(path.resolve(), mode="r")
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise ValueError(f"cannot read {path} as one Zarr array: {error}") from None
    if stored.ndim not in (1, 2):
        raise ValueError(f"{path} has shape {stored.shape}, which is no matrix")
    dtype = computed_type(np.empty(0, stored.dtype), path)
    chunks = tile_chunks(stored.shape, dtype)
    if stored.size:  # Group whole stored chunks, up to the size of a tile.
        group, tile_size = list(map(min, stored.chunks, stored.shape)), math.prod(map(max, chunks))
        for axis, wanted in enumerate(map(max, chunks)):
            group[axis] *= max(1, min(wanted // group[axis], tile_size // math.prod(group)))
        chunks = da.core.normalize_chunks(tuple(group), stored.shape)
    read = functools.partial(_zarr_chunk, stored, path, source, uuid4().hex, dtype)
    meta = np.empty((0,) * stored.ndim, dtype)
    return da.map_blocks(read, chunks=chunks, meta=meta, token=f"read-{uuid4()}")


@functools.lru_cache(maxsize=16)
def _check_once(source: Source, run: str) -> None:
    """A folder may hold very many files, so a worker looks at them once in a run, and not for each chunk."""
    source.check()


def _zarr_chunk(
    stored: Any, path: Path, source: Source, run: str, dtype: np.dtype[Any], block_info: Any
) -> Array:
    _check_once(source, run)  # Zarr would read a missing chunk as zeros, and raise no error.
    try:
        return np.asarray(stored[_chunk_slices(block_info)], dtype)
    except (RuntimeError, ValueError, OSError, EOFError, zlib.error) as error:  # Codecs raise different ones.
        raise ValueError(f"cannot read chunk data of {path}: {error}") from None


def _chunk_slices(block_info: Any) -> tuple[slice, ...]:
    return tuple(slice(*span) for span in block_info[None]["array-location"])
