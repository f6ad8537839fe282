"""The whole calibration, and its budget of time."""

import datetime
from collections.abc import Callable, Sequence
from pathlib import Path

import llvmlite.binding as llvm
import psutil
import torch

from twinyoke.devices.torch_device import DTYPES, TorchDevice, present
from twinyoke.kernels.cpu.target import host_target
from twinyoke.planning.hardware import this_cpu
from twinyoke.planning.machine import FORMAT, LOOP_CLASSES, SVD_CLASSES, DType, Engine, Host, Machine, OpClass
from twinyoke.planning.profiles import assumed_machine, host_of
from twinyoke.planning.threads import blas_threads
from twinyoke.timing import rest

from .accelerators import measure_accelerator, memory_bandwidth
from .attention import attention_experiments
from .dense import lapack_experiments, overheads, tile_experiments
from .experiments import Experiment, Rates, run_experiments, typical
from .fused import fused_experiments
from .loops import loop_experiments
from .svd import lapack_svd_experiments, stage_experiments

SECONDS = 32.0
"""Of measuring. Imports and some compiling come on top, and the whole must stay under a minute."""
_ATTENTION_DTYPES: tuple[DType, ...] = ("float32", "bfloat16", "float16")
_FUSED_DTYPES: tuple[DType, ...] = ("float32", "bfloat16")
_SVD_DTYPES: tuple[DType, ...] = ("float64", "float32")


def calibrate(
    devices: Sequence[str] | None = None, progress: Callable[[str, int, int], None] = lambda *_: None
) -> Machine:
    """`devices` are torch devices; by default, every accelerator that torch sees."""
    devices = present() if devices is None else devices
    devices = list(dict.fromkeys(TorchDevice(name)._profile().name for name in devices))

    def stage(name: str) -> Callable[[float], None]:
        progress(f"Measuring {name}", 0, 100)
        return lambda share: progress(f"Measuring {name}", max(1, round(100 * share)), 100)

    threads, torch_threads = blas_threads(), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        host = _measure_host(threads, SECONDS * (0.6 if devices else 1), stage("the host"))
    finally:
        torch.set_num_threads(torch_threads)
    budget = 0.4 * SECONDS
    accelerators = [measure_accelerator(name, host, budget / len(devices), stage(name)) for name in devices]
    source = f"Measured on {llvm.get_host_cpu_name()} with {threads} threads, {datetime.date.today()}."
    return Machine(format=FORMAT, name="local", source=source, host=host, accelerators=tuple(accelerators))


def _second_level_cache() -> int | None:
    """In bytes, where Linux tells."""
    try:
        kibibytes = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().rstrip("K\n")
        return int(kibibytes) << 10 or None
    except (OSError, ValueError):
        return None


def _measure_host(threads: int, seconds: float, progress: Callable[[float], None]) -> Host:
    rates, assumed = Rates(), host_of(assumed_machine()).with_units(threads)
    fixed_costs: list[tuple[float, float]] = []  # Samples of (startup, dispatch).
    experiments = [Experiment(lambda: fixed_costs.append(overheads(assumed)))]

    def add(make: Callable[..., list[Experiment]], dtypes: Sequence[DType], *arguments: object) -> None:
        for dtype in dtypes:
            experiments.extend(make(rates, dtype, *arguments))

    add(tile_experiments, DTYPES, assumed)
    if host_target():
        add(attention_experiments, _ATTENTION_DTYPES)
        add(fused_experiments, _FUSED_DTYPES)
        add(stage_experiments, _SVD_DTYPES, threads, lambda: typical([pair[1] for pair in fixed_costs]))
    experiments += loop_experiments(rates, threads)
    add(lapack_experiments, DTYPES)
    add(lapack_svd_experiments, _SVD_DTYPES)
    experiments.append(Experiment(rest))  # So that LAPACK's threads are idle when the next round starts.
    run_experiments(experiments, seconds, progress)

    products: tuple[OpClass, ...] = ("matmul", "linear", "chunked", "fused", "eager")
    factors: tuple[OpClass, ...] = ("triangular", "factor", "lapack_factor", "lapack_solve")
    kinds = {
        "matrix": rates.table(*products, *factors, *SVD_CLASSES),
        "vector": rates.table("copy", "softmax", "outer", "elementwise", *LOOP_CLASSES),
    }
    startup, dispatch = map(typical, zip(*fixed_costs, strict=True))
    shared = {"units": threads, "buffer_bytes": _second_level_cache()}
    engines = [{"name": kind, "kind": kind, "rates": table, **shared} for kind, table in kinds.items()]
    return Host(
        name="host",
        hardware=this_cpu(),
        memory_bytes=psutil.virtual_memory().total,
        memory_bandwidth=memory_bandwidth("cpu"),
        shared_cores=True,
        startup=startup,
        dispatch=dispatch,
        engines=tuple(map(Engine.model_validate, engines)),
    )
