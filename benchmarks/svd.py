"""The SVD against SciPy and torch, in float64. About 20 minutes; "large", "small" or "bands" runs a third.

As for Cholesky, set OPENBLAS_CORETYPE if SciPy's OpenBLAS does not know this CPU.
"""

import re
from collections import Counter
from functools import partial

import numpy as np
import scipy.linalg
from harness import (
    THREADS,
    describe_blas,
    duration,
    in_new_process,
    median_times,
    row,
    small_rows,
    speed_row,
    start,
    verdict,
    warm_times,
)
from options import parse_parts, parser

from twinyoke import linalg
from twinyoke.bench.linalg import svd_baselines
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
    baselines = svd_baselines(a, vectors)
    result = linalg.svd(a, False, vectors)
    if vectors:
        check_svd(a, *result)
    else:
        check_values(result, baselines["SciPy"]())
    del result
    with record() as recording:
        *theirs, seconds = timer([*baselines.values(), partial(linalg.svd, a, False, vectors)])
    best, name = min(zip(theirs, baselines, strict=True))
    speed_row(work, name, best, seconds, target, recording.runs[0].plan)
    stages, whole = Counter(), sum(run.seconds for run in recording.runs)
    for run in recording.runs:
        stages[run.work.rpartition(": ")[2]] += run.seconds / whole * seconds
    row(
        "Its stages",
        "",
        "",
        "",
        "",
        "",
        ", ".join(f"{name} {duration(spent)}" for name, spent in stages.items()),
    )


PEAK_MEMORY = f"""
import importlib, numpy as np, scipy.linalg, threadpoolctl
svd = importlib.import_module(sys.argv[1]).svd
threadpoolctl.threadpool_limits({THREADS})
a = np.random.default_rng(0).standard_normal(({LARGE}, {LARGE}))
before = memory("VmRSS")
svd(a)
print(memory("VmHWM") - before)
"""


def large():
    a, timer = normal(LARGE, LARGE), partial(median_times, rounds=3, warm_up=False)
    large_row(f"`svdvals`, {LARGE} x {LARGE}", a, False, 3.5, timer)
    large_row(f"`svd`, {LARGE} x {LARGE}", a, True, 1.5, timer)
    (theirs,), (ours,) = (in_new_process(PEAK_MEMORY, name) for name in ("scipy.linalg", "twinyoke.linalg"))
    sizes = [f"{size / 1e6:.0f} MB" for size in (theirs, ours)]
    goal = verdict("at most 1.3x", ours > 1.3 * theirs)
    row("Its peak memory beyond the input", "SciPy", *sizes, f"{ours / theirs:.2f}x", goal, "LLVM included")
    large_row("Thin `svd`, 100,000 x 500", normal(100_000, 500), True, 1.3, partial(warm_times, rounds=3))


def small(verbose):
    results = {}
    for n in SIZES:
        a = normal(n, n)
        check_svd(a, *linalg.svd(a))
        check_values(linalg.svdvals(a), scipy.linalg.svdvals(a))
        for name in ("svdvals", "svd"):
            calls = [partial(getattr(library, name), a) for library in (scipy.linalg, linalg)]
            results.setdefault(name, []).append(
                (n, *median_times(calls, 201 if n <= 200 else 31 if n <= 600 else 11))
            )
    small_rows(results, verbose)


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
        once = dict(zip(BANDS, median_times(list(calls.values()), 1, False), strict=True))
        finalists = sorted({chosen, *sorted(BANDS, key=once.get)[:3]})
        times = dict(zip(finalists, median_times([calls[band] for band in finalists], 3, False), strict=True))
        best = min(times, key=times.get)
        excess = times[chosen] / times[best] - 1
        row(
            f"The band chosen, {chosen}: `{'svd' if vectors else 'svdvals'}`, n = {n}", f"the best, {best}",
            duration(times[best]), duration(times[chosen]), f"{excess:+.0%}",
            verdict("within 10%", excess > 0.1), "",
        )  # fmt: skip


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("-v", action="store_true", help="print every small size to stderr")
    options = parse_parts(arguments, large, small, bands)
    describe_blas()
    start()
    for part in options.parts:
        if part is small:
            small(options.v)
        else:
            part()
