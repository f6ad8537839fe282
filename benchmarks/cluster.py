"""Cholesky on two Dask workers of one thread: against Dask's own, short of memory, and with one killed.

About 5 minutes.
"""

import os
import signal
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
from distributed import futures_of, wait
from harness import duration, row, speed_row, start, verdict
from options import parser

from twinyoke import linalg
from twinyoke.timing import in_turns, stopwatch, timed

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from clusters import factor_ratio, positive_definite, workers


def chunk_sides(n):
    return [n // parts for parts in (16, 12, 8, 6, 4, 3)]


def checked(a, lower):
    if not (ratio := factor_ratio(a, lower)) < 30:
        raise SystemExit(f"wrong result: the ratio is {ratio:.3g}")
    return ratio


def factor(function, a):
    wait(lower := function(a, lower=True).persist())
    return lower


def factor_seconds(function, n, side, check=False):
    """From chunks in the workers' memory to a factor there, with the building of the graph."""
    wait(a := positive_definite(n, side).persist())
    seconds, lower = timed(partial(factor, function, a))
    if check:
        checked(a, lower)
    return seconds


def speed(n):
    functions, sides = (da.linalg.cholesky, linalg.cholesky), chunk_sides(n)
    with workers():
        linalg.cholesky(positive_definite(2000, 500)).sum().compute()
        tried = [
            {side: factor_seconds(function, n, side, side == sides[1]) for side in sides}
            for function in functions
        ]
        best = [min(times, key=times.get) for times in tried]
        calls = [
            partial(factor_seconds, function, n, side) for function, side in zip(functions, best, strict=True)
        ]
        theirs, ours = map(statistics.median, in_turns(calls, 3))
    seen = (", ".join(f"{side}: {seconds:.1f} s" for side, seconds in times.items()) for times in tried)
    note = f"{n**3 / 3e9 / ours:.0f} GFLOP/s. By chunk, Dask's: {next(seen)}; ours: {next(seen)}"
    speed_row(f"Cholesky, n = {n}", f"dask.array, chunks of {best[0]}", theirs, ours, 1.3, note)


def short_of_memory(n):
    limit = int(0.45 * 8 * n * n)
    with workers(memory_limit=limit) as client:
        a, before = positive_definite(n, chunk_sides(n)[1]), client.run(os.getpid)
        seconds, lower = timed(partial(factor, linalg.cholesky, a))
        ratio = checked(a, lower)
        note = "no worker" if client.run(os.getpid) == before else "a worker"
    work = f"The same, with 2 x {limit / 1e6:.0f} MB for a matrix of {8 * n * n / 1e6:.0f} MB"
    row(work, "", "", duration(seconds), f"ratio {ratio:.2g}", "under 30", f"{note} was restarted")


def one_killed(n):
    def digests(lower):
        return lower.map_blocks(
            lambda block: block.view(np.uint64).sum(keepdims=True), dtype=np.uint64
        ).compute()

    with workers() as client:
        lazy = linalg.cholesky(positive_definite(n, chunk_sides(n)[1]), lower=True)
        whole, expected = timed(partial(digests, lazy))
        victim = next(iter(client.run(os.getpid).values()))
        lower, elapsed = lazy.persist(), stopwatch()
        time.sleep(whole / 2)
        assert not all(future.done() for future in futures_of(lower))
        os.kill(victim, signal.SIGKILL)
        is_same = np.array_equal(digests(lower), expected)
        seconds = elapsed()
    work, result = "The same, with a worker killed halfway", "the same bits" if is_same else "different"
    row(work, "itself", duration(whole), duration(seconds), result, verdict("the same", not is_same), "")


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("n", nargs="?", type=int, default=12_000, help="the matrix's order (%(default)s)")
    options = arguments.parse_args()
    start()
    for part in (speed, short_of_memory, one_killed):
        part(options.n)
