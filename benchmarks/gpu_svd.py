"""The SVD with vectors, in float64 from host memory to host memory, with a GPU. It needs 25 GB.

SciPy alone takes minutes at this size, so `make gpu-check` leaves this script out. An argument sets n.
"""

import os
import sys
import tempfile
from functools import partial

import scipy.linalg
import torch
from gpu_harness import DEVICE, use_fresh_profile
from harness import HEADER, in_turns, speed_row
from svd import check_svd, normal

from twinyoke import linalg
from twinyoke.planning.threads import blas_threads
from twinyoke.runtime import record


def once(a, call):
    results = []
    (seconds,) = in_turns([lambda: results.append(call())], 1, False)
    check_svd(a, *results[0])
    return seconds


def by_torch(a, driver):
    return [own.cpu().numpy() for own in torch.linalg.svd(torch.from_numpy(a).to(DEVICE), driver=driver)]


def main(n, drivers=("gesvd", "gesvdj")):
    use_fresh_profile()
    a, work = normal(n, n), f"`svd`, n = {n:,}"
    linalg.svd(a[:600, :600], devices=[DEVICE], plan="overlap")  # Loads the kernels and the libraries.
    with record() as recording:
        seconds = once(a, partial(linalg.svd, a, devices=[DEVICE]))
    for run in recording.runs:
        print(f"{run.work}: {run.seconds:.2f} s; {run.plan}", flush=True)
    print(f"\n{HEADER}")
    for driver in drivers:
        try:
            speed_row(
                work,
                f"torch on the GPU, {driver}, once",
                once(a, partial(by_torch, a, driver)),
                seconds,
                None,
            )
        except SystemExit:
            print(f"torch's {driver} is less accurate, and is left out", file=sys.stderr)
    by_scipy = once(a, partial(scipy.linalg.svd, a, check_finite=False))
    speed_row(work, f"SciPy on {blas_threads()} threads, once", by_scipy, seconds, 10)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TWINYOKE_CACHE"]:
        main(int(sys.argv[1]) if sys.argv[1:] else 16_000)
