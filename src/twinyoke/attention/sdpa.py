"""torch's own fused attention, for a call on a GPU whose heads are all `Full()`.

It writes an output of its own, so among other heads it would need a copy to join them.
"""

import functools
import logging
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

from twinyoke.headplan.kinds import Full
from twinyoke.kernels.gpu.attention.tiles import DECODE_QUERIES

from .encoding import encode, problem_of
from .gradients import differentiable_gradients
from .problem import Problem

log = logging.getLogger("twinyoke")


def can_run(problem: Problem) -> bool:
    """SDPA has no key mask that stays fused, no cap, and puts a few causal queries first instead of last.
    Its kernels give NaN for a scale of 0 or less, and some plan anew for each length of a decode step."""
    queries, keys = problem.q.shape[2], problem.k.shape[2]
    return (
        problem.key_mask is None
        and not problem.softcap
        and problem.scale > 0
        and queries > DECODE_QUERIES
        and (queries == keys or not problem.causal)
        and all(route.kind.without_skipping().is_exact for route in problem.routes)
        and problem.is_whole
        and all(map(_is_aligned, (problem.q, problem.k, problem.v)))
        and _is_fused(problem)
    )


def _is_aligned(x: Tensor) -> bool:
    """Its kernels load 16 bytes at a time, and its own checks do not look at views."""
    return all(offset * x.itemsize % 16 == 0 for offset in (x.storage_offset(), *x.stride()[:3]))


def _is_fused(problem: Problem) -> bool:
    """Otherwise SDPA would form the tokens x tokens matrix."""
    q, k, v = problem.q, problem.k, problem.v
    if not q.is_cuda:
        return False
    parameters = cuda.SDPAParams(q, k, v, None, 0.0, problem.causal, q.shape[1] != k.shape[1])
    return cuda.can_use_flash_attention(parameters) or cuda.can_use_efficient_attention(parameters)


def should_run(problem: Problem, why_no_kernels: str | None) -> bool:
    if why_no_kernels:
        _announce(True, why_no_kernels)
        return True

    from twinyoke.devices.torch_device import calibrated_for
    from twinyoke.planning.head_split import HeadShape, sdpa_is_faster

    q = problem.q
    dtype: Any = str(q.dtype).removeprefix("torch.")
    shape = HeadShape(q.shape[3], problem.k.shape[2], problem.causal, dtype)
    faster, reason = sdpa_is_faster(calibrated_for(q.device), str(q.device), shape)
    _announce(faster, reason)
    return faster


@functools.cache
def _announce(faster: bool, reason: str) -> None:
    log.info("twinyoke: Full heads run on %s, because %s", "SDPA" if faster else "Triton kernels", reason)


def run(problem: Problem) -> None:
    q, k, v = problem.q, problem.k, problem.v
    is_grouped = q.shape[1] != k.shape[1]
    options: dict[str, Any] = {"is_causal": problem.causal, "scale": problem.scale, "enable_gqa": is_grouped}
    with torch.autocast(q.device.type, enabled=False):
        out = F.scaled_dot_product_attention(_gate(q), _gate(k), _gate(v), **options)
    if out.requires_grad:
        out = _TwiceDifferentiable.apply(out, q, k, v, problem.causal, problem.scale)  # type: ignore[no-untyped-call]
    if out.stride() == problem.out.stride():
        problem.out = out
    else:  # torch.compile was promised these strides.
        problem.out.copy_(out)


def _gate(x: Tensor) -> Tensor:
    """Under `create_graph=True`, it drops the gradient from SDPA, which has no derivative itself."""
    if x.requires_grad and torch.is_grad_enabled():
        x = x.view_as(x)
        x.register_hook(lambda grad_out: torch.zeros_like(grad_out) if torch.is_grad_enabled() else None)
    return x


class _TwiceDifferentiable(torch.autograd.Function):
    """Passes SDPA's output through, and supplies the gradients that `_gate` drops."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.settings = (causal, scale, None, None)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return grad_out, None, None, None, None, None
        q, k, v = ctx.saved_tensors
        problem = problem_of(q, k, v, encode([Full()] * q.shape[1]), *ctx.settings)
        return grad_out, *differentiable_gradients(problem, grad_out, None), None, None
