"""Keep a converted model's engine up to date, and tell the user what ran, or why it did not."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from twinyoke.headplan.plan import ModelPlan
from twinyoke.runtime import recording

from ..families import layers_of
from ..mapped import unread
from .base import BaseEngine
from .capture import capture
from .graph import CannotCapture
from .guard import Structure, Values, matrices_of, sample_of
from .products import Packed

ATTRIBUTE = "twinyoke_dispatcher"
_known_current: ContextVar[set[_Captured] | None] = ContextVar("known_current", default=None)
"""Within `generate`: the captures whose models it has already found unchanged."""


@contextmanager
def generating() -> Iterator[None]:
    token = _known_current.set(set())
    try:
        yield
    finally:
        _known_current.reset(token)


def captured_part(model: Any) -> Any:
    """A language model, or any other's base model. A plan's number formats go by the names within this."""
    return model if isinstance(model, GenerationMixin) else model.base_model


def dispatcher_of(model: Any) -> Dispatcher | None:
    dispatcher: Dispatcher | None = vars(model).get(ATTRIBUTE)
    return dispatcher


def numbers_that_ran(model: Any) -> str:
    """In words, for the model's last call."""
    dispatcher = dispatcher_of(captured_part(model))
    return (
        dispatcher.ran
        if dispatcher and dispatcher.ran
        else f"all in {str(model.dtype).removeprefix('torch.')}"
    )


@dataclasses.dataclass(eq=False)
class _Captured:
    structure: Structure
    engine: BaseEngine | None
    refusal: str
    """Why there is no engine."""
    watched: list[Tensor]
    """The weights that the engine may have copied."""
    sample: list[Any]


class Dispatcher:
    def __init__(self, plan: ModelPlan, values: Values | None) -> None:
        self._plan, self._values = plan, values
        self._captured: _Captured | None = None
        self._packed: Packed = {}
        self._told: set[str] = set()
        self.ran = ""
        """The numbers of the last call, if it was captured."""

    @staticmethod
    def of(model: Any, plan: ModelPlan) -> Dispatcher:
        return Dispatcher(plan, Values(model) if plan.formats else None)

    def __reduce__(self) -> Any:
        """A copy of the model has its own tensors, so it is captured anew."""
        return Dispatcher, (self._plan, self._values)

    def drop_engine(self) -> None:
        self._captured, self._packed = None, {}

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

    def plan_that_holds(self, model: Any) -> ModelPlan:
        """Without its number formats if the weights are no longer those that they were chosen for."""
        if not (self._values and (name := self._values.first_change(model))):
            return self._plan
        self._warn(f"the model runs in float32 and not in int8, because the weight of {name} has changed")
        self._packed = {}
        return dataclasses.replace(self._plan, formats={}, smoothing={})

    @property
    def has_formats(self) -> bool:
        return bool(self._plan.formats)

    def announce(self, engine: BaseEngine) -> None:
        self.ran = engine.numbers
        recording.note(f"the captured model runs: {engine.numbers}", logging.DEBUG)

    def engine(self, model: Any, is_brief: bool) -> BaseEngine:
        """For a call that `is_brief`, the weights are only sampled for changes: reading them all would take
        longer."""
        captured, known = self._captured, _known_current.get()
        if not (captured and known and captured in known and captured.structure.has_no_new_hook()):
            with unread():
                if captured is None or not self._is_current(model, captured, is_brief):
                    self._captured = captured = None
                    self._captured = captured = self._capture(model)
            if known is not None:
                known.add(captured)
        if captured.engine is None:
            raise CannotCapture(captured.refusal)
        return captured.engine

    def _is_current(self, model: Any, captured: _Captured, is_brief: bool) -> bool:
        if not captured.structure.is_unchanged(model):
            return False
        before, captured.sample = captured.sample, sample_of(captured.watched)
        if not captured.watched or (is_brief and captured.sample == before):
            return True
        return self.plan_that_holds(model) is self._plan

    def _capture(self, model: Any) -> _Captured:
        engine, refusal = None, ""
        try:
            plans = [getattr(layer.attention, "twinyoke", None) for layer in layers_of(model)]
            if len(plans) != len(self._plan.layers) or any(
                x is None or x.whole is not self._plan for x in plans
            ):
                raise CannotCapture("its layers are not those that the plan was applied to")
            is_plain = model.dtype == torch.float32 and model.device.type == "cpu"
            engine = capture(model, self.plan_that_holds(model) if is_plain else self._plan, self._packed)
        except CannotCapture as reason:
            refusal = str(reason)
        watched = list(matrices_of(model).values()) if engine and engine.plan.formats else []
        return _Captured(Structure(model, ATTRIBUTE), engine, refusal, watched, sample_of(watched))
