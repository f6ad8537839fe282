"""Cholesky on two Dask workers of one thread: against Dask's own, short of memory, and with one killed.

About 5 minutes. An argument replaces n = 12,000.
"""

import os
import signal
import statistics
import sys
import time
from pathlib import Path

import dask.array as da
import numpy as np
from distributed import futures_of, wait
from harness import duration, row, speed_row, start

from twinyoke import linalg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from clusters import factor_ratio, positive_definite, workers

N = int(sys.argv[1]) if sys.argv[1:] else 12_000
SIDES = [N // parts for parts in (16, 12, 8, 6, 4, 3)]


def checked(a, lower):
    if not (ratio := factor_ratio(a, lower)) < 30:
        raise SystemExit(f"wrong result: the ratio is {ratio:.3g}")
    return ratio


def timed(function, side, check=False):
    """From chunks in the workers' memory to a factor there, with the building of the graph."""
    wait(a := positive_definite(N, side).persist())
    begin = time.perf_counter()
    wait(lower := function(a, lower=True).persist())
    seconds = time.perf_counter() - begin
    if check:
        checked(a, lower)
    return seconds


def speed():
    functions = da.linalg.cholesky, linalg.cholesky
    with workers():
        linalg.cholesky(positive_definite(2000, 500)).sum().compute()
        tried = [{side: timed(own, side, side == SIDES[1]) for side in SIDES} for own in functions]
        best = [min(own, key=own.get) for own in tried]
        rounds = [[timed(own, side) for own, side in zip(functions, best, strict=True)] for _ in range(3)]
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    seen = (", ".join(f"{side}: {seconds:.1f} s" for side, seconds in own.items()) for own in tried)
    note = f"{N**3 / 3e9 / ours:.0f} GFLOP/s. By chunk, Dask's: {next(seen)}; ours: {next(seen)}"
    speed_row(f"Cholesky, n = {N}", f"dask.array, chunks of {best[0]}", theirs, ours, 1.3, note)


def short_of_memory():
    limit = int(0.45 * 8 * N * N)
    with workers(memory_limit=limit) as client:
        a, before, begin = positive_definite(N, SIDES[1]), client.run(os.getpid), time.perf_counter()
        wait(lower := linalg.cholesky(a, lower=True).persist())
        seconds, ratio = time.perf_counter() - begin, checked(a, lower)
        note = "no worker" if client.run(os.getpid) == before else "a worker"
    work = f"The same, with 2 x {limit / 1e6:.0f} MB for a matrix of {8 * N * N / 1e6:.0f} MB"
    row(work, "", "", duration(seconds), f"ratio {ratio:.2g}", "under 30", f"{note} was restarted")


def one_killed():
    def digests(lower):
        return lower.map_blocks(lambda own: own.view(np.uint64).sum(keepdims=True), dtype=np.uint64).compute()

    with workers() as client:
        lazy, begin = linalg.cholesky(positive_definite(N, SIDES[1]), lower=True), time.perf_counter()
        expected = digests(lazy)
        whole, victim = time.perf_counter() - begin, next(iter(client.run(os.getpid).values()))
        lower, begin = lazy.persist(), time.perf_counter()
        time.sleep(whole / 2)
        assert not all(own.done() for own in futures_of(lower))
        os.kill(victim, signal.SIGKILL)
        is_same = np.array_equal(digests(lower), expected)
        seconds = time.perf_counter() - begin
    result = "the same bits" if is_same else "different, missed"
    row(
        "The same, with a worker killed halfway",
        "itself",
        duration(whole),
        duration(seconds),
        result,
        "the same",
        "",
    )


if __name__ == "__main__":
    start()
    speed()
    short_of_memory()
    one_killed()
