"""`twinyoke.linalg` against SciPy and torch, in float64. About 6 minutes; "large" or "small" runs half.

The OpenBLAS in SciPy's wheels may not know a new CPU, and then uses old kernels. The first line names the
kernels in use; set OPENBLAS_CORETYPE (for example to SkylakeX) to give it its best.
"""

from functools import partial

import numpy as np
import scipy.linalg
from harness import (
    THREADS,
    describe_blas,
    in_new_process,
    median_times,
    row,
    small_rows,
    speed_row,
    start,
    warm_times,
)
from options import parse_parts, parser

from twinyoke import linalg
from twinyoke.bench.linalg import cholesky_baselines, solve_baselines
from twinyoke.runtime import record

LARGE = 8000
SIZES = [10, 20, 35, 50, 75, 100, 150, 200, 250, 300, 400, 500, 600, 750, 1000, 1250, 1500, 2000]
EPS = 2.0**-53


def positive_definite(n, dtype="float64"):
    """Its condition number is about 30."""
    parts = np.random.default_rng(n).standard_normal((1 + (np.dtype(dtype).kind == "c"), n, n // 8 + 1))
    g = parts[0] if len(parts) == 1 else parts[0] + 1j * parts[1]
    return (g @ g.conj().T / n + np.eye(n) / 16).astype(dtype)


def solve_ratio(a, x, b):
    ratio = np.abs(b - a @ x).sum() / (np.linalg.norm(a, 1) * np.abs(x).sum() * EPS)
    if not ratio < 30:
        raise SystemExit(f"wrong result: the residual ratio is {ratio:.3g}")
    return ratio


def checked_cholesky(a):
    """The call to time, and its plan."""
    with record() as recording:
        u = linalg.cholesky(a)
    x = np.random.default_rng(0).standard_normal(len(a))
    if not np.linalg.norm(u.conj().T @ (u @ x) - a @ x) < 1e3 * np.finfo(a.dtype).eps * np.linalg.norm(a @ x):
        raise SystemExit("wrong result: U^H U is not A")
    return partial(linalg.cholesky, a), recording.runs[0].plan


PEAK_MEMORY = f"""
import numpy as np, threadpoolctl
from twinyoke import linalg
threadpoolctl.threadpool_limits({THREADS})
before = memory("VmRSS")
a = np.full(({LARGE}, {LARGE}), 0.5)
np.fill_diagonal(a, 2)
linalg.cholesky(a)
print((memory("VmHWM") - before) / (2 * a.nbytes) - 1)
"""


def cholesky_row(n, dtype, target):
    a = positive_definite(n, dtype)
    ours, plan = checked_cholesky(a)
    shared = cholesky_baselines(a)
    baselines = {
        "SciPy": partial(scipy.linalg.cholesky, a),
        "SciPy, lower, no check": shared["SciPy"],
        "torch": shared["torch"],
    }
    *theirs, seconds = warm_times([*baselines.values(), ours], 5)
    best, name = min(zip(theirs, baselines, strict=True))
    rate = n**3 / 3 * (4 if a.dtype.kind == "c" else 1) / seconds
    speed_row(
        f"`cholesky`, n = {n}, {dtype}", name, best, seconds, target, f"{rate / 1e9:.0f} GFLOP/s; {plan}"
    )
    return a


def large():
    a, b = cholesky_row(LARGE, "float64", 1.2), np.random.default_rng(1).standard_normal(LARGE)
    (extra,) = in_new_process(PEAK_MEMORY)
    row("Its memory beyond input and output", "", "", f"{extra:+.1%}", "", "at most 10%", "LLVM included")
    calls = {
        "`scipy.linalg.solve`": partial(scipy.linalg.solve, a, b, assume_a="pos"),
        "`cho_factor` + `cho_solve`": lambda: scipy.linalg.cho_solve(scipy.linalg.cho_factor(a), b),
        "the same, lower, no check": solve_baselines(a, b)["SciPy"],
    }
    ours = partial(linalg.solve, a, b, assume_a="pos")
    *theirs, seconds = warm_times([*calls.values(), ours], 5)
    best, name = min(zip(theirs, calls, strict=True))
    our_ratio, their_ratio = (solve_ratio(a, call(), b) for call in (ours, calls[name]))
    ratios = f"residual ratio {our_ratio:.2g}; the baseline's {their_ratio:.2g}"
    speed_row(f"`solve`, n = {LARGE}", name, best, seconds, 1.7, ratios)
    cholesky_row(4000, "float32", None)
    a = cholesky_row(4000, "complex128", None)
    u, sides = linalg.cholesky(positive_definite(4000)), np.asfortranarray(a.real)
    calls = [partial(library.solve_triangular, u, sides) for library in (scipy.linalg, linalg)]
    solve_ratio(u, calls[1]()[:, 0], sides[:, 0])
    speed_row("`solve_triangular`, 4000 x 4000", "SciPy", *warm_times(calls, 5), None)


def small(verbose):
    results = {}
    for n in SIZES:
        a, b = positive_definite(n), np.random.default_rng(n).standard_normal(n)
        checked_cholesky(a)
        solve_ratio(a, linalg.solve(a, b, assume_a="pos"), b)
        u = scipy.linalg.cholesky(a)
        arguments = {
            "cholesky": ((a,), {}),
            "solve": ((a, b), {"assume_a": "pos"}),
            "cho_solve": (((u, False), b), {}),
            "solve_triangular": ((u, b), {}),
        }
        for name, (values, options) in arguments.items():
            calls = [
                partial(getattr(library, name), *values, **options) for library in (scipy.linalg, linalg)
            ]
            results.setdefault(name, []).append((n, *median_times(calls, 201 if n <= 300 else 21)))
    small_rows(results, verbose)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("-v", action="store_true", help="print every small size to stderr")
    options = parse_parts(arguments, large, small)
    describe_blas()
    start()
    for part in options.parts:
        if part is small:
            small(options.v)
        else:
            part()
