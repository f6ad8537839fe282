"""Run heads with learned features on the CPU kernel, where no gradient is needed."""

import functools
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from twinyoke.headplan.kinds import Linear
from twinyoke.headplan.routes import Route
from twinyoke.kernels.cpu.attention import linear, tail
from twinyoke.kernels.cpu.attention.operands import Sizes
from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.codegen.vector import LOG2_E
from twinyoke.kernels.cpu.target import Target
from twinyoke.kernels.cpu.threads import Job

from ..problem import Problem
from .forward import Launch, Table, table


@functools.lru_cache(maxsize=4096)
def _tables(routes: tuple[Route, ...]) -> tuple[Table, Table, Table]:
    pairs = [(route.head, route.kv_head) for route in routes]
    return table(pairs), table(range(len(routes) + 1)), table([route.kind.tail_delay() for route in routes])


def run(problem: Problem, weight: Tensor, bias: Tensor, steps: int, target: Target) -> None:
    """Blend into the windows' output. The keys that leave in the last `steps` tokens are new to the state."""
    launch, (_, groups, dim, features) = Launch(problem, target), weight.shape
    padded = Sizes.padded(features)
    weights = np.zeros((2, groups, launch.sizes.dim, padded), np.float32)
    biases = np.full((groups, 2, padded), -np.inf, np.float32)
    weight, bias = (x.detach().to(torch.float32) for x in (weight, bias))
    weights[..., :dim, :features] = weight.numpy() * LOG2_E
    biases[..., :features] = bias.numpy()[:, :, 0].swapaxes(0, 1) * LOG2_E
    heads, bounds, delays = _tables(problem.routes)
    tables = [table(array, np.float32) for array in (weights[0].swapaxes(1, 2), weights[1], biases)]
    if target.lanes >= 16:  # A narrow tile, since the work within a chunk is quadratic in its length.
        target = replace(target, tile_vectors=1, tile_rows=target.tile_rows * target.tile_vectors)

    def job(work: linear.Pass, recurrent: bool) -> Job:
        shared = linear.Arguments(
            launch.operands, work, heads.address, bounds.address, groups,
            tables[0].address, tables[1].address, 0.0,
        )  # fmt: skip
        kernel = jit.load(tail.Tail(launch.sizes, padded, recurrent), target)
        arguments = shared, tail.Arguments(delays.address, tables[2].address)
        return Job(kernel, launch.batch * groups * work.segments, arguments, (heads, bounds, delays, tables))

    launch.add_passes(Linear("learned", features), groups, launch.keys - steps, job)
    launch.run()
