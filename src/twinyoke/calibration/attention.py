"""Rates of the attention kernels."""

from functools import partial

import torch

from twinyoke.attention import Linear, Window, attend
from twinyoke.planning.cost import Work
from twinyoke.planning.head_split import Heads
from twinyoke.planning.machine import DType

from .timing import Experiment, Rates, median_seconds

_TOKENS = 2048


def attention_experiments(rates: Rates, dtype: DType) -> list[Experiment]:
    """Only float32 gets every head size, because each is another kernel to compile."""
    count = 4 * torch.get_num_threads()
    sample = torch.randn(3, 1, 1, _TOKENS, 128, generator=torch.Generator().manual_seed(0))

    def measure(work: Work, shape: Heads, kind: Window | Linear, heads: int) -> None:
        one = sample[..., : shape.tokens, : shape.dim].to(getattr(torch, dtype))
        q, k, v = one.repeat(1, 1, heads, 1, 1)
        attend(q[:, :1], k[:, :1], v[:, :1], kind, causal=shape.causal)  # Compiles the kernel.
        rates.add(work, median_seconds(partial(attend, q, k, v, kind, causal=shape.causal)))

    usual = Heads(64, _TOKENS, True, dtype)
    runs = [
        partial(measure, usual.window(count, size), usual, Window(size), count)
        for size in (16, 64, 256, _TOKENS)
    ]
    for dim in (32, 64, 128) if dtype == "float32" else (64,):
        for shape in (Heads(dim, _TOKENS, causal, dtype) for causal in (True, False)):
            runs.append(partial(measure, shape.linear(count), shape, Linear(), count))
    if dtype == "float32":
        step = Heads(64, 4, True, dtype)  # So few tokens take the recurrent kernel.
        runs.append(partial(measure, step.outer_products(32 * count), step, Linear(), 32 * count))
    return [Experiment(run) for run in runs]
