"""Notice that a model is no longer the one that was captured.

Exact weights are read where they lie, so only their addresses and shapes matter. Int8 weights are copies, so
their values do. torch's version counter misses writes through `.data` and NumPy, so those take a checksum.
A `Structure` must be used inside `mapped.unread`.
"""

import ctypes
import itertools
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from twinyoke.kernels.cpu.target import host_target

from ..mapped import Source, digest_of, parameters_of, source_of, stored
from ..wrappers import text_config
from . import experts

_CHANGING = {"_parameters", "rope_deltas"}
"""Attributes that are left out: parameters are compared apart, and the other is set by every `generate`."""
_SAMPLE_BYTES = 64


class Structure:
    """A model's modules, their attributes, hooks and code, its config, and where its tensors lie."""

    def __init__(self, model: Any, ignored: str) -> None:
        # The root is left out, and its attribute `ignored` holds this object: either would make a cycle.
        self._modules, self._ignored = list(model.modules())[1:], ignored
        self._root, self._config = _snapshot(self._attributes(model)), _settings(model)
        self._snapshots = [_snapshot(vars(module)) for module in self._modules]
        self._classes = list({base for module in model.modules() for base in type(module).__mro__})
        self._namespace = vars(sys.modules[type(model).__module__])
        self._tensors = list(itertools.chain(model.parameters(), model.buffers()))
        self._files = {file for source in map(source_of, self._tensors) if source for file in source.files}
        self._state, self._hooks_ever = self._current(model), RemovableHandle.next_id

    def _attributes(self, model: Any) -> dict[str, Any]:
        return {name: value for name, value in vars(model).items() if name != self._ignored}

    def _current(self, model: Any) -> list[Any]:
        layouts = [list(map(fact, self._tensors)) for fact in (Tensor.data_ptr, Tensor.size, Tensor.stride)]
        identities = [id(x) for module in (model, *self._modules) for x in parameters_of(module).values()]
        code = (
            [vars(kind).get("forward") for kind in self._classes],
            list(filter(callable, self._namespace.values())),
        )
        has_global_hook = bool(nn.modules.module._has_any_global_hook())
        return [layouts, identities, list(map(type, self._modules)), code, has_global_hook]

    def has_no_new_hook(self) -> bool:
        """The check between the steps of one `generate`, which has no time for more."""
        return RemovableHandle.next_id == self._hooks_ever

    def is_unchanged(self, model: Any) -> bool:
        self._hooks_ever = RemovableHandle.next_id
        try:
            is_same = (
                self._current(model) == self._state
                and all(
                    x.items() <= vars(module).items() and len(vars(module)) == count
                    for module, (x, count) in zip(self._modules, self._snapshots, strict=True)
                )
                and (_snapshot(self._attributes(model)), _settings(model)) == (self._root, self._config)
            )
        except (RuntimeError, ValueError):  # An array was replaced, and arrays compare element by element.
            return False
        for file in self._files if is_same else ():
            file.check()
        return is_same


def _snapshot(attributes: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """With their count. Containers are copied, since hooks and an adapter's settings change in place."""
    kept = ((name, value) for name, value in attributes.items() if name not in _CHANGING)
    return {name: x.copy() if isinstance(x, dict | list) else x for name, x in kept}, len(attributes)


def _settings(model: Any) -> list[dict[str, Any]]:
    return [dict(vars(config)) for config in (model.config, text_config(model.config))]


def matrices_of(model: Any) -> dict[str, Tensor]:
    """Every weight that may be part of an int8 product, by its module's name."""
    weights = {}
    for name, module in model.named_modules():
        parameters = parameters_of(module)
        if getattr(parameters.get("weight"), "ndim", 0) == 2:
            weights[name] = parameters["weight"]
        elif experts.is_experts(module):
            weights |= {f"{name}.{key}": parameters[key] for key in experts.WEIGHTS}
    return {name: x for name, x in weights.items() if type(x) in (Tensor, nn.Parameter) and not x.is_meta}


class Values:
    """The values that a model's matrices had. Those that are still mapped cost nothing to check."""

    def __init__(self, model: Any) -> None:
        self._expected: dict[str, Source | int] = {}
        self._remember(model)

    def _remember(self, model: Any) -> None:
        """A model that is elsewhere is taken as it is when it first comes to the CPU."""
        weights = matrices_of(model)
        if not self._expected and host_target() and all(weight.is_cpu for weight in weights.values()):
            self._expected = {name: source_of(x) or _digest(x) for name, x in weights.items()}

    def __getstate__(self) -> dict[str, Any]:
        digests = {name: x.digest() if isinstance(x, Source) else x for name, x in self._expected.items()}
        return {"_expected": digests}

    def first_change(self, model: Any) -> str | None:
        """The name of a module whose weight is new, gone or different."""
        self._remember(model)
        weights = matrices_of(model) if self._expected else {}
        names = dict.fromkeys([*self._expected, *weights])
        return next((name for name in names if not _holds(self._expected.get(name), weights.get(name))), None)


def _holds(expected: Source | int | None, weight: Tensor | None) -> bool:
    if expected is None or weight is None:
        return False
    if isinstance(expected, Source):
        return source_of(weight) is expected or _digest(weight) == expected.digest()
    return _digest(weight) == expected


def _digest(weight: Tensor) -> int:
    return digest_of(stored(weight).to("cpu", torch.float32).contiguous())


def sample_of(weights: Iterable[Tensor]) -> list[Any]:
    """A quick sign of change, for single tokens: each weight's version, and a few of its bytes."""
    sample: list[Any] = []
    for weight in weights:
        if source_of(weight) is None:
            size = min(_SAMPLE_BYTES, weight.nbytes)
            places = (0, (weight.nbytes - size) // 2, weight.nbytes - size) if weight.is_contiguous() else ()
            sample += [ctypes.string_at(weight.data_ptr() + place, size) for place in places]
            sample.append(0 if weight.is_inference() else weight._version)
    return sample
