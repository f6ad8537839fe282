"""Rates of a torch device, of its memory and of its link."""

import contextlib
from collections.abc import Callable
from functools import partial

import torch

from twinyoke.devices.torch_device import (
    DTYPES,
    Attached,
    TorchDevice,
    assumed_profile,
    hardware_of,
    profile_of,
)
from twinyoke.kernels.gpu.target import why_no_kernels
from twinyoke.planning.cost import ITEM_BYTES, Work
from twinyoke.planning.machine import Accelerator, DType, Host, Link
from twinyoke.planning.program import HOST
from twinyoke.timing import median_seconds

from .attention import gpu_attention_experiments
from .dense import add_tasks, fitting, timed_steps
from .experiments import GROWTH, Experiment, Rates, net_of, run_experiments, typical

_HALVES: tuple[DType, ...] = ("float16", "bfloat16")
_PRODUCT_SIDE = 4096


def memory_bandwidth(device: str) -> float:
    """Bytes read and written each second by a copy that no cache holds."""
    source, into = (torch.ones(32 << 20, device=device) for _ in range(2))
    moved = 2 * source.nbytes
    return typical([moved / median_seconds(lambda: into.copy_(source)[0].item()) for _ in range(3)])


def measure_accelerator(
    name: str, host: Host, seconds: float, progress: Callable[[float], None]
) -> Accelerator:
    device = Attached(TorchDevice(name))
    name, memory = device.profile.name, device.profile.memory_bytes
    assumed = assumed_profile(torch.device(name))
    device.profile = assumed.model_copy(update={"memory_bytes": memory})
    dtypes = [dtype for dtype in DTYPES if dtype in assumed.engines[0].rates["matmul"]]
    for dtype in dtypes:
        timed_steps(4, 3, dtype, host, device)  # Loads the device's libraries.
    tiny = timed_steps(4, 3, "float32", host, device)
    launch = typical([spent for step, spent in tiny if step.task and step.place != HOST])
    latency = typical([spent for step, spent in tiny if not step.task])
    rates = Rates()
    bandwidths: dict[int, list[float]] = {}

    def measure_tiles(tile: int, dtype: DType) -> None:
        steps, size = timed_steps(tile, 3, dtype, host, device), tile * tile * ITEM_BYTES[dtype]
        add_tasks(rates, [(step, net_of(launch, spent)) for step, spent in steps if step.place != HOST], 1)
        bandwidths.setdefault(size, []).extend(
            size / net_of(latency, spent) for step, spent in steps if not step.task
        )

    def measure_product(dtype: DType) -> None:
        with contextlib.suppress(RuntimeError, TypeError):  # The device may lack this type.
            a = torch.ones(_PRODUCT_SIDE, _PRODUCT_SIDE, dtype=getattr(torch, dtype), device=name)
            (a @ a)[0, 0].item()
            work = Work("matmul", dtype, 2 * _PRODUCT_SIDE**3, _PRODUCT_SIDE)
            rates.add(work, median_seconds(lambda: (a @ a)[0, 0].item()))

    experiments = [
        Experiment(partial(measure_tiles, tile, dtype), GROWTH if tile > 256 else 0)
        for dtype in dtypes
        for tile in fitting((256, 512, 1024, 2048), 2, dtype)
    ]
    if name != "cpu":
        experiments += [Experiment(partial(measure_product, dtype)) for dtype in _HALVES]
    if why_no_kernels(torch.device(name)) is None:
        experiments += gpu_attention_experiments(rates, torch.device(name))
    run_experiments(experiments, seconds, progress)

    streams = assumed.link.streams
    table = rates.table("matmul", "triangular", "factor", "softmax", "sdpa", "linear", "chunked")
    link = Link(bandwidth=streams * typical(bandwidths[max(bandwidths)]), latency=latency, streams=streams)
    profile = profile_of(name, memory, memory_bandwidth(name), link, launch, table)
    return profile.model_copy(update={"hardware": hardware_of(torch.device(name))})
