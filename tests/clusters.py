"""Real Dask workers on loopback, and a large matrix that exists only in chunks."""

from contextlib import contextmanager

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster


@contextmanager
def workers(count=2, **options):
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "silence_logs": 50,
        "memory_limit": 0,
    } | options
    with (
        LocalCluster(n_workers=count, threads_per_worker=1, processes=True, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def _chunk(block_info):
    rows, columns = (np.arange(*bounds) for bounds in block_info[None]["array-location"])
    # Signs keep it dense in fact, and no entry of it or of its factor is a denormal.
    tile = 1 / (1 + np.abs(rows[:, None] - columns) / 64)
    tile *= np.sign(np.sin(rows + 1.0))[:, None] * np.sign(np.sin(columns + 1.0))
    return tile + (rows[:, None] == columns)


def positive_definite(n, side):
    chunks = da.core.normalize_chunks(side, (n, n))
    return da.map_blocks(_chunk, chunks=chunks, meta=np.empty((0, 0)))


def factor_ratio(a, lower):
    """LAPACK's ratio, with the error's 1-norm taken as the largest over 16 of its columns."""
    picked = np.linspace(0, len(a) - 1, 16).astype(int)
    columns = a[:, picked].compute()
    product = (lower @ da.from_array(lower[picked].compute().T, (lower.chunks[1], -1))).compute()
    return np.abs(product - columns).sum(0).max() / (len(a) * np.abs(columns).sum(0).max() * 2.0**-53)
