"""Run families of benchmarks."""

import importlib
from collections.abc import Callable, Sequence

import torch

from .comparison import Benchmark, Result, compare
from .setting import Setting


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
