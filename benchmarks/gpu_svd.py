"""The SVD with vectors, in float64 from host memory to host memory, with a GPU. It needs 25 GB.

SciPy alone takes minutes at this size, so `make gpu-check` leaves this script out.
"""

import os
import sys
import tempfile
from functools import partial

import scipy.linalg
import torch
from gpu_harness import DEVICE, use_fresh_profile
from harness import HEADER, speed_row
from options import parser
from svd import check_svd, normal

from twinyoke import linalg
from twinyoke.planning.threads import blas_threads
from twinyoke.runtime import record
from twinyoke.timing import timed


def once(a, call):
    seconds, factors = timed(call)
    check_svd(a, *factors)
    return seconds


def by_torch(a, driver):
    return [
        factor.cpu().numpy() for factor in torch.linalg.svd(torch.from_numpy(a).to(DEVICE), driver=driver)
    ]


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
            theirs = once(a, partial(by_torch, a, driver))
            speed_row(work, f"torch on the GPU, {driver}, once", theirs, seconds, None)
        except SystemExit:
            print(f"torch's {driver} is less accurate, and is left out", file=sys.stderr)
    by_scipy = once(a, partial(scipy.linalg.svd, a, check_finite=False))
    speed_row(work, f"SciPy on {blas_threads()} threads, once", by_scipy, seconds, 10)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("n", nargs="?", type=int, default=16_000, help="the matrix's order (%(default)s)")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["TWINYOKE_CACHE"]:
        main(options.n)
