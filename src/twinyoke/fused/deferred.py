"""Tensors whose values have not been computed yet."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .nodes import Node, Shape


class _DeadEnd(torch.autograd.Function):
    """Raises on backward. Only a custom autograd function can send a gradient to a deferred tensor."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, made: list[Tensor]) -> Tensor:
        return made[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(
            "a custom autograd function took a fused result unnoticed: call it outside the fused function"
        )


class Deferred(Tensor):
    """A tensor with a shape, a type and a device, but no data yet.

    Its value is the expression `node`, or for a view, `finish` applied to the value of `source`.
    Once computed, every torch function is forwarded to `result`.
    """

    node: Node | None = None
    source: Deferred | None = None
    finish: Callable[[Tensor], Tensor]
    is_transpose = False
    is_view = False
    keeps_order = False
    """Whether it is a view with its elements in the order of its source's."""
    hides_gradient = False
    """Whether it needs a gradient, which a custom autograd function could not pass on."""
    result: Tensor | None = None
    compute: Callable[[Sequence[Deferred]], None]
    place: torch.device
    strides: Shape
    """Those that eager torch would give it."""

    @staticmethod
    def like(
        shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device, requires_grad: bool
    ) -> Deferred:
        made = Tensor._make_wrapper_subclass(Deferred, shape, strides, dtype=dtype, device=device)
        if requires_grad:
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            made = _DeadEnd.apply(anchor, [made])  # type: ignore[no-untyped-call]
        made.place, made.strides, made.hides_gradient = device, strides, requires_grad
        return made

    def value(self) -> Tensor:
        if self.result is None:
            self.compute([self])
        assert self.result is not None
        return self.result

    def become_plain(self) -> None:
        """Become an ordinary tensor, to outlive the fused call. torch refuses while C++ holds a reference."""
        with contextlib.suppress(RuntimeError), torch._C.DisableTorchFunction():
            torch.utils.swap_tensors(self, torch.ops.aten.alias(self.value()))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Deferred, Deferred.value, (args, kwargs or {}))
        return function(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]
