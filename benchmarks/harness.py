"""What the benchmarks share: medians from twinyoke.timing, a check of the result, and the table."""

import os
import platform
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import llvmlite.binding as llvm
import scipy
import threadpoolctl
import torch
import transformers

from twinyoke.kernels.cpu.target import host_target
from twinyoke.planning import load_machine
from twinyoke.timing import in_turns, seconds_of

THREADS = 2
HEADER = "| Work | Baseline | Baseline's | Ours | Result | Target | Note |\n|---|---|---|---|---|---|---|"
_PRELUDE = r"""
import re, sys
from twinyoke.timing import stopwatch
def memory(field):
    return int(re.search(field + r":\s*(\d+)", open("/proc/self/status").read())[1]) * 1024
"""


def start():
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    print(
        f"{llvm.get_host_cpu_name()} ({host_target().name}), {THREADS} threads, "
        f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"transformers {transformers.__version__}. All figures are measured.\n"
    )
    print(HEADER)


def blas_kernels():
    return {
        pool.get("architecture") for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"
    }


def describe_blas():
    threadpoolctl.threadpool_limits(THREADS)
    print(f"SciPy {scipy.__version__}, BLAS kernels {blas_kernels()}, the {load_machine().name} profile.")


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def median_times(calls, rounds, warm_up=True):
    """The median seconds of each call, timed in turns."""
    samples = in_turns([partial(seconds_of, call) for call in calls], rounds + warm_up)
    return [statistics.median(times[warm_up:]) for times in samples]


def warm_times(calls, rounds):
    """Each call is timed straight after an untimed run of it, so that none inherits another's caches, threads
    or freed pages. A virtual machine can take half a second to get 500 MB of those back."""
    return median_times([call for call in calls for _ in range(2)], rounds, warm_up=False)[1::2]


def in_new_process(code, *arguments, **environment):
    """The numbers that `code` prints. It may call `stopwatch()`, and `memory("VmRSS")` for bytes."""
    done = subprocess.run(
        [sys.executable, "-c", _PRELUDE + code, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        check=True,
    )
    return [float(word) for word in done.stdout.split()]


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def verdict(target, is_missed):
    return f"{target}, missed" if is_missed else target


def speed_row(work, baseline, baseline_seconds, seconds, target, note=""):
    ratio = baseline_seconds / seconds
    goal = "" if target is None else verdict(f"{target}x", ratio < target)
    row(work, baseline, duration(baseline_seconds), duration(seconds), f"{ratio:.2f}x", goal, note)


def small_rows(results, verbose):
    """A row for each function's worst size. `results` gives each a list of (n, SciPy's seconds, ours)."""
    for name, cases in results.items():
        if verbose:
            for n, *times in cases:
                print(name, n, *map(duration, times), file=sys.stderr)
        n, theirs, ours = max(cases, key=lambda case: case[2] / (1.1 * case[1] + 30e-6))
        goal = verdict("at most 10% + 30 us slower", ours > 1.1 * theirs + 30e-6)
        result = f"{theirs / ours:.2f}x, {(ours - theirs) * 1e6:+.0f} us"
        note = f"{cases[-1][1] / cases[-1][2]:.2f}x at n = {cases[-1][0]}"
        row(f"`{name}`, at worst: n = {n}", "SciPy", duration(theirs), duration(ours), result, goal, note)


def check(result, expected, tolerance):
    error = float((result.double() - expected.double()).norm() / expected.double().norm())
    if not error <= tolerance:
        raise SystemExit(f"wrong result: relative error {error:.2g} exceeds {tolerance}")


def data_file(name):
    folder = os.environ.get("TWINYOKE_DATA")
    if not folder or not (Path(folder) / name).is_file():
        raise SystemExit(f"set TWINYOKE_DATA to a folder that holds {name}")
    return Path(folder) / name
