"""Let an `Engine` take a call of a language model. Anything unusual is left to the model's own code."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from twinyoke.fused.tracing import current_trace

from ..cache import CHANGED_MASK, ConvertedLayer
from ..packing import refuse_restarts
from ..wrappers import is_multimodal, placeholder_tokens, text_config, without_text_marks
from .base import CHUNK
from .caching import attach, pages_for
from .dispatch import Dispatcher
from .graph import POSITIONS, TOKENS, CannotCapture
from .pages import PagedCache
from .running import Engine

_TAKEN = {"input_ids", "attention_mask", "position_ids", "cache", "past_key_values"}
_TAKEN |= {"use_cache", "logits_to_keep", "return_dict", "labels"}


class Call(NamedTuple):
    """Arrays are [batch, tokens]. The mask covers the cached tokens too."""

    tokens: Any
    positions: Any
    mask: Any
    keep: int


def run(dispatcher: Dispatcher, model: Any, inputs: dict[str, Any]) -> Any:
    if is_multimodal(model.config):
        inputs = without_text_marks(inputs)
        if np.isin(array_of(inputs, TOKENS), placeholder_tokens(model.config)).any():
            raise CannotCapture("some tokens stand for an image, a video or a sound")
    check_setting(model, inputs, _TAKEN)
    call, config = call_of(inputs), text_config(model.config)
    cache = inputs.get("past_key_values") if inputs.get("cache") is None else inputs["cache"]
    use_cache = config.use_cache if inputs.get("use_cache") is None else inputs["use_cache"]
    if not use_cache and (cache is not None or not dispatcher.has_formats):
        raise CannotCapture("the cache is off")
    is_step = call.tokens.shape[1] == 1 and any(
        x.get_seq_length() for x in getattr(cache, "layers", ())[:1] if isinstance(x, ConvertedLayer)
    )
    engine = dispatcher.engine(model, is_brief=is_step)
    assert isinstance(engine, Engine)
    pages = pages_for(cache, engine.layout, len(call.tokens))
    call = completed(call, pages, engine, use_cache)
    dispatcher.announce(engine)
    if use_cache:
        pages = pages if inputs.get("labels") is None else pages.fork()  # The loss may still fail.
        logits = engine.run(call.tokens, call.positions, call.mask, pages, keep=call.keep)
    else:
        logits = run_uncached(engine, call)
    fields: dict[str, Any] = {"logits": logits}
    if (labels := inputs.get("labels")) is not None:
        fields["loss"] = model.loss_function(logits=logits, labels=labels, vocab_size=config.vocab_size)
    fields[engine.cache_key] = attach(pages, cache) if use_cache else None
    output = engine.output_class(**fields)
    as_dict = model.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
    return output if as_dict else output.to_tuple()


def check_setting(model: Any, inputs: dict[str, Any], taken: set[str]) -> None:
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
    names = ("output_hidden_states", "output_attentions", "output_router_logits")
    extras = {
        name: getattr(model.config, name, None) or getattr(text_config(model.config), name, None)
        for name in names
    }
    for name, value in (*inputs.items(), *extras.items()):
        is_off = value is None or (value is False and name.startswith("output_"))
        if not is_off and name not in taken:
            raise CannotCapture(f"the call has {name}")


def array_of(inputs: dict[str, Any], name: str) -> Any:
    """[batch, tokens], or None if an input other than the tokens is not given."""
    x = inputs.get(name)
    if x is None and name != TOKENS:
        return None
    if name == POSITIONS and type(x) is Tensor and x.ndim == 3 and len(x) and bool((x == x[0]).all()):
        x = x[0]  # A multimodal model has positions along several axes, which are alike for text.
    if type(x) is not Tensor or not x.is_cpu or x.ndim != 2 or not x.numel():
        raise CannotCapture(f"{name} is not a matrix on the CPU")
    if name == "attention_mask":
        return (x.bool() if x.is_floating_point() else x).numpy() != 0
    if x.dtype not in (torch.int64, torch.int32):
        raise CannotCapture(f"{name} is {x.dtype}")
    return x.numpy().astype(np.int64)


def call_of(inputs: dict[str, Any]) -> Call:
    arrays = [array_of(inputs, name) for name in (TOKENS, POSITIONS, "attention_mask")]
    if type(keep := inputs.get("logits_to_keep", 0)) is not int or keep < 0:
        raise CannotCapture("logits_to_keep is not a count")
    return Call(*arrays, keep)  # type: ignore[call-arg]


def completed(call: Call, pages: PagedCache, engine: Engine, use_cache: bool) -> Call:
    """With positions for every sequence, and a mask of only the new tokens."""
    (batch, count), past, mask = call.tokens.shape, pages.tokens, call.mask
    positions = np.arange(past, past + count)[None] if call.positions is None else call.positions
    if positions.shape not in ((1, count), (batch, count)) or not engine.accepts(
        {TOKENS: call.tokens, POSITIONS: positions}
    ):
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
