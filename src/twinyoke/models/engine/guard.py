"""Notice that a model is no longer the one that was captured.

Exact weights are read where they lie, so only their addresses matter. Int8 weights are copies, so their
values do. torch's version counter misses writes through `.data` and NumPy, so those take a checksum.
"""

import ctypes
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..mapped import Source, digest_of, source_of, stored

_TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_SAMPLE_BYTES = 64


class Structure:
    """A model's modules, their attributes and hooks, its config, and where its tensors lie."""

    def __init__(self, model: Any, ignored: str) -> None:
        # The root is left out, and its attribute `ignored` holds this object: either would make a reference
        # cycle.
        self._modules, self._ignored = list(model.modules())[1:], ignored
        self._root = _snapshot(self._attributes(model))
        self._config = _snapshot(vars(model.config))
        self._snapshots = [_snapshot(vars(module)) for module in self._modules]
        self._classes = list({base for module in model.modules() for base in type(module).__mro__})
        self._tensors = list(itertools.chain(model.parameters(), model.buffers()))
        self._state, self._hooks_ever = self._current(), RemovableHandle.next_id

    def _attributes(self, model: Any) -> dict[str, Any]:
        return {name: value for name, value in vars(model).items() if name != self._ignored}

    def _current(self) -> tuple[Any, ...]:
        with torch._C.DisableTorchFunction():
            addresses = list(map(Tensor.data_ptr, self._tensors))
        code = [vars(kind).get("forward") for kind in self._classes]
        return addresses, list(map(type, self._modules)), code, bool(nn.modules.module._has_any_global_hook())

    def has_no_new_hook(self) -> bool:
        """The check between the steps of one `generate`, which has no time for more."""
        return RemovableHandle.next_id == self._hooks_ever

    def is_unchanged(self, model: Any) -> bool:
        self._hooks_ever = RemovableHandle.next_id
        try:
            return (
                self._current() == self._state
                and list(map(vars, self._modules)) == self._snapshots
                and (self._attributes(model), vars(model.config)) == (self._root, self._config)
            )
        except RuntimeError:  # A tensor was replaced, and tensors compare element by element.
            return False


def _snapshot(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: dict(value) if name in _TABLES else value for name, value in attributes.items()}


class Values:
    """The values that some weights had. Those that are still mapped cost nothing to check."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        self._expected: dict[str, Source | int] = {
            name: source_of(x) or _digest(x) for name, x in weights.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        return {
            "_expected": {
                name: x.digest() if isinstance(x, Source) else x for name, x in self._expected.items()
            }
        }

    def changed(self, weights: Iterable[tuple[str, Tensor]]) -> list[str]:
        """The names of those that differ now."""
        return [name for name, weight in weights if not self._holds(name, weight)]

    def _holds(self, name: str, weight: Tensor) -> bool:
        expected = self._expected.get(name)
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
