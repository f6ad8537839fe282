"""The operators that `twinyoke plan fused` knows by name. Models price their blocks as one of them."""

import os
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from twinyoke.planning.cost import Work, check_lowest
from twinyoke.planning.head_split import dtypes_to_try
from twinyoke.planning.machine import DType, Machine, Processor
from twinyoke.planning.profiles import assumed_machine, host_of, load_machine
from twinyoke.planning.report import check_count

from . import costs, tiling
from .api import launch_of
from .lowering import layout_of
from .nodes import NAMES

MAX_SIZE = 1 << 24


def matmul_leaky_relu(new: Callable[..., Tensor], m: int, k: int, n: int) -> Callable[[], Tensor]:
    a, b, bias = new(m, k), new(k, n), new(n)
    return lambda: F.leaky_relu(a @ b + bias, 0.01)


def mlp(new: Callable[..., Tensor], m: int, k: int, n: int) -> Callable[[], Tensor]:
    x, scale, gate, up, down = new(m, k), new(k), new(n, k), new(n, k), new(k, n)

    def block() -> Tensor:
        normed = F.rms_norm(x, (k,), scale)
        return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)

    return block


def attention(new: Callable[..., Tensor], m: int, k: int, n: int) -> Callable[[], Tensor]:
    q, keys, values, mask = new(m, k), new(n, k), new(n, k), new(n)
    return lambda: (q @ keys.mT * k**-0.5 + mask).softmax(-1) @ values


OPERATORS = {
    "matmul-leaky-relu": (matmul_leaky_relu, (4096, 256, 4096)),
    "mlp": (mlp, (2048, 576, 1536)),
    "attention": (attention, (4096, 64, 4096)),
}
"""By name: the function that builds the operator, and its default rows, depth and columns."""


def _described(
    build: Callable[..., Callable[[], Tensor]], sizes: tuple[int, int, int], dtype: torch.dtype
) -> tuple[tiling.Fusable, list[tuple[str, Work]]]:
    launch = launch_of(build(partial(torch.empty, dtype=dtype, device="meta"), *sizes))
    return costs.describe(launch.operator, layout_of(launch)), costs.separate_ops(launch.roots)


def mlp_seconds(
    sizes: tuple[int, int, int],
    dtype: torch.dtype,
    device: torch.device,
    threads: int,
    machine: Machine,
    calls: int,
) -> tuple[float, float] | None:
    """Predicted (fused, unfused) seconds of an MLP block, or None if the profile has no fused rate."""
    processor: Processor | None = costs.host(machine, threads)
    if device.type != "cpu":
        processor = costs.accelerator(machine, device)
    elif not any("fused" in engine.rates for engine in host_of(machine).engines):  # An older profile.
        processor = costs.host(assumed_machine(), threads)
    engines = processor.engines if processor else ()
    if not processor or not any(NAMES.get(dtype) in engine.rates.get("fused", {}) for engine in engines):
        return None
    work, ops = _described(mlp, (max(sizes[0], 1), *sizes[1:]), dtype)
    tracing = tiling.tracing_seconds(costs.host(machine, threads), calls)  # Python traces for a device too.
    fused = tiling.kernel_seconds(processor, work, tiling.best_tiles(processor, work)) + tracing
    return fused, tiling.separate_schedule(processor, ops).seconds


def plan_fused(
    name: str,
    sizes: tuple[int | None, int | None, int | None],
    dtype: DType | None,
    machine: Machine | str | os.PathLike[str] | None,
    lowest: DType | None,
) -> tiling.Comparison:
    if name not in OPERATORS:
        raise ValueError(f"the operator must be one of {', '.join(OPERATORS)}, not {name!r}")
    dtypes = dtypes_to_try(dtype)
    check_lowest(lowest)
    build, usual = OPERATORS[name]
    m, k, n = (default if given is None else given for given, default in zip(sizes, usual, strict=True))
    for label, size, least in (("rows", m, 1), ("depth", k, 2), ("columns", n, 2)):
        check_count(label, size, least, MAX_SIZE)
    choices = [_described(build, (m, k, n), getattr(torch, option)) for option in dtypes]
    return tiling.compare(f"{name}, {m} x {k} x {n}", load_machine(machine), choices, lowest)
