"""`attend` against SDPA and compiled flex_attention (which needs a C++ compiler). About 3 minutes."""

import tempfile
from functools import partial

import torch
from harness import THREADS, check, duration, in_new_process, median_times, row, speed_row, start
from options import parser
from peak import against

from twinyoke.attention import Full, Window, attend
from twinyoke.attention.reference import attend_reference
from twinyoke.bench.attention import DIM, HEADS, MIX, causal_sdpa, flex_window
from twinyoke.kernels.cpu.target import host_target

TOKENS = 4096


def checked(q, k, v, heads, tolerance=1e-5):
    """The call to time, once its last rows agree with the float64 reference."""
    check(attend(q, k, v, heads)[:, :, -24:], attend_reference(q[:, :, -24:], k, v, heads), tolerance)
    return partial(attend, q, k, v, heads)


def window(q, k, v):
    baselines = [partial(flex_window(TOKENS, "cpu", block), q, k, v) for block in (128, 64, 32, 16)]
    for baseline in baselines:
        check(baseline(), attend(q, k, v, Window(128)), 1e-5)
    theirs, ours, note = against(
        baselines, checked(q, k, v, Window(128)), HEADS * TOKENS * 128 * 4 * DIM, rounds=41
    )
    speed_row("`Window(128)`", "compiled flex_attention, default block size", theirs[0], ours, 4, note)
    speed_row("`Window(128)`", "the same, best block size of 16 to 128", min(theirs), ours, 4)


def against_sdpa(work, q, k, v, heads, flop, target):
    half = q.dtype == torch.bfloat16
    sdpa = partial(causal_sdpa, q, k, v)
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
    times = median_times([partial(gradients, function, q, k, v) for function in (causal_sdpa, ours)], 7)
    speed_row(f"{work}, forward and backward", "SDPA", *times, target)


FIRST_CALL = f"""
import torch
torch.set_num_threads({THREADS})
q, k, v = torch.randn(3, 1, {HEADS}, int(sys.argv[1]), {DIM})
elapsed = stopwatch()
from twinyoke.attention import Linear, Window, attend
before = memory("VmRSS")
out = attend(q, k, v, {MIX})
print(elapsed(), memory("VmHWM") - before - out.nbytes)
"""


def scaling_and_first_calls(q, k, v):
    long = torch.randn(3, 1, HEADS, 10 * TOKENS, DIM)
    short, tenfold = median_times([partial(attend, q, k, v, MIX), checked(*long, MIX)], 15)
    ratio = f"{tenfold / short:.1f}x the time"
    work = "The mix at 40,960 tokens"
    row(work, "itself at 4096", duration(short), duration(tenfold), ratio, "at most 12x", "")

    with tempfile.TemporaryDirectory() as cache:
        (first, _), (later, _), (_, extra) = (
            in_new_process(FIRST_CALL, tokens, TWINYOKE_CACHE=cache)
            for tokens in (TOKENS, TOKENS, 10 * TOKENS)
        )
    size = f"{extra / 1e6:.0f} MB"
    row("Its memory beyond inputs and output", "", "", size, "", "under 64 MB", "loading LLVM included")
    row("First call of the mix", "", "", duration(first), "", "at most 15 s", "import and compiling included")
    row("First call in a later process", "", "", duration(later), "", "at most 1 s", "import included")


def main():
    start()
    q, k, v = torch.randn(3, 1, HEADS, TOKENS, DIM)
    dense = HEADS * TOKENS * (TOKENS + 1) * 2 * DIM
    window(q, k, v)
    against_sdpa("The mix", q, k, v, MIX, TOKENS * DIM * (3 * 4 * 128 + 13 * 8 * 64), 12)
    against_sdpa("`Full()`", q, k, v, Full(), dense, 1.3)
    target = 2 if host_target().bf16_dot else None
    against_sdpa("`Full()`, bf16", q.bfloat16(), k.bfloat16(), v.bfloat16(), Full(), dense, target)
    against_sdpa("`Full()`, one query", q[:, :, -1:], k, v, Full(), 0, None)
    training("The mix", q, k, v, MIX, 8)
    training("`Full()`", q, k, v, Full(), 1.2)
    scaling_and_first_calls(q, k, v)


if __name__ == "__main__":
    parser(__doc__).parse_args()
    main()
