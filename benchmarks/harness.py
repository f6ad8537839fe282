"""What the benchmarks share: timing in turns, a check of the result, and the table."""

import os
import platform
import statistics
import sys
import time
from pathlib import Path

import llvmlite.binding as llvm
import scipy
import threadpoolctl
import torch
import transformers

from twinyoke.kernels.cpu.target import host_target
from twinyoke.planning import load_machine

THREADS = 2
HEADER = "| Work | Peer | Peer's | Ours | Result | Target | Note |\n|---|---|---|---|---|---|---|"


def start():
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    print(
        f"{llvm.get_host_cpu_name()} ({host_target().name}), {THREADS} threads, "
        f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"transformers {transformers.__version__}. All figures are measured.\n"
    )
    print(HEADER)


def describe_blas():
    threadpoolctl.threadpool_limits(THREADS)
    kernels = {
        own.get("architecture") for own in threadpoolctl.threadpool_info() if own["user_api"] == "blas"
    }
    print(f"SciPy {scipy.__version__}, BLAS kernels {kernels}, the {load_machine().name} profile.")


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def in_turns(functions, rounds, warm_up=True):
    """The median seconds of each function, run alternately so that all meet the same noise."""
    times = [[] for _ in functions]
    for _ in range(rounds + warm_up):
        for function, own in zip(functions, times, strict=True):
            begin = time.perf_counter()
            function()
            own.append(time.perf_counter() - begin)
    return [statistics.median(own[warm_up:]) for own in times]


def warm_times(calls, rounds):
    """Each is timed straight after a run of its own, so that none inherits another's caches, threads or
    freed pages. A virtual machine can take half a second to get 500 MB of those back."""
    return in_turns([own for call in calls for own in (call, call)], rounds, warm_up=False)[1::2]


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def speed_row(work, peer, peer_seconds, seconds, target, note=""):
    ratio = peer_seconds / seconds
    verdict = "" if target is None else f"{target}x{'' if ratio >= target else ', missed'}"
    row(work, peer, duration(peer_seconds), duration(seconds), f"{ratio:.2f}x", verdict, note)


def small_rows(results):
    """From each function's (n, SciPy's seconds, ours): where it comes nearest to the limit."""
    for name, own in results.items():
        for n, *times in own if "-v" in sys.argv else ():
            print(name, n, *map(duration, times), file=sys.stderr)
        n, theirs, ours = max(own, key=lambda one: one[2] / (1.1 * one[1] + 30e-6))
        verdict = "at most 10% + 30 us slower" + (", missed" if ours > 1.1 * theirs + 30e-6 else "")
        result = f"{theirs / ours:.2f}x, {(ours - theirs) * 1e6:+.0f} us"
        note = f"{own[-1][1] / own[-1][2]:.2f}x at n = {own[-1][0]}"
        row(f"`{name}`, at worst: n = {n}", "SciPy", duration(theirs), duration(ours), result, verdict, note)


def check(result, expected, tolerance):
    error = float((result.double() - expected.double()).norm() / expected.double().norm())
    if not error <= tolerance:
        raise SystemExit(f"wrong result: relative error {error:.2g} exceeds {tolerance}")


def data_file(name):
    folder = os.environ.get("TWINYOKE_DATA")
    if not folder or not (Path(folder) / name).is_file():
        raise SystemExit(f"set TWINYOKE_DATA to a folder that holds {name}")
    return Path(folder) / name
