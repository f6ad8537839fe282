"""Cut a whole problem's backward pass into tasks for the CPU kernels."""

import dataclasses

import torch
from torch import Tensor

from twinyoke.headplan.kinds import Linear
from twinyoke.headplan.routes import by_kernel
from twinyoke.kernels.cpu import threads
from twinyoke.kernels.cpu.attention import grad_output, linear_backward, softmax_backward
from twinyoke.kernels.cpu.attention.operands import Sizes
from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.codegen.vector import LOG2_E
from twinyoke.kernels.cpu.huge_pages import prefer_huge_pages
from twinyoke.kernels.cpu.target import Target
from twinyoke.kernels.cpu.threads import Job

from ..problem import Problem, empty_lse, empty_output
from . import forward
from .forward import Launch, projections, strided, table, widest_first


def run(
    problem: Problem, grad_out: Tensor, target: Target, grad_lse: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients at q, k and v of a solved problem with lse, from that at its output."""
    q, k, v = given = problem.q, problem.k, problem.v
    softmax_routes, linear_routes = by_kernel(problem.routes)
    if linear_routes and q.dtype != torch.float32:
        # A linear head's output is near the values' mean, and its rounding would swamp the gradient.
        q, k, v, grad_out = (x.float() for x in (q, k, v, grad_out))
        problem = dataclasses.replace(problem, q=q, k=k, v=v, out=empty_output(q, v), lse=empty_lse(q))
        forward.run(problem, target)
    batch, heads, queries, dim = q.shape
    launch, dots = Launch(problem, target), empty_lse(q)
    # Each query head has gradients of its own, so that no two tasks write to one row.
    results = [empty_output(x, x, heads, torch.float32) for x in given]
    for result in results:
        prefer_huge_pages(result.data_ptr(), result.nbytes)
    incoming = grad_output.GradOutput(strided(grad_out), strided(dots[..., None]))
    shared = launch.operands, incoming, grad_output.Gradients(*map(strided, results))

    jobs = []
    if softmax_routes:
        bands = table(widest_first(softmax_routes, problem.causal))
        kernel = jit.load(softmax_backward.SoftmaxBackward(launch.sizes, bool(problem.softcap)), target)
        arguments = softmax_backward.Arguments(*shared, launch.scoring, bands.address, batch)
        jobs.append(Job(kernel, batch * len(softmax_routes), arguments, bands))
    for kind, routes in linear_routes:
        pairs, features = table([route[:2] for route in routes]), kind.feature_count(dim)
        back, forth, norm_weight = projections(kind, dim, abs(problem.scale))
        scanning = linear_backward.Arguments(
            *shared, pairs.address, batch, queries if problem.causal else 0, features,
            forth.address, back.address, -1.0 if problem.scale < 0 else 1.0, norm_weight,
        )  # fmt: skip
        for for_keys in (True, False):
            kernel = jit.load(_scan(launch.sizes, kind, features, for_keys), target)
            jobs.append(Job(kernel, batch * len(routes), scanning, (pairs, back, forth)))

    tasks = batch * heads * -(-queries // grad_output.ROWS_PER_TASK)
    first = grad_output.DotsArguments(launch.operands, incoming, heads)
    threads.run([Job(jit.load(grad_output.Dots(launch.sizes), target), tasks, first)], launch.threads)
    if grad_lse is not None:  # d lse / d score_j is the weight of key j, so it joins the rows' dots.
        dots.sub_(grad_lse, alpha=LOG2_E)
    threads.run(jobs, launch.threads)
    dq, dk, dv = map(_summed, results, given)
    return dq, dk, dv


def _scan(sizes: Sizes, kind: Linear, features: int, for_keys: bool) -> linear_backward.LinearBackward:
    return linear_backward.LinearBackward(sizes, Sizes.padded(features), kind.feature_map, for_keys)


def _summed(by_head: Tensor, x: Tensor) -> Tensor:
    if by_head.shape == x.shape:
        return by_head.to(x.dtype)
    return empty_output(x, x).copy_(by_head.unflatten(1, (x.shape[1], -1)).sum(2))
