"""The methods that a converted model has in place of its class's own."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationMixin

from twinyoke.headplan.plan import ModelPlan

from .. import saving, subclassing
from ..cache import whole_or_not_at_all
from ..families import family_of
from ..mapped import unread
from . import calls, encoder_calls, experts, mixers
from .dispatch import ATTRIBUTE, Dispatcher, captured_part, dispatcher_of, generating
from .graph import CannotCapture


def install(model: Any, plan: ModelPlan) -> None:
    part = captured_part(model)
    if family_of(model.config).takes != "text":
        subclassing.install(model, saving.members)
        return
    if issubclass(type(model), GenerationMixin):
        subclassing.install(model, _of_language_model)
    elif part is model:
        subclassing.install(model, _of_bare_model)
    else:
        subclassing.install(model, _of_model_with_head)
        subclassing.install(part, _of_base_model)
    for module in part.modules():
        if experts.is_experts(module) or mixers.is_mixer(module):
            subclassing.install(module, mixers.members if mixers.is_mixer(module) else experts.members)
    vars(part)[ATTRIBUTE] = Dispatcher.of(part, plan)


def remove(model: Any) -> None:
    part = captured_part(model)
    for module in (model, part, *(x for x in part.modules() if experts.is_experts(x) or mixers.is_mixer(x))):
        subclassing.remove(module)
    vars(part).pop(ATTRIBUTE, None)


def _of_language_model(stock: Any) -> dict[str, Any]:
    @functools.wraps(stock.generate)
    def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
        with generating():
            return stock.generate(model, *args, **kwargs)

    return saving.members(stock) | _captured_members(stock, calls.run) | {"generate": generate}


def _of_base_model(stock: Any) -> dict[str, Any]:
    return _captured_members(stock, encoder_calls.run)


def _of_bare_model(stock: Any) -> dict[str, Any]:
    return saving.members(stock) | _of_base_model(stock)


def _of_model_with_head(stock: Any) -> dict[str, Any]:
    @functools.wraps(stock.forward)
    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return stock.forward(model, *args, **kwargs)
        token = encoder_calls.reading.set(encoder_calls.reading_of(model))
        try:
            return stock.forward(model, *args, **kwargs)
        finally:
            encoder_calls.reading.reset(token)

    return saving.members(stock) | {"forward": forward}


def _captured_members(stock: Any, run: Callable[[Dispatcher, Any, dict[str, Any]], Any]) -> dict[str, Any]:
    signature = inspect.signature(stock.forward)
    names = list(signature.parameters)[1:]

    @functools.wraps(stock.forward)
    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            _prepare_to_compile(model)
            return stock.forward(model, *args, **kwargs)
        if (
            (dispatcher := dispatcher_of(model))
            and len(args) <= len(names)
            and not kwargs.keys() & names[: len(args)]
        ):
            try:
                return run(dispatcher, model, dict(zip(names, args, strict=False), **kwargs))
            except CannotCapture as reason:
                dispatcher.decline(str(reason))
        with whole_or_not_at_all((*args, *kwargs.values())):
            return stock.forward(model, *args, **kwargs)

    def apply(model: Any, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Serves `to`, `float`, `cuda` and the like."""
        probe = torch.empty(1, 1, dtype=torch.float32, device="cpu")
        if convert(probe) is probe and not probe.is_shared():
            return _reading_nothing(stock._apply)(model, convert, *args, **kwargs)
        if dispatcher := dispatcher_of(model):
            dispatcher.drop_engine()  # It would keep the old weights alive.
        return stock._apply(model, convert, *args, **kwargs)

    # transformers asks for it at every step, and working it out takes 2% of a small model's step.
    forward.__signature__ = signature  # type: ignore[attr-defined]
    return {
        "forward": forward,
        "_apply": apply,
        **{name: property(_reading_nothing(getattr(stock, name).fget)) for name in ("device", "dtype")},
        **{name: _reading_nothing(getattr(stock, name)) for name in ("num_parameters", "requires_grad_")},
    }


def _reading_nothing(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that goes through the parameters, but needs none of their values."""

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return method(*args, **kwargs)
        with unread():
            return method(*args, **kwargs)

    return wrapped


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _prepare_to_compile(model: Any) -> None:
    """The compiler runs this once, and does not trace it."""
    list(model.parameters())  # Reads those that are still mapped.
    if dispatcher := dispatcher_of(model):
        dispatcher.decline("it is being compiled")
