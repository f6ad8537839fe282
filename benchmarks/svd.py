"""The SVD against SciPy and torch, in float64. About 20 minutes; "large", "small" or "bands" runs a third.

As for Cholesky, set OPENBLAS_CORETYPE if SciPy's OpenBLAS does not know this CPU.
"""

import re
import subprocess
import sys
from collections import Counter
from functools import partial

import numpy as np
import scipy.linalg
import torch
from harness import THREADS, describe_blas, duration, in_turns, row, small_rows, speed_row, start, warm_times

from twinyoke import linalg
from twinyoke.planning.linalg.svd.search import BANDS
from twinyoke.runtime import record

LARGE = 4000
SIZES = [10, 20, 35, 50, 75, 100, 150, 200, 300, 400, 500, 600, 700, 800, 900, 1000, 1100, 1200, 1350, 1500]


def normal(rows, columns):
    return np.random.default_rng(rows).standard_normal((rows, columns))


def check_svd(a, u, s, vh):
    """On a random vector."""
    x = np.random.default_rng(0).standard_normal(len(s))
    errors = a @ (vh.T @ x) / s[0] - u @ (s * x) / s[0], u.T @ (u @ x) - x, vh @ (vh.T @ x) - x
    if not max(map(np.linalg.norm, errors)) < 1e-13 * np.linalg.norm(x):
        raise SystemExit("wrong result: U S Vh is not A, or the vectors are not orthonormal")


def check_values(s, expected):
    if not np.abs(s - expected).max() < 1e-13 * expected[0]:
        raise SystemExit("wrong result: the values are not SciPy's")


def large_row(work, a, vectors, target, timer):
    tensor = torch.from_numpy(a)
    peers = {
        "SciPy": partial(scipy.linalg.svd, a, False, vectors, check_finite=False),
        "torch": partial(torch.linalg.svd, tensor, False)
        if vectors
        else partial(torch.linalg.svdvals, tensor),
    }
    result = linalg.svd(a, False, vectors)
    check_svd(a, *result) if vectors else check_values(result, peers["SciPy"]())
    del result
    with record() as recording:
        *theirs, seconds = timer([*peers.values(), partial(linalg.svd, a, False, vectors)])
    best, name = min(zip(theirs, peers, strict=True))
    speed_row(work, name, best, seconds, target, recording.runs[0].plan)
    stages, whole = Counter(), sum(run.seconds for run in recording.runs)
    for run in recording.runs:
        stages[run.work.rpartition(": ")[2]] += run.seconds / whole * seconds
    row(
        "Its stages", "", "", "", "", "", ", ".join(f"{name} {duration(own)}" for name, own in stages.items())
    )


PEAK_MEMORY = f"""
import importlib, re, sys, numpy as np, scipy.linalg, threadpoolctl
svd = importlib.import_module(sys.argv[1]).svd
threadpoolctl.threadpool_limits({THREADS})
def memory(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
a = np.random.default_rng(0).standard_normal(({LARGE}, {LARGE}))
before = memory("VmRSS")
svd(a)
print(memory("VmHWM") - before)
"""


def large():
    a, timer = normal(LARGE, LARGE), partial(in_turns, rounds=3, warm_up=False)
    large_row(f"`svdvals`, {LARGE} x {LARGE}", a, False, 3.5, timer)
    large_row(f"`svd`, {LARGE} x {LARGE}", a, True, 1.5, timer)
    theirs, ours = (
        int(subprocess.run([sys.executable, "-c", PEAK_MEMORY, name], capture_output=True, check=True).stdout)
        for name in ("scipy.linalg", "twinyoke.linalg")
    )
    sizes, verdict = [f"{own / 1e6:.0f} MB" for own in (theirs, ours)], ", missed" * (ours > 1.3 * theirs)
    row(
        "Its peak memory beyond the input",
        "SciPy",
        *sizes,
        f"{ours / theirs:.2f}x",
        f"at most 1.3x{verdict}",
        "LLVM included",
    )
    large_row("Thin `svd`, 100,000 x 500", normal(100_000, 500), True, 1.3, partial(warm_times, rounds=3))


def small():
    results = {}
    for n in SIZES:
        a = normal(n, n)
        check_svd(a, *linalg.svd(a))
        check_values(linalg.svdvals(a), scipy.linalg.svdvals(a))
        for name in ("svdvals", "svd"):
            calls = [partial(getattr(own, name), a) for own in (scipy.linalg, linalg)]
            results.setdefault(name, []).append(
                (n, *in_turns(calls, 201 if n <= 200 else 31 if n <= 600 else 11))
            )
    small_rows(results)


def bands():
    """Every band once, and then the three fastest and the chosen one in turns."""
    for n, vectors in (LARGE, False), (LARGE, True), (2000, False), (2000, True):
        a = normal(n, n)
        with record() as recording:
            linalg.svd(a, False, vectors)
        chosen = int(re.search(r"band (\d+)", recording.runs[0].plan)[1])
        calls = {band: partial(linalg.svd, a, False, vectors, plan=linalg.Plan(band=band)) for band in BANDS}
        for band in BANDS:
            linalg.svdvals(a[:300, :300], plan=linalg.Plan(band=band))  # Loads its kernel.
        once = dict(zip(BANDS, in_turns(list(calls.values()), 1, False), strict=True))
        finalists = sorted({chosen, *sorted(BANDS, key=once.get)[:3]})
        times = dict(zip(finalists, in_turns([calls[band] for band in finalists], 3, False), strict=True))
        best = min(times, key=times.get)
        excess = times[chosen] / times[best] - 1
        row(
            f"The band chosen, {chosen}: `{'svd' if vectors else 'svdvals'}`, n = {n}", f"the best, {best}",
            duration(times[best]), duration(times[chosen]), f"{excess:+.0%}",
            "within 10%" + ", missed" * (excess > 0.1), "",
        )  # fmt: skip


if __name__ == "__main__":
    describe_blas()
    start()
    parts = [own for own in (large, small, bands) if own.__name__ in sys.argv]
    for part in parts or (large, small, bands):
        part()
