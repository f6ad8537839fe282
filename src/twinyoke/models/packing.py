"""Refuse several documents that are packed into one row. The kernels would attend across them."""

import inspect
from typing import Any

import torch
from torch import Tensor

from twinyoke.kernels.gpu.target import is_capturing

REFUSAL = "packed sequences are not supported: give each document a row of its own, with a padding mask"


def refuse_packing(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], causal: bool) -> None:
    """For a call of a model."""
    names = list(inspect.signature(type(module).forward).parameters)[1:] if len(args) > 1 else ["input_ids"]
    inputs: Any = dict(zip(names, args, strict=False), **kwargs)
    tokens = inputs.get("inputs_embeds" if inputs.get("input_ids") is None else "input_ids")
    starts, positions, mask = (inputs.get(x) for x in ("cu_seq_lens_q", "position_ids", "attention_mask"))
    if starts is not None and tokens is not None:
        lengths = torch.as_tensor(starts).diff().tolist()
        real = mask[:, -tokens.shape[1] :].sum(1).tolist() if getattr(mask, "ndim", 0) == 2 else None
        if lengths not in ([tokens.shape[1]] * len(tokens), real):
            raise ValueError(REFUSAL)
    if causal and positions is not None and positions.ndim == 2 and (count := positions.shape[1]) > 1:
        fits = isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] >= count
        refuse_restarts(positions, mask[:, -count:].to(positions.device) != 0 if fits else None)


def refuse_restarts(positions: Tensor, mask: Tensor | None) -> None:
    """A decoder's row is packed if a real token's position is not after that of the real token before it."""
    real = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask
    latest = torch.where(real, positions, torch.iinfo(torch.int32).min).cummax(1).values
    is_plain = ~(real[:, 1:] & (positions[:, 1:] <= latest[:, :-1])).any()
    if torch.compiler.is_compiling() or is_capturing():
        torch._assert_async(is_plain, REFUSAL)
    elif not is_plain:
        raise ValueError(REFUSAL)
