"""Choose the path that runs a problem, and say so when it is the slow one."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from twinyoke.headplan.kinds import Linear
from twinyoke.headplan.routes import by_kernel
from twinyoke.kernels.cpu.target import host_target
from twinyoke.kernels.gpu import target
from twinyoke.kernels.gpu.attention import tiles
from twinyoke.kernels.gpu.target import is_for_cpu_kernels

from . import gradients, portable, sdpa
from .cpu import forward
from .problem import Problem


def needs_gradients(*tensors: Tensor) -> bool:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return True
    # Forward mode, which sets no flag on tensors. A kernel would drop their tangents in silence.
    return forward_ad._current_level >= 0


def _is_differentiated(problem: Problem) -> bool:
    return needs_gradients(problem.q, problem.k, problem.v, *(problem.states or {}).values())


def is_transformed() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _why_no_fused_gradients(problem: Problem) -> str | None:
    if not _is_differentiated(problem):
        return None
    if is_transformed():
        return "the kernels' gradients do not serve torch.func or forward mode"
    has_linear = len(by_kernel(problem.routes).linear) > 0  # torch 2.11 cannot trace bool() of a list.
    if not problem.is_whole or (has_linear and problem.states is not None):
        return "gradients must flow through a cache (for training, pass use_cache=False)"
    return None


def _has_cpu_target() -> bool:
    return host_target() is not None


# This is torch.compiler.assume_constant_result without its import of the compiler, which takes seconds.
vars(_has_cpu_target)["_dynamo_marked_constant"] = True


def _why_no_cpu_kernels(problem: Problem) -> str | None:
    q, v = problem.q, problem.v
    if q.dtype not in forward.DTYPES:
        return f"there are no kernels for {q.dtype}"
    if max(q.shape[3], v.shape[3]) > forward.MAX_DIM:
        return f"the kernels take head sizes up to {forward.MAX_DIM}"
    if not _has_cpu_target():
        return "the kernels need a CPU with AVX2 or NEON"
    return _why_no_fused_gradients(problem)


def has_tail_kernel(problem: Problem, *weights: Tensor) -> bool:
    """The kernel has no backward pass."""
    if _is_differentiated(problem) or needs_gradients(problem.out, *weights) or is_transformed():
        return False
    return is_for_cpu_kernels(problem.q.device) and not _why_no_cpu_kernels(problem)


def _why_no_linear_kernel(kinds: list[Linear], q: Tensor, largest_dim: int) -> str | None:
    if not target.compiles_favor(q.device) and any(kind.feature_map == "favor" for kind in kinds):
        return "the kernel for 'favor' features does not compile for this GPU"
    dim = q.shape[3]
    features = max([kind.feature_count(dim) for kind in kinds])
    return tiles.why_no_linear_tile(q.dtype, largest_dim, features, target.shared_bytes(q.device))


def _why_no_gpu_kernels(problem: Problem) -> str | None:
    q, v = problem.q, problem.v
    if reason := target.why_no_kernels(q.device):
        return reason
    if problem.lse is not None:
        return "there are no GPU kernels for layers with learned features"
    if q.dtype not in tiles.DTYPES:
        return f"there are no kernels for {q.dtype}"
    dim = max(q.shape[3], v.shape[3])
    if dim > tiles.MAX_DIM:
        return f"the kernels take head sizes up to {tiles.MAX_DIM}"
    linear = [route.kind for route in problem.routes if isinstance(route.kind, Linear)]
    if linear and (reason := _why_no_linear_kernel(linear, q, dim)):
        return reason
    return _why_no_fused_gradients(problem)


def why_no_kernels(problem: Problem) -> str | None:
    why_not = _why_no_cpu_kernels if is_for_cpu_kernels(problem.q.device) else _why_no_gpu_kernels
    return why_not(problem)


def path_name(device: torch.device) -> str:
    """The name of the kernels that serve ordinary calls on this device."""
    if is_for_cpu_kernels(device):
        return host.name if (host := host_target()) else "portable"
    return "portable" if target.why_no_kernels(device) else "triton"


def solve(problem: Problem) -> None:
    """A whole problem may get a new `out` and new `lse` in place of those that it came with."""
    if problem.out.numel() == 0:
        return
    on_cpu = is_for_cpu_kernels(problem.q.device)
    reason = why_no_kernels(problem)
    may_use_sdpa = not on_cpu and problem.lse is None and not is_transformed()
    if may_use_sdpa and sdpa.can_run(problem) and sdpa.should_run(problem, reason):
        sdpa.run(problem)
    elif reason:
        portable.announce(reason)
        portable.run(problem)
    elif _is_differentiated(problem):
        gradients.run(problem)
    elif on_cpu:
        host = host_target()
        assert host is not None
        forward.run(problem, host)
    else:
        from .gpu import passes

        passes.forward(problem)


def trace(problem: Problem) -> None:
    """`solve` for torch.compile, where gradients are needed."""
    if problem.out.numel() == 0 or why_no_kernels(problem):
        portable.run(problem)
    else:
        gradients.run(problem)
