"""The kernels as operators that autograd and torch.compile can differentiate."""

from typing import Any

import torch
from torch import Tensor

from twinyoke.kernels.cpu.target import host_target
from twinyoke.kernels.gpu.target import is_for_cpu_kernels

from . import portable
from .cpu import backward, forward
from .encoding import SCHEMA, encode, problem_of
from .problem import Problem, empty_lse, empty_output


def run(problem: Problem) -> None:
    """For a whole problem. It replaces the output, and any lse."""
    q, k, v = problem.q, problem.k, problem.v
    heads = encode([route.kind.without_skipping() for route in problem.routes])
    settings = (problem.causal, problem.scale, problem.key_mask, problem.softcap)
    problem.out, lse = torch.ops.twinyoke.attend_for_backward(q, k, v, heads, *settings)
    problem.lse = None if problem.lse is None else lse


def differentiable_gradients(problem: Problem, grad_out: Tensor, grad_lse: Tensor | None) -> list[Any]:
    """At q, k and v, for `create_graph=True`. No fused backward pass has a derivative of its own."""
    portable.announce("gradients of gradients are needed")
    # Views, so that a tensor given as both q and k gets each share of its gradient once.
    inputs = problem.q, problem.k, problem.v = [x.view_as(x) for x in (problem.q, problem.k, problem.v)]
    problem.lse = None if grad_lse is None else empty_lse(problem.q)
    portable.run(problem)
    outputs, gradients = [problem.out], [grad_out]
    if problem.lse is not None and grad_lse is not None and problem.lse.requires_grad:
        outputs, gradients = [problem.out, problem.lse], [grad_out, grad_lse]
    wanted = [x for x in inputs if x.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, gradients, create_graph=True))
    return [next(found) if x.requires_grad else None for x in inputs]


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem = problem_of(*arguments)
    if is_for_cpu_kernels(problem.q.device) and (host := host_target()):
        problem.lse = lse = empty_lse(problem.q)
        forward.run(problem, host)
        return problem.out, lse

    from .gpu import passes

    return problem.out, passes.forward(problem, for_backward=True)


def _backward(grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any) -> Any:
    problem = problem_of(*arguments)
    problem.out = out
    if is_for_cpu_kernels(out.device) and (host := host_target()):
        problem.lse = lse
        return backward.run(problem, grad_out, host, grad_lse)

    from .gpu import passes

    return passes.backward(problem, lse, grad_out)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, heads, causal, scale, key_mask, ctx.softcap = inputs
    ctx.settings = (heads, causal, scale)
    ctx.save_for_backward(q, k, v, key_mask, *output)
    ctx.set_materialize_grads(False)
    if not is_for_cpu_kernels(q.device):  # Only the CPU's kernels take a gradient at the lse.
        ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, key_mask, out, lse = ctx.saved_tensors
    arguments = (q, k, v, *ctx.settings, key_mask, ctx.softcap)
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    if torch.is_grad_enabled():
        found = differentiable_gradients(problem_of(*arguments), grad_out, grad_lse)
    else:
        found = torch.ops.twinyoke.attend_backward(grad_out, grad_lse, out, lse, *arguments)
    return (*found, *[None] * 5)


torch.library.define("twinyoke::attend_for_backward", f"({SCHEMA}) -> (Tensor, Tensor)")
torch.library.impl("twinyoke::attend_for_backward", "default", _forward)
torch.library.register_fake(
    "twinyoke::attend_for_backward",
    lambda q, k, v, *_: (empty_output(q, v), q.new_empty(q.shape[:3], dtype=torch.float32)),
)
torch.library.register_autograd("twinyoke::attend_for_backward", _differentiate, setup_context=_save)

torch.library.define(
    "twinyoke::attend_backward",
    f"(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, {SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
torch.library.impl("twinyoke::attend_backward", "default", _backward)
torch.library.register_fake(
    "twinyoke::attend_backward",
    lambda grad_out, grad_lse, out, lse, q, k, v, *_: tuple(empty_output(x, x) for x in (q, k, v)),
)
