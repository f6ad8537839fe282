"""The methods that a converted language model has in place of its class's own."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from twinyoke.headplan.plan import ModelPlan

from .. import saving, subclassing
from ..cache import whole_or_not_at_all
from ..mapped import unread
from .dispatch import ATTRIBUTE, Dispatcher, dispatcher_of, generating
from .graph import CannotCapture


def install(model: Any, plan: ModelPlan) -> None:
    subclassing.install(model, _members)
    vars(model)[ATTRIBUTE] = Dispatcher.of(model, plan)


def remove(model: Any) -> None:
    subclassing.remove(model)
    vars(model).pop(ATTRIBUTE, None)


def _members(stock: Any) -> dict[str, Any]:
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
                return dispatcher.run(model, dict(zip(names, args, strict=False), **kwargs))
            except CannotCapture as reason:
                dispatcher.decline(str(reason))
        with whole_or_not_at_all((*args, *kwargs.values())):
            return stock.forward(model, *args, **kwargs)

    @functools.wraps(stock.generate)
    def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
        with generating():
            return stock.generate(model, *args, **kwargs)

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
        **saving.members(stock),
        "forward": forward,
        "generate": generate,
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
