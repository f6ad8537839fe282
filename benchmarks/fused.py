"""`fuse` against eager torch and torch.compile (which needs a C++ compiler). About 5 minutes.

For NumPy's best, set OPENBLAS_CORETYPE as cholesky.py describes.
"""

import math
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from harness import (
    THREADS,
    blas_kernels,
    check,
    duration,
    in_new_process,
    median_times,
    row,
    speed_row,
    start,
    verdict,
)
from options import parser
from peak import against
from torch._inductor.utils import fresh_cache

from twinyoke.fused import fuse
from twinyoke.timing import rest, seconds_of

ROUNDS = 41


class MatmulLeaky(torch.nn.Module):
    def __init__(self, k, n):
        super().__init__()
        self.b, self.bias = torch.nn.Parameter(torch.randn(k, n)), torch.nn.Parameter(torch.randn(n))

    def forward(self, a):
        return F.leaky_relu(a @ self.b + self.bias, 0.01)


class Mlp(torch.nn.Module):
    def __init__(self, k, n):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.rand(k) + 0.5)
        self.gate, self.up, self.down = (
            torch.nn.Linear(*shape, bias=False) for shape in ((k, n), (k, n), (n, k))
        )

    def forward(self, x):
        normed = self.scale * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def causal_attention(q, k, v):
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future, -math.inf).softmax(-1) @ v


def against_torch(work, module, x, flop, targets):
    """A module, because freezing treats only parameters as constants."""
    with torch._inductor.config.patch(freezing=True), fresh_cache():
        compiled = torch.compile(module.eval(), mode="max-autotune", dynamic=False)
        compiling = f"it compiles in {duration(seconds_of(partial(compiled, x)))}"
        calls = [partial(function, x) for function in (module, compiled, fuse(module, strict=True))]
        for call in calls[1:]:
            check(call(), module(x), 1e-5 if x.dtype == torch.float32 else 1e-2)
        (eager, by_inductor), seconds, note = against(calls[:2], calls[2], flop, rounds=ROUNDS)
    speed_row(work, "eager", eager, seconds, targets[0], note)
    speed_row(work, "`torch.compile`, max-autotune and freezing", by_inductor, seconds, targets[1], compiling)


def plain_matmul(dtype):
    a, b = torch.randn(2, 2048, 2048, dtype=dtype)
    ours = partial(fuse(torch.matmul, strict=True), a, b)
    check(ours(), a @ b, 10 * torch.finfo(dtype).eps)
    # NumPy's threads and torch's spin for a while after a call, and would slow whichever came next.
    calls = [partial(np.matmul, a.numpy(), b.numpy()), partial(torch.mm, a, b), ours]
    steps = [step for call in calls for step in (partial(rest, 0.15), call, call)]
    *baselines, seconds = median_times(steps, 15)[2::3]
    baseline, name = min(zip(baselines, ("NumPy", "torch"), strict=True))
    work = f"Plain matmul, 2048³, {str(dtype).removeprefix('torch.')}"
    speed_row(
        work, f"{name}, the faster", baseline, seconds, 1.0, f"{2 * 2048**3 / seconds / 1e9:.0f} GFLOP/s"
    )


def beside_eager(work, function, *args):
    calls = [partial(version, *args) for version in (function, fuse(function, strict=True))]
    check(calls[1](), calls[0](), 1e-5)
    speed_row(work, "eager", *median_times(calls, 9), None)


FIRST_CALL = f"""
import torch
sys.path.insert(0, sys.argv[1])
from fused import Mlp, fuse
torch.set_num_threads({THREADS})
module, x = Mlp(576, 1536), torch.randn(64, 576)
elapsed = stopwatch()
fuse(module, strict=True)(x)
print(elapsed())
"""


def compiling():
    with tempfile.TemporaryDirectory() as empty:
        (seconds,) = in_new_process(FIRST_CALL, Path(__file__).parent, TWINYOKE_CACHE=empty, PATH=empty)
    goal = verdict("at most 2 s", seconds > 2)
    row("First call of the MLP", "", "", duration(seconds), "", goal, "an empty cache and PATH")


@torch.no_grad()
def main():
    print(f"NumPy {np.__version__}, BLAS kernels {blas_kernels()}.")
    start()
    leaky, flop = MatmulLeaky(256, 4096), 2 * 4096 * 256 * 4096
    against_torch("matmul + bias + LeakyReLU", leaky, torch.randn(4096, 256), flop, (1.5, 1.2))
    mlp, flop = Mlp(576, 1536), 6 * 2048 * 576 * 1536
    against_torch("Llama MLP with its norm", mlp, torch.randn(2048, 576), flop, (1.4, 1.2))
    beside_eager("The same, 128 tokens", mlp, torch.randn(128, 576))
    beside_eager("The same, 1 token", mlp, torch.randn(1, 576))
    beside_eager("Causal attention written out", causal_attention, *torch.randn(3, 4, 4096, 64))
    for dtype in (torch.float32, torch.float64):
        plain_matmul(dtype)
    compiling()


if __name__ == "__main__":
    parser(__doc__).parse_args()
    main()
