"""Fuse each block's norms, projections, MLP and residuals, on inputs long enough for that to pay.

The block's own `forward` is traced, so this knows no architecture, and adapters and hooks keep working.
"""

import functools
import logging
from typing import Any

import torch
from torch import Tensor, nn

from twinyoke.fused import api, catalogue, running
from twinyoke.fused.tracing import Trace
from twinyoke.planning.machine import Machine
from twinyoke.planning.profiles import local_machine
from twinyoke.runtime import recording

_CALLS = 60
"""About how many torch calls a block makes, each of which is traced."""


class _Fusing(nn.Module):
    """Mixed into a block's class. A replaced `forward` would be a cycle, and keep the weights alive."""

    stock_class: type[nn.Module]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        stock = super().forward
        if torch.compiler.is_compiling() or not _should_fuse(
            self, args[0] if args else kwargs["hidden_states"]
        ):
            return stock(*args, **kwargs)
        # A packed copy that was kept would double the memory of weights such as GPT-2's.
        run = functools.partial(running.run, keep_packed=False)
        return api.call(Trace(run, _note_op), lambda: stock(*args, **kwargs), run)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self.stock_class,), self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _fusing(stock: Any) -> type[nn.Module]:
    """With the stock name, by which transformers finds blocks."""
    return type(stock.__name__, (_Fusing, stock), {"stock_class": stock, "__module__": stock.__module__})


def _blank(stock: Any) -> nn.Module:
    return object.__new__(_fusing(stock))


def install(block: nn.Module) -> None:
    remove(block)
    stock: Any = type(block)
    block.__class__ = _fusing(stock)


def remove(block: nn.Module) -> None:
    if isinstance(block, _Fusing):
        block.__class__ = block.stock_class  # type: ignore[assignment]


def _note_op(op: str, reason: str) -> None:
    recording.note(f"in a fused block, {op} runs apart: {reason}", logging.DEBUG)


def _should_fuse(block: nn.Module, x: Tensor) -> bool:
    if torch.is_grad_enabled():
        fuses, why = False, "gradients may be needed"
    elif reason := running.why_no_kernels(x.device):
        fuses, why = False, reason
    else:
        if "twinyoke_size" not in vars(block):
            vars(block)["twinyoke_size"] = sum(weight.numel() for weight in block.parameters())
        shape = (x.shape[:-1].numel(), x.shape[-1], max(2, vars(block)["twinyoke_size"] // (3 * x.shape[-1])))
        fuses, why = _plan(shape, x.dtype, x.device, torch.get_num_threads(), local_machine())
    recording.note(f"blocks are {'fused' if fuses else 'not fused'}, because {why}", logging.DEBUG)
    return fuses


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device, threads: int, machine: Machine
) -> tuple[bool, str]:
    """A block is priced as a gated MLP with as many weights."""
    times = catalogue.mlp_seconds(shape, dtype, device, threads, machine, _CALLS)
    if times is None:
        return False, f"the profile has no rates for fused {dtype} products on {device}"
    fused, separate = (f"{seconds * 1e3:.3g} ms" for seconds in times)
    tokens = f"{shape[0]} token{'s' * (shape[0] != 1)}"
    return times[0] < times[1], f"for {tokens} each is predicted to take {fused} fused and {separate} not"
