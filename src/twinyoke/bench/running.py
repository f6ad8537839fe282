"""Run families of benchmarks."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch

from twinyoke.attention.dispatch import path_name
from twinyoke.planning.profiles import local_machine
from twinyoke.planning.threads import blas_threads

from .comparison import Benchmark, Result, compare
from .setting import Setting


def describe_conditions(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """What the figures depend on, including how busy the CPU is over the next 0.3 s."""
    return {
        "figures": "measured",
        "device": str(device),
        "dtype": str(dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "blas_threads": blas_threads(),
        "kernels": path_name(device),
        "profile": local_machine().name,
        "busy_percent": psutil.cpu_percent(0.3),
    }


def run_benchmarks(
    families: Sequence[str], setting: Setting, rounds: int, progress: Callable[[str, int, int], None]
) -> list[Result]:
    """`families` name modules of this package, each with a function `benchmarks`."""

    def wait() -> None:
        if setting.device.type != "cpu":
            torch.accelerator.synchronize(setting.device)

    def run(benchmark: Benchmark) -> Result:
        return compare(benchmark, rounds, wait, lambda done: progress(benchmark.work, round(100 * done), 100))

    torch.manual_seed(0)
    with torch.no_grad():
        modules = (importlib.import_module(f"{__package__}.{name}") for name in families)
        return [run(benchmark) for module in modules for benchmark in module.benchmarks(setting)]
