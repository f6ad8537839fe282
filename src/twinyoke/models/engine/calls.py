"""Read a call of the model. Anything unusual is left to its own code, which gives the usual errors."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from twinyoke.fused.tracing import current_trace

from ..cache import CHANGED_MASK
from ..packing import refuse_restarts
from .graph import CannotCapture
from .pages import PagedCache
from .running import CHUNK, Engine

_TAKEN = {"input_ids", "attention_mask", "position_ids", "cache", "past_key_values"}
_TAKEN |= {"use_cache", "logits_to_keep", "return_dict", "labels"}


class Call(NamedTuple):
    """Arrays are [batch, tokens]. The mask covers the cached tokens too."""

    tokens: Any
    positions: Any
    mask: Any
    keep: int


def check_setting(model: Any, inputs: dict[str, Any]) -> None:
    if torch.is_grad_enabled():
        raise CannotCapture("gradients may be needed: call it under torch.no_grad()")
    if model.training:
        raise CannotCapture("it is in training mode")
    if torch.is_autocast_enabled("cpu"):
        raise CannotCapture("autocast is on")
    is_transformed = (
        torch._C._functorch.peek_interpreter_stack() or torch.autograd.forward_ad._current_level >= 0
    )
    if (
        is_transformed
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or current_trace()
    ):
        raise CannotCapture("it is being traced or transformed")
    config = model.config
    extras = {
        "output_hidden_states": config.output_hidden_states,
        "output_attentions": config.output_attentions,
    }
    for name, value in (*inputs.items(), *extras.items()):
        is_off = value is None or (value is False and name.startswith("output_"))
        if not is_off and name not in _TAKEN:
            raise CannotCapture(f"the call has {name}")


def call_of(inputs: dict[str, Any]) -> Call:
    arrays: list[Any] = []
    for name in ("input_ids", "position_ids", "attention_mask"):
        x = inputs.get(name)
        if x is None and name != "input_ids":
            arrays.append(None)
        elif type(x) is not Tensor or not x.is_cpu or x.ndim != 2 or not x.numel():
            raise CannotCapture(f"{name} is not a matrix on the CPU")
        elif name == "attention_mask":
            arrays.append((x.bool() if x.is_floating_point() else x).numpy() != 0)
        elif x.dtype in (torch.int64, torch.int32):
            arrays.append(x.numpy().astype(np.int64))
        else:
            raise CannotCapture(f"{name} is {x.dtype}")
    if type(keep := inputs.get("logits_to_keep", 0)) is not int or keep < 0:
        raise CannotCapture("logits_to_keep is not a count")
    return Call(*arrays, keep)  # type: ignore[call-arg]


def completed(call: Call, pages: PagedCache, engine: Engine, use_cache: bool) -> Call:
    """With positions for every sequence, and a mask of only the new tokens."""
    (batch, count), past, mask = call.tokens.shape, pages.tokens, call.mask
    positions = np.arange(past, past + count)[None] if call.positions is None else call.positions
    if positions.shape not in ((1, count), (batch, count)) or not engine.accepts(call.tokens, positions):
        raise CannotCapture("its tokens or positions are out of range")
    if mask is None and not use_cache and (np.diff(positions) != 1).any():
        raise CannotCapture("its sequences are packed")
    if mask is not None and mask.shape != (batch, past + count):
        raise CannotCapture("its attention mask does not cover the cached and the new tokens")
    if (pages.is_padded or mask is not None) and (
        pages.mask[:, :past] != (mask is None or mask[:, :past])
    ).any():
        raise ValueError(CHANGED_MASK)
    mask = None if mask is None else mask[:, past:]
    if count > 1 and call.positions is not None:
        refuse_restarts(torch.from_numpy(positions), None if mask is None else torch.from_numpy(mask))
    return Call(
        call.tokens, positions if len(positions) == batch else positions.repeat(batch, 0), mask, call.keep
    )


def run_uncached(engine: Engine, call: Call) -> Tensor:
    """A few sequences at a time, so that their keys and values are soon freed."""
    batch, count = call.tokens.shape
    together, logits = CHUNK // count or 1, None
    for first in range(0, batch, together):
        rows = slice(first, first + together)
        tokens, positions, mask = (
            call.tokens[rows],
            call.positions[rows],
            None if call.mask is None else call.mask[rows],
        )
        part = engine.run(tokens, positions, mask, PagedCache(engine.layout, len(tokens)), keep=call.keep)
        if len(part) == batch:
            return part
        logits = part.new_empty(batch, *part.shape[1:]) if logits is None else logits
        logits[first : first + together] = part
    assert logits is not None
    return logits
