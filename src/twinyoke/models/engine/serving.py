"""Let the captured model take a converted model's calls, and tell the user what ran, or why it did not."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import logging
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from twinyoke.fused.tracing import current_trace
from twinyoke.headplan.plan import ModelPlan
from twinyoke.runtime import recording

from .. import mapped, subclassing
from .caching import attach, pages_for
from .capture import capture
from .graph import CannotCapture
from .guard import Structure, Values, sample_of
from .pages import PagedCache
from .running import CHUNK, Engine

_ATTRIBUTE = "twinyoke_server"
_TAKEN = {"input_ids", "attention_mask", "position_ids", "cache", "past_key_values"}
_TAKEN |= {"use_cache", "logits_to_keep", "return_dict", "labels"}
_checked: ContextVar[set[_Captured] | None] = ContextVar("checked", default=None)
"""Within `generate`: the captures that it has checked in full."""


def install(model: Any, plan: ModelPlan) -> None:
    subclassing.install(model, _members)
    vars(model)[_ATTRIBUTE] = _Server(plan, Values(_rounded_weights(model, plan)))


def remove(model: Any) -> None:
    subclassing.remove(model)
    vars(model).pop(_ATTRIBUTE, None)


def numbers_that_ran(model: Any) -> str:
    """In words, for the model's last call."""
    server = vars(model).get(_ATTRIBUTE)
    return server.ran if server and server.ran else f"all in {str(model.dtype).removeprefix('torch.')}"


def _rounded_weights(model: Any, plan: ModelPlan) -> dict[str, Tensor]:
    """Every matrix of a module that may be part of an int8 product."""
    if not plan.formats or model.device.type != "cpu":
        return {}
    modules = ((name, module._parameters.get("weight")) for name, module in model.named_modules())
    return {name: weight for name, weight in modules if weight is not None and weight.ndim == 2}


def _members(stock: Any) -> dict[str, Any]:
    names = list(inspect.signature(stock.forward).parameters)[1:]

    @functools.wraps(stock.forward)
    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            _read_weights(model)
        elif (
            (server := vars(model).get(_ATTRIBUTE))
            and len(args) <= len(names)
            and not kwargs.keys() & names[: len(args)]
        ):
            try:
                return server.serve(model, dict(zip(names, args, strict=False), **kwargs))
            except CannotCapture as reason:
                server.decline(str(reason))
            _read_weights(model)
        return stock.forward(model, *args, **kwargs)

    @functools.wraps(stock.generate)
    def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
        token = _checked.set(set())
        try:
            return stock.generate(model, *args, **kwargs)
        finally:
            _checked.reset(token)

    # transformers asks for it at every step, and working it out takes 2% of a small model's step.
    forward.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    return {"forward": forward, "generate": generate}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _read_weights(model: Any) -> None:
    for weight in model.parameters():
        if mapped.source_of(weight):
            mapped.read(weight)


@dataclasses.dataclass(eq=False)
class _Captured:
    structure: Structure
    engine: Engine | None
    refusal: str
    """Why there is no engine."""
    rounded: dict[str, Tensor]
    """The weights that the engine has copied, by their modules' names."""
    sample: list[Any]


class _Call(NamedTuple):
    """Arrays are [batch, tokens]. The mask covers the cached tokens too."""

    tokens: Any
    positions: Any
    mask: Any
    keep: int


class _Server:
    def __init__(self, plan: ModelPlan, values: Values) -> None:
        self._plan, self._values = plan, values
        self._captured: _Captured | None = None
        self._told: set[str] = set()
        self.ran = ""
        """The numbers of the last call, if it was captured."""

    def __reduce__(self) -> Any:
        """A copy of the model has its own tensors, so it is captured anew."""
        return _Server, (self._plan, self._values)

    def decline(self, reason: str) -> None:
        self.ran = ""
        if self._plan.formats:
            self._warn(
                f"the model runs on its original weights, uncaptured and not in int8, because {reason}"
            )
        else:
            recording.note(f"the model is not captured, because {reason}", logging.DEBUG)

    def _warn(self, message: str) -> None:
        recording.note(message, logging.DEBUG if message in self._told else logging.WARNING)
        self._told.add(message)

    def serve(self, model: Any, inputs: dict[str, Any]) -> Any:
        _check_setting(model, inputs)
        call, config = _call_of(inputs), model.config
        cache = inputs.get("past_key_values") if inputs.get("cache") is None else inputs["cache"]
        use_cache = config.use_cache if inputs.get("use_cache") is None else inputs["use_cache"]
        if not use_cache and (cache is not None or not self._plan.formats):
            raise CannotCapture("the cache is off")
        engine = self._engine(model, is_step=cache is not None and call.tokens.shape[1] == 1)
        pages = pages_for(cache, engine.layout, len(call.tokens))
        call = _completed(call, pages, engine, use_cache)
        self.ran = engine.numbers
        recording.note(f"the captured model runs: {engine.numbers}", logging.DEBUG)
        if use_cache:
            logits = engine.run(call.tokens, call.positions, call.mask, pages, keep=call.keep)
            cache = attach(pages, cache)
        else:
            logits = _run_uncached(engine, call)
        fields = {"logits": logits, engine.graph.cache_key: cache}
        if (labels := inputs.get("labels")) is not None:
            fields["loss"] = model.loss_function(logits=logits, labels=labels, vocab_size=config.vocab_size)
        output = engine.graph.output_class(**fields)
        as_dict = config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
        return output if as_dict else output.to_tuple()

    def _engine(self, model: Any, is_step: bool) -> Engine:
        captured, checked = self._captured, _checked.get()
        if not (captured and checked and captured in checked and captured.structure.has_no_new_hook()):
            if captured is None or not self._is_current(model, captured, is_step):
                self._captured = captured = None  # Frees the packed weights first.
                self._captured = captured = self._capture(model)
            if checked is not None:
                checked.add(captured)
        if captured.engine is None:
            raise CannotCapture(captured.refusal)
        return captured.engine

    def _is_current(self, model: Any, captured: _Captured, is_step: bool) -> bool:
        if not captured.structure.is_unchanged(model):
            return False
        if is_step and sample_of(captured.rounded.values()) == captured.sample:
            return True
        captured.sample = sample_of(captured.rounded.values())
        return not self._values.changed(captured.rounded.items())

    def _capture(self, model: Any) -> _Captured:
        plan, engine, refusal = self._plan, None, ""
        rounded = _rounded_weights(model, plan)
        if model.dtype == torch.float32 and (changed := self._values.changed(rounded.items())):
            self._warn(
                f"the model runs in float32 and not in int8, because the weight of {changed[0]} has changed"
            )
            plan = dataclasses.replace(plan, formats={})
        try:
            engine = capture(model, plan)
        except CannotCapture as reason:
            refusal = str(reason)
        rounded = rounded if engine and plan.formats else {}
        return _Captured(Structure(model, _ATTRIBUTE), engine, refusal, rounded, sample_of(rounded.values()))


def _check_setting(model: Any, inputs: dict[str, Any]) -> None:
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
        if value is not None and value is not False and name not in _TAKEN:
            raise CannotCapture(f"the call has {name}")


def _call_of(inputs: dict[str, Any]) -> _Call:
    """Anything unusual is left to the model's own code, which gives the usual errors."""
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
    return _Call(*arrays, keep)  # type: ignore[call-arg]


def _completed(call: _Call, pages: PagedCache, engine: Engine, use_cache: bool) -> _Call:
    """With positions for every sequence, and a mask of only the new tokens."""
    (batch, count), past, mask = call.tokens.shape, pages.tokens, call.mask
    positions = np.arange(past, past + count)[None] if call.positions is None else call.positions
    if positions.shape not in ((1, count), (batch, count)) or not engine.accepts(call.tokens, positions):
        raise CannotCapture("its tokens or positions are out of range")
    if mask is None and not use_cache and (np.diff(positions) != 1).any():
        raise CannotCapture("its sequences are packed")
    if mask is not None:
        if mask.shape != (batch, past + count):
            raise CannotCapture("its attention mask does not cover the cached and the new tokens")
        if not mask.all() and not np.array_equal(mask[:, :past], pages.mask[:, :past]):
            raise ValueError("the attention mask of tokens that are already in the cache must not change")
        mask = mask[:, past:]
    return _Call(
        call.tokens, positions if len(positions) == batch else positions.repeat(batch, 0), mask, call.keep
    )


def _run_uncached(engine: Engine, call: _Call) -> Tensor:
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
