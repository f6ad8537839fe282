"""Rates of the fused CPU kernels, and of the torch products that they would replace."""

from functools import partial

import torch
import torch.nn.functional as F

from twinyoke.fused import costs, running
from twinyoke.fused.api import launch_of
from twinyoke.fused.lowering import layout_of
from twinyoke.fused.tiling import TileSizes
from twinyoke.planning.cost import Work
from twinyoke.planning.machine import DType
from twinyoke.timing import median_seconds

from .experiments import Experiment, Rates

_DEPTH, _WIDTH = 576, 1536


def fused_experiments(rates: Rates, dtype: DType) -> list[Experiment]:
    threads = torch.get_num_threads()
    ones = partial(torch.ones, dtype=getattr(torch, dtype))
    weight = ones(_WIDTH, _DEPTH)

    def ours(function: partial[torch.Tensor], rows: int) -> tuple[float, float]:
        """Seconds, and vector operations for each element, in blocks of `rows`."""
        launch = launch_of(function)
        run = partial(
            running.run_on_cpu, launch, running.empty_results(launch), threads, TileSizes(rows, 192, _DEPTH)
        )
        run()  # Compiles the kernel.
        work = costs.describe(launch.operator, layout_of(launch))
        return median_seconds(run), work.stages[-1].operations

    def products(rows: int) -> None:
        x = ones(2 * threads * rows, _DEPTH)
        seconds, _ = ours(partial(F.linear, x, weight), rows)
        rates.add(Work("fused", dtype, 2 * x.numel() * _WIDTH, rows), seconds)

    def eager(rows: int) -> None:
        call = partial(F.linear, ones(rows, _DEPTH), weight)
        rates.add(Work("eager", dtype, 2 * rows * weight.numel(), rows), median_seconds(call))

    def vector() -> None:
        x = ones(256 * threads, _DEPTH)
        seconds, operations = ours(partial(F.silu, x), 128)
        rates.add(Work("elementwise", dtype, operations * x.numel(), 1), seconds)

    runs = [partial(products, rows) for rows in (32, 128, 256)]
    runs += [partial(eager, rows) for rows in (8, 64, 512)]
    if dtype == "float32":
        runs.append(partial(vector))
    return [Experiment(run) for run in runs]
