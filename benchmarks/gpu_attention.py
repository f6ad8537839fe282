"""`attend` on a GPU, against SDPA, compiled flex_attention and a copy. bfloat16, batch 4, 16 heads of 64."""

import contextlib
import warnings
from functools import partial

import torch
from gpu_harness import DEVICE, gpu_times, qkv
from harness import check, duration, row, speed_row, verdict
from options import parser
from torch.nn.attention import SDPBackend, sdpa_kernel

from twinyoke.attention import Full, Window, attend
from twinyoke.attention.reference import attend_reference
from twinyoke.bench.attention import HEADS, MIX, causal_sdpa, flex_window

BACKENDS = {
    "SDPA, flash": SDPBackend.FLASH_ATTENTION,
    "SDPA, cuDNN": SDPBackend.CUDNN_ATTENTION,
    "SDPA, memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def checked(q, k, v, heads):
    """The call to time, once its last rows agree with the float64 reference."""
    check(attend(q, k, v, heads)[:, :, -8:], attend_reference(q[:, :, -8:], k, v, heads), 1e-2)
    return partial(attend, q, k, v, heads)


def sdpa_backends(q, k, v):
    """A call for each of SDPA's backends that can run these tensors."""

    def run(backend):
        with sdpa_kernel(backend):
            return causal_sdpa(q, k, v)

    found = {}
    for name, backend in BACKENDS.items():
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            run(backend)
            found[name] = partial(run, backend)
    return found


def against_sdpa(work, tensors, ours, target, prepare=lambda call: call):
    baselines = sdpa_backends(*tensors)
    *theirs, seconds = gpu_times([prepare(call) for call in (*baselines.values(), ours)])
    best, name = min(zip(theirs, baselines, strict=True))
    speed_row(work, name, best, seconds, target)


def replayed(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def mix(short, long):
    tensors = qkv(short)
    ours = checked(*tensors, MIX)
    against_sdpa(f"The mix, {short} tokens", tensors, ours, 2)
    against_sdpa("The same, both as CUDA graphs", tensors, ours, None, replayed)
    tensors = q, k, v = qkv(long)
    ours = checked(*tensors, MIX)
    against_sdpa(f"The mix, {long:,} tokens", tensors, ours, 12)

    spare = torch.empty_like(q)
    copy, seconds = gpu_times([partial(spare.copy_, q), ours])
    least = 2 * copy  # A copy moves two tensors, and attention four.
    goal = verdict("at most 3x", seconds > 3 * least)
    row(
        "The same", "q, k, v and the output at a copy's rate", duration(least), duration(seconds),
        f"{seconds / least:.2f}x the time", goal, f"{2 * q.nbytes / copy / 1e12:.2f} TB/s",
    )  # fmt: skip
    step = (q[:, :, -1:], k, v)
    against_sdpa(f"`Full()`, one query on {long:,} keys", step, checked(*step, Full()), None)


def full(tokens):
    """A window as long as the input takes our kernel, whatever the profile says."""
    tensors = qkv(tokens)
    against_sdpa(
        f"Our kernel for full heads, {tokens} tokens", tensors, checked(*tensors, Window(tokens)), None
    )


def both_passes(attention, tensors, grad_output):
    out = attention(*tensors)
    return out, *torch.autograd.grad(out, tensors, grad_output)


def training(tokens):
    tensors = qkv(tokens, requires_grad=True)
    grad_output = torch.randn_like(tensors[0])
    theirs, ours = (
        partial(both_passes, attention, tensors, grad_output)
        for attention in (flex_window(tokens, DEVICE), partial(attend, heads=[Window(128)] * HEADS))
    )
    for found, expected in zip(ours(), theirs(), strict=True):
        check(found.detach(), expected.detach(), 1e-2)
    work = f"forward and backward, {tokens:,} tokens"
    speed_row(f"`Window(128)`, {work}", "compiled flex_attention", *gpu_times([theirs, ours]), 1.3)

    short = [x[:1, :, :256].detach().requires_grad_() for x in tensors]
    found, expected = (
        both_passes(partial(attention, heads=MIX), short, grad_output[:1, :, :256])
        for attention in (attend, attend_reference)
    )
    for one, other in zip(found, expected, strict=True):
        check(one.detach(), other.detach(), 1e-2)
    baselines = sdpa_backends(*tensors)
    calls = [*(lambda *_, call=call: call() for call in baselines.values()), partial(attend, heads=MIX)]
    *theirs, seconds = gpu_times([partial(both_passes, call, tensors, grad_output) for call in calls], 3, 3)
    best, name = min(zip(theirs, baselines, strict=True))
    speed_row(f"The mix, {work}", name, best, seconds, None)


if __name__ == "__main__":
    parser(__doc__).parse_args()
    mix(4096, 32_768)
    full(8192)
    training(16_384)
