"""`twinyoke analyze`: its own time, and the host time that it predicts against compiled kernels. 3 minutes.

It calibrates into a temporary cache first. The kernels are compiled with -O2, by the clang that reads them.
"""

import ctypes
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import duration, row, start, verdict
from options import parser

from twinyoke.analysis import analyze
from twinyoke.analysis.llvm.sources import compiler
from twinyoke.analysis.offload.selection import select
from twinyoke.calibration.machine import calibrate
from twinyoke.timing import seconds_of, timed

TESTS = Path(__file__).parents[1] / "tests"
KERNELS = TESTS / "analysis" / "kernels.c"
ARRAYS = {
    name: parameters.count("double")
    for name, parameters in re.findall(r"void (\w+)\((.*)\)", KERNELS.read_text())
}
ORDERS = [300, 768, 1200]
"""Calibration runs none of them."""
sys.path.insert(0, str(TESTS))


def measured(library, name, n):
    """Kernels work in place, so each run gets new arrays. The first is positive definite, so that no kernel
    meets a NaN or a denormal."""
    rng, times = np.random.default_rng(0), []
    while len(times) < 3 or (sum(times) < 0.5 and len(times) < 50):
        arrays = [rng.uniform(0.5, 1, (n, n)) for _ in range(ARRAYS[name])]
        arrays[0] += arrays[0].T + 2 * n * np.eye(n)
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
        times.append(seconds_of(partial(getattr(library, name), n, *pointers)))
        assert all(np.isfinite(array).all() for array in arrays), name
    return statistics.median(times)


def host_times(folder, orders):
    machine, built = calibrate([]), Path(folder) / "kernels.so"
    subprocess.run([*compiler("c"), "-O2", "-shared", "-fPIC", KERNELS, "-o", built, "-lm"], check=True)
    library = ctypes.CDLL(str(built))
    for n in orders:
        ratios = {
            name: analyze(KERNELS, entry=name, values={"n": n}, machine=machine).host_seconds
            / measured(library, name, n)
            for name in ARRAYS
        }
        within = sum(0.5 <= ratio <= 2 for ratio in ratios.values())
        result, target = f"{within} of {len(ratios)} within 2x", verdict("10", within < 10)
        note = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
        row(f"Predicted over measured host time, n = {n}", "clang -O2", "", "", result, target, note)


def analysis_times():
    times = {}
    for name, n in ((name, n) for name in ARRAYS for n in (100, 2_000_000_000)):
        command = [Path(sys.executable).with_name("twinyoke"), "analyze", KERNELS, "--entry", name]
        command += ["--set", f"n={n}", "--machine", "kunpeng920-ascend910", "--lowest-precision", "float16"]
        run = partial(subprocess.run, command, check=True, capture_output=True)
        times[f"{name} at n = {n:,}"] = seconds_of(run)
    slowest_row("The whole command, on each kernel", times, 3)


def selection_times():
    from selection_problems import random_problem

    times = {}
    for seed in range(30):
        problem = random_problem(random.Random(seed), 60)
        times[f"seed {seed}"], selection = timed(partial(select, problem, 600))
        assert selection.bound == selection.change
    slowest_row("Selection among 60 candidates, 30 problems", times, 5)


def slowest_row(work, times, limit):
    worst = max(times, key=times.get)
    result, target = f"at most {duration(times[worst])}", verdict(f"{limit} s", times[worst] > limit)
    row(work, "", "", duration(statistics.median(times.values())), result, target, f"the slowest is {worst}")


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("orders", nargs="*", type=int, default=ORDERS, help="values of n (%(default)s)")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TWINYOKE_CACHE"] = cache
        start()
        host_times(cache, options.orders)
        analysis_times()
        selection_times()
