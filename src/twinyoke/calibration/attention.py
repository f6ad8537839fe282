"""Rates of the attention kernels."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from twinyoke.attention import Linear, Window, attend
from twinyoke.attention.problem import Problem
from twinyoke.headplan.routes import routes_of
from twinyoke.planning.cost import Work
from twinyoke.planning.head_split import HeadShape
from twinyoke.planning.machine import DType
from twinyoke.timing import median_seconds, queued

from .experiments import Experiment, Rates

_TOKENS = 2048
_QUEUED = 4
"""Calls between waits for a GPU, so that it works on one while the host prepares the next."""


def attention_experiments(rates: Rates, dtype: DType) -> list[Experiment]:
    """Only float32 gets every head size, because each is another kernel to compile."""
    count = 4 * torch.get_num_threads()
    sample = torch.randn(3, 1, 1, _TOKENS, 128, generator=torch.Generator().manual_seed(0))

    def measure(work: Work, shape: HeadShape, kind: Window | Linear, heads: int) -> None:
        head = sample[..., : shape.tokens, : shape.dim].to(getattr(torch, dtype))
        q, k, v = head.repeat(1, 1, heads, 1, 1)
        attend(q[:, :1], k[:, :1], v[:, :1], kind, causal=shape.causal)  # Compiles the kernel.
        rates.add(work, median_seconds(partial(attend, q, k, v, kind, causal=shape.causal)))

    usual = HeadShape(64, _TOKENS, True, dtype)
    runs = [
        partial(measure, usual.window(count, size), usual, Window(size), count)
        for size in (16, 64, 256, _TOKENS)
    ]
    for dim in (32, 64, 128) if dtype == "float32" else (64,):
        for shape in (HeadShape(dim, _TOKENS, causal, dtype) for causal in (True, False)):
            runs.append(partial(measure, shape.linear(count), shape, Linear(), count))
    if dtype == "float32":
        step = HeadShape(64, 4, True, dtype)  # So few tokens take the recurrent kernel.
        runs.append(partial(measure, step.outer_products(32 * count), step, Linear(), 32 * count))
    return [Experiment(run) for run in runs]


def gpu_attention_experiments(
    rates: Rates, device: torch.device, heads: int = 64, tokens: int = 8192
) -> list[Experiment]:
    """In bfloat16 at one head size, because each kernel takes seconds to compile. `attend` would choose
    between SDPA and our kernel by these very rates, so the kernels are called directly."""
    from twinyoke.attention.gpu import passes

    generator = torch.Generator(device).manual_seed(0)
    sizes = 4, 1, heads, tokens, 64
    q, k, v, out = torch.randn(sizes, generator=generator, dtype=torch.bfloat16, device=device)

    def first(length: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        return q[:, :, :length], k[:, :, :length], v[:, :, :length], out[:, :, :length]

    def ours(shape: HeadShape, kind: Window | Linear) -> Callable[[], object]:
        problem = Problem(*first(shape.tokens), routes_of([kind] * heads, heads), shape.causal, 0.125)
        return partial(passes.forward, problem)

    def measure(work: Work, call: Callable[[], object]) -> None:
        call()  # Compiles the kernel.
        wait = out[0, 0, 0, 0].item  # Reading an element waits for the device.
        rates.add(work, median_seconds(queued(call, wait, _QUEUED)) / _QUEUED)

    usual = HeadShape(64, tokens, True, "bfloat16")
    runs = [(usual.window(heads, size), ours(usual, Window(size))) for size in (tokens // 128, tokens // 32)]
    for shape in (usual, HeadShape(64, tokens, False, "bfloat16")):
        runs.append((shape.linear(heads), ours(shape, Linear())))
    for length in (tokens // 8, tokens):
        shape = HeadShape(64, length, True, "bfloat16")
        full = shape.window(heads, length)
        sdpa = partial(F.scaled_dot_product_attention, *first(length)[:3], is_causal=True)
        runs += [(full, ours(shape, Window(length))), (full._replace(op="sdpa"), sdpa)]
    return [Experiment(partial(measure, *run)) for run in runs]
