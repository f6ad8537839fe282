"""Cholesky in float64 from host memory to host memory, with a GPU. It calibrates first, and needs 50 GB."""

import os
import tempfile
from functools import partial

import numpy as np
import torch
from gpu_harness import DEVICE, use_fresh_profile
from harness import check, median_times, speed_row
from options import parser

from twinyoke import linalg
from twinyoke.bench.linalg import cholesky_baselines
from twinyoke.planning.threads import blas_threads
from twinyoke.runtime import record
from twinyoke.timing import seconds_of


def positive_definite(n):
    g = torch.randn(n, n // 8 + 1, dtype=torch.float64, device=DEVICE)
    a = g @ g.T / n
    a.diagonal().add_(1 / 16)
    return a.cpu().numpy()


def main(n):
    use_fresh_profile()
    a, x = positive_definite(n), np.random.default_rng(0).standard_normal(n)
    ours = partial(linalg.cholesky, a, devices=[DEVICE])
    with record() as recording:
        u = ours()
    check(torch.from_numpy(u.T @ (u @ x)), torch.from_numpy(a @ x), 1e-12)
    del u
    by_torch, seconds = median_times(
        [lambda: torch.linalg.cholesky(torch.from_numpy(a).to(DEVICE)).cpu(), ours], 2
    )
    by_scipy = seconds_of(cholesky_baselines(a)["SciPy"])
    work = f"`cholesky`, n = {n:,}"
    speed_row(work, f"SciPy on {blas_threads()} threads, once", by_scipy, seconds, 10, recording.runs[0].plan)
    speed_row(work, "torch on the GPU, with its copies", by_torch, seconds, 1.2)


if __name__ == "__main__":
    parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as os.environ["TWINYOKE_CACHE"]:
        main(32_000)
