"""The whole calibration, and its budget of time."""

import datetime
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import llvmlite.binding as llvm
import psutil
import torch

from twinyoke.devices.torch_device import DTYPES, TorchDevice, present
from twinyoke.kernels.cpu.target import host_target
from twinyoke.planning.machine import LOOP_CLASSES, SVD_CLASSES, DType, Engine, Host, Machine
from twinyoke.planning.profiles import assumed_machine, host_of
from twinyoke.planning.threads import blas_threads

from .accelerators import measure_accelerator, memory_bandwidth
from .attention import attention_experiments
from .dense import lapack_experiments, overheads, tile_experiments
from .fused import fused_experiments
from .loops import loop_experiments
from .svd import lapack_svd_experiments, stage_experiments
from .timing import Experiment, Rates, run_in_rounds, typical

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
    accelerators = [
        measure_accelerator(name, host, 0.4 * SECONDS / len(devices), stage(name)) for name in devices
    ]
    source = f"Measured on {llvm.get_host_cpu_name()} with {threads} threads, {datetime.date.today()}."
    return Machine(format=4, name="local", source=source, host=host, accelerators=tuple(accelerators))


def _second_level_cache() -> int | None:
    """In bytes, where Linux tells."""
    try:
        return (
            int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().rstrip("K\n")) << 10
            or None
        )
    except (OSError, ValueError):
        return None


def _measure_host(threads: int, seconds: float, progress: Callable[[float], None]) -> Host:
    rates, stand_in = Rates(), host_of(assumed_machine()).with_units(threads)
    fixed: list[tuple[float, float]] = []
    experiments = [Experiment(lambda: fixed.append(overheads(stand_in)))]
    experiments += [own for dtype in DTYPES for own in tile_experiments(rates, dtype, stand_in)]
    if host_target():
        experiments += [own for dtype in _ATTENTION_DTYPES for own in attention_experiments(rates, dtype)]
        experiments += [own for dtype in _FUSED_DTYPES for own in fused_experiments(rates, dtype)]
        for dtype in _SVD_DTYPES:
            experiments += stage_experiments(
                rates, dtype, threads, lambda: typical([own for _, own in fixed])
            )
    experiments += loop_experiments(rates, threads)
    experiments += [own for dtype in DTYPES for own in lapack_experiments(rates, dtype)]
    experiments += [own for dtype in _SVD_DTYPES for own in lapack_svd_experiments(rates, dtype)]
    experiments.append(Experiment(lambda: time.sleep(0.1)))  # LAPACK's threads spin for a while after a call.
    run_in_rounds(experiments, seconds, progress)

    kinds = {
        "matrix": rates.table(
            "matmul",
            "triangular",
            "factor",
            "lapack_factor",
            "lapack_solve",
            "linear",
            "chunked",
            "fused",
            "eager",
            *SVD_CLASSES,
        ),
        "vector": rates.table("copy", "softmax", "outer", "elementwise", *LOOP_CLASSES),
    }
    startup, dispatch = map(typical, zip(*fixed, strict=True))
    return Host(
        name="host",
        memory_bytes=psutil.virtual_memory().total,
        memory_bandwidth=memory_bandwidth("cpu"),
        shared_cores=True,
        startup=startup,
        dispatch=dispatch,
        engines=tuple(
            Engine.model_validate(
                {
                    "name": kind,
                    "kind": kind,
                    "units": threads,
                    "buffer_bytes": _second_level_cache(),
                    "rates": table,
                }
            )
            for kind, table in kinds.items()
        ),
    )
