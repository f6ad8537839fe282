"""`attend` against SDPA and compiled flex_attention (which needs a C++ compiler). About 3 minutes."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import torch
import torch.nn.functional as F
from harness import THREADS, check, duration, in_turns, row, speed_row, start
from peak import against
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from twinyoke.attention import Full, Linear, Window, attend
from twinyoke.attention.reference import attend_reference
from twinyoke.kernels.cpu.target import host_target

HEADS, DIM, TOKENS = 16, 64, 4096
MIX = [Window(128)] * 3 + [Linear(features=64)] * 13


def checked(q, k, v, heads, tolerance=1e-5):
    """The call to time, once its last rows agree with the float64 reference."""
    check(attend(q, k, v, heads)[:, :, -24:], attend_reference(q[:, :, -24:], k, v, heads), tolerance)
    return partial(attend, q, k, v, heads)


def window(q, k, v):
    compiled, peers = torch.compile(flex_attention, dynamic=False), []
    for block in (128, 64, 32, 16):
        mask = create_block_mask(
            lambda b, h, i, j: (j <= i) & (i - j < 128), None, None, TOKENS, TOKENS, "cpu", BLOCK_SIZE=block
        )
        peers.append(partial(compiled, q, k, v, block_mask=mask))
        check(peers[-1](), attend(q, k, v, Window(128)), 1e-5)
    theirs, ours, note = against(
        peers, checked(q, k, v, Window(128)), HEADS * TOKENS * 128 * 4 * DIM, rounds=41
    )
    speed_row("`Window(128)`", "compiled flex_attention, default block size", theirs[0], ours, 4, note)
    speed_row("`Window(128)`", "the same, best block size of 16 to 128", min(theirs), ours, 4)


def against_sdpa(work, q, k, v, heads, flop, target):
    half = q.dtype == torch.bfloat16
    sdpa = partial(F.scaled_dot_product_attention, q, k, v, is_causal=q.shape[2] > 1)
    ours = checked(q, k, v, heads, 1e-2 if half else 1e-5)
    (theirs,), ours, note = against([sdpa], ours, flop, paired=half and bool(host_target().bf16_dot))
    speed_row(
        work, "SDPA", theirs, ours, target, note if flop else f"{(k.nbytes + v.nbytes) / ours / 1e9:.0f} GB/s"
    )


def training(work, q, k, v, heads, target):
    def gradients(function, *inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        out = function(*inputs)
        return torch.autograd.grad(out, inputs, g[:, :, : out.shape[2]].to(out.dtype))

    g, short = torch.randn_like(v), [x[:, :, :300] for x in (q, k, v)]
    ours, exact = partial(attend, heads=heads), partial(attend_reference, heads=heads)
    for found, expected in zip(gradients(ours, *short), gradients(exact, *short), strict=True):
        check(found, expected, 1e-5)
    sdpa = partial(F.scaled_dot_product_attention, is_causal=True)
    times = in_turns([partial(gradients, own, q, k, v) for own in (sdpa, ours)], 7)
    speed_row(f"{work}, forward and backward", "SDPA", *times, target)


IN_A_NEW_PROCESS = f"""
import re, sys, time, torch
torch.set_num_threads({THREADS})
q, k, v = torch.randn(3, 1, {HEADS}, int(sys.argv[1]), {DIM})
def memory(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
start = time.perf_counter()
from twinyoke.attention import Linear, Window, attend
before = memory("VmRSS")
out = attend(q, k, v, {MIX})
print(time.perf_counter() - start, memory("VmHWM") - before - out.nbytes)
"""


def scaling_and_first_calls(q, k, v):
    long = torch.randn(3, 1, HEADS, 10 * TOKENS, DIM)
    short, tenfold = in_turns([partial(attend, q, k, v, MIX), checked(*long, MIX)], 15)
    ratio = f"{tenfold / short:.1f}x the time"
    row(
        "The mix at 40,960 tokens",
        "itself at 4096",
        duration(short),
        duration(tenfold),
        ratio,
        "at most 12x",
        "",
    )

    with tempfile.TemporaryDirectory() as cache:

        def new_process(tokens):
            command, env = (
                [sys.executable, "-c", IN_A_NEW_PROCESS, str(tokens)],
                os.environ | {"TWINYOKE_CACHE": cache},
            )
            return [
                *map(float, subprocess.run(command, env=env, capture_output=True, check=True).stdout.split())
            ]

        first, later, (_, extra) = new_process(TOKENS)[0], new_process(TOKENS)[0], new_process(10 * TOKENS)
    row(
        "Its memory beyond inputs and output",
        "",
        "",
        f"{extra / 1e6:.0f} MB",
        "",
        "under 64 MB",
        "loading LLVM included",
    )
    row("First call of the mix", "", "", duration(first), "", "at most 15 s", "import and compiling included")
    row("First call in a later process", "", "", duration(later), "", "at most 1 s", "import included")


def main():
    start()
    q, k, v = torch.randn(3, 1, HEADS, TOKENS, DIM)
    dense = HEADS * TOKENS * (TOKENS + 1) * 2 * DIM
    window(q, k, v)
    against_sdpa("The mix", q, k, v, MIX, TOKENS * DIM * (3 * 4 * 128 + 13 * 8 * 64), 12)
    against_sdpa("`Full()`", q, k, v, Full(), dense, 1.3)
    against_sdpa(
        "`Full()`, bf16",
        q.bfloat16(),
        k.bfloat16(),
        v.bfloat16(),
        Full(),
        dense,
        host_target().bf16_dot and 2,
    )
    against_sdpa("`Full()`, one query", q[:, :, -1:], k, v, Full(), 0, None)
    training("The mix", q, k, v, MIX, 8)
    training("`Full()`", q, k, v, Full(), 1.2)
    scaling_and_first_calls(q, k, v)


if __name__ == "__main__":
    main()
