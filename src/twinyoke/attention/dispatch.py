"""Choose between the CPU kernels and the portable path, and say so when it is the slow one."""

import functools
import logging

import torch
from torch import Tensor
from torch.autograd import forward_ad

from twinyoke.kernels.cpu.target import host_target

from . import native, portable
from .problem import Problem

log = logging.getLogger("twinyoke")


def needs_gradients(*tensors: Tensor) -> bool:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return True
    # Forward mode, which sets no flag on tensors. A kernel would drop their tangents in silence.
    return forward_ad._current_level >= 0


def why_portable(problem: Problem) -> str | None:
    """Why the kernels cannot run this problem, or None if they can."""
    q, v = problem.q, problem.v
    if not q.is_cpu:
        return f"there are no kernels for {q.device.type} devices"
    if needs_gradients(q, problem.k, v, *(problem.states or {}).values()):
        return "gradients are needed (for inference, use torch.no_grad())"
    if q.dtype not in native.DTYPES:
        return f"there are no kernels for {q.dtype}"
    if max(q.shape[3], v.shape[3]) > native.MAX_DIM:
        return f"the kernels take head sizes up to {native.MAX_DIM}"
    if host_target() is None:
        return "the kernels need a CPU with AVX2 or NEON"
    return None


@functools.cache
def _announce(reason: str) -> None:
    log.warning("twinyoke: attention takes the slower portable path, because %s", reason)


def solve(problem: Problem) -> None:
    if problem.out.numel() == 0:
        return
    if reason := why_portable(problem):
        _announce(reason)
        portable.run(problem)
    else:
        target = host_target()
        assert target is not None
        native.run(problem, target)
