"""Tensors whose values have not been computed yet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .nodes import Node


class Deferred(Tensor):
    """It has a shape, a type and a device. Its value is `node`, or `finish` of its `source`'s value.

    One that outlives its call, in an attribute for instance, has been computed, and passes for its `result`.
    """

    node: Node | None = None
    source: Deferred | None = None
    finish: Callable[[Tensor], Tensor]
    is_transpose = False
    is_view = False
    keeps_order = False
    """Whether it is a view with its elements in the order of its source's."""
    result: Tensor | None = None
    compute: Callable[[Sequence[Deferred]], None]
    place: torch.device

    @staticmethod
    def like(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Deferred:
        made = Tensor._make_wrapper_subclass(Deferred, shape, dtype=dtype, device=device)
        made.place = device
        return made

    def value(self) -> Tensor:
        if self.result is None:
            self.compute([self])
        assert self.result is not None
        return self.result

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Deferred, Deferred.value, (args, kwargs or {}))
        return function(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]
