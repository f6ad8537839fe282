"""The forward and backward pass of a problem. Heads of unlike kinds run side by side, each in place."""

import dataclasses

import torch
from torch import Tensor

from twinyoke.kernels.gpu.attention.softmax_backward import GradOutput, row_dots
from twinyoke.kernels.gpu.attention.tiles import softmax_tile
from twinyoke.kernels.gpu.language import ceil_div, launch, strided
from twinyoke.kernels.gpu.streams import on_device, side_by_side

from ..problem import Problem, empty_output
from .linear import LinearLaunches
from .softmax import SoftmaxLaunches
from .tables import head_tables


def _launches(problem: Problem) -> tuple[list[LinearLaunches], list[SoftmaxLaunches]]:
    if problem.key_mask is not None:
        problem = dataclasses.replace(problem, key_mask=problem.key_mask.contiguous())
    softmax, linear = head_tables(problem.routes, problem.causal, problem.q.device)
    launches = [LinearLaunches(problem, heads) for heads in linear]
    return launches, [SoftmaxLaunches(problem, softmax)] if softmax else []


def forward(problem: Problem, for_backward: bool = False) -> Tensor:
    """Fill the output. If `for_backward`, the result is what `backward` needs as `lse`."""
    q = problem.q
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    with on_device(q.device):
        linear, softmax = _launches(problem)
        # Linear heads have few and long programs, so they start first and the others fill in around them.
        jobs = [group.forward(lse) for group in linear]
        jobs += [job for group in softmax for job in group.forward(lse, for_backward)]
        side_by_side(q.device, jobs)
    return lse


def backward(problem: Problem, lse: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients at q, k and v of a whole problem, from that at its output."""
    q, k, v = problem.q, problem.k, problem.v
    (batches, heads, queries, dim), kv_heads = q.shape, k.shape[1]
    dq, dk, dv = (empty_output(x, x) for x in (q, k, v))
    by_head = [x if heads == kv_heads else x.new_empty(batches, heads, *x.shape[2:]) for x in (dk, dv)]
    grad_output = GradOutput(
        strided(grad_out if grad_out.stride(3) == 1 else grad_out.contiguous()), lse, torch.empty_like(lse)
    )
    with on_device(q.device):
        tile = softmax_tile("queries", q.dtype, dim, v.shape[3])
        programs = heads * batches * ceil_div(queries, tile.queries)
        launch(row_dots, programs, tile, grad_output, strided(problem.out), batches, heads, queries)
        linear, softmax = _launches(problem)
        groups: list[LinearLaunches | SoftmaxLaunches] = [*linear, *softmax]
        side_by_side(q.device, [job for group in groups for job in group.backward(grad_output, dq, *by_head)])
    if heads != kv_heads:
        for parts, total in zip(by_head, (dk, dv), strict=True):
            torch.sum(parts.unflatten(1, (kv_heads, -1)), 2, out=total)
    return dq, dk, dv
