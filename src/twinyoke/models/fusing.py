"""Fuse each block's norms, projections, MLP and residuals, on inputs long enough for that to pay.

The block's own `forward` is traced, so this knows no architecture, and adapters keep working.
"""

import functools
import itertools
import logging
from typing import Any

import torch
from torch import Tensor, nn

from twinyoke.devices.torch_device import calibrated_for
from twinyoke.fused import api, catalogue, running
from twinyoke.fused.tracing import Trace, current_trace
from twinyoke.planning.machine import Machine
from twinyoke.runtime import recording

from . import subclassing

_CALLS = 60
"""About how many torch calls a block makes, each of which is traced."""


def _members(stock: Any) -> dict[str, Any]:
    @functools.wraps(stock.forward)
    def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs["hidden_states"]
        if torch.compiler.is_compiling() or not _should_fuse(block, x):
            return stock.forward(block, *args, **kwargs)
        # Keeping packed copies would double the memory of weights such as GPT-2's.
        trace = Trace(functools.partial(running.run, keep_packed=False), _note_op)
        return api.call(trace, lambda: stock.forward(block, *args, **kwargs))

    return {"forward": forward}


def install(block: nn.Module) -> None:
    subclassing.install(block, _members)


def _note_op(op: str, reason: str) -> None:
    recording.note(f"in a fused block, {op} runs apart: {reason}", logging.DEBUG)


def _should_fuse(block: nn.Module, x: Tensor) -> bool:
    if torch.is_grad_enabled():
        fuses, why = False, "gradients may be needed"
    elif block.training and getattr(block, "gradient_checkpointing", False):
        fuses, why = False, "a checkpointed block must run the same way twice"
    elif current_trace() or torch._C._get_tracing_state():
        fuses, why = False, "the model is being traced already"
    elif reason := running.why_no_kernels(x.device):
        fuses, why = False, reason
    else:
        if "twinyoke_size" not in vars(block):
            vars(block)["twinyoke_size"] = sum(weight.numel() for weight in block.parameters())
        shape = (x.shape[:-1].numel(), x.shape[-1], max(2, vars(block)["twinyoke_size"] // (3 * x.shape[-1])))
        fuses, why = _plan(shape, x.dtype, x.device, torch.get_num_threads(), calibrated_for(x.device))
        if fuses and (name := watched_part(block)):
            fuses, why = False, f"{name} has hooks, is wrapped or is compiled"
    recording.note(f"blocks are {'fused' if fuses else 'not fused'}, because {why}", logging.DEBUG)
    return fuses


def watched_part(block: nn.Module) -> str | None:
    """The name of a submodule that has foreign hooks, is wrapped or is compiled, if there is one.

    Such code may free or overwrite a weight once its module returns, before a fused kernel has read it.
    """
    if nn.modules.module._has_any_global_hook():
        return "every module"
    for name, part in itertools.islice(block.named_modules(), 1, None):
        hooks = (*part._forward_pre_hooks.values(), *part._forward_hooks.values())
        packages = {str(getattr(hook, "__module__", "")).partition(".")[0] for hook in hooks}
        if packages - {"twinyoke", "transformers"} or "forward" in vars(part) or part._compiled_call_impl:
            return str(name)
    return None


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device, threads: int, machine: Machine
) -> tuple[bool, str]:
    """A block is priced as a gated MLP with as many weights."""
    times = catalogue.mlp_seconds(shape, dtype, device, threads, machine, _CALLS)
    if times is None:
        can_calibrate = device.type == "cpu" and dtype == torch.bfloat16
        hint = "; `twinyoke calibrate` measures them" if can_calibrate else ""
        return False, f"the profile has no rates for fused {dtype} products on {device}{hint}"
    fused, separate = (f"{seconds * 1e3:.3g} ms" for seconds in times)
    tokens = "1 token" if shape[0] == 1 else f"{shape[0]} tokens"
    return times[0] < times[1], f"for {tokens} each is predicted to take {fused} fused and {separate} not"
