"""A deferred op reads its operands later than eager torch would. Shield them from in-place changes."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .nodes import Node

EXPOSING = {"numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage", "_typed_storage"}
"""After one of these, the memory can be written or freed where torch does not see it."""


def changes_a_tensor(function: Any, name: str, kwargs: dict[str, Any]) -> bool:
    if name.startswith("__"):
        return name.startswith(("__i", "__set")) and name not in ("__int__", "__index__", "__invert__")
    if "batch_norm" in name or "instance_norm" in name:
        # They update running statistics, which neither their names nor their schemas say.
        is_training = kwargs.get("training", kwargs.get("use_input_stats", True))
        return bool(is_training) and kwargs.get("running_mean", True) is not None
    if isinstance(function, torch._ops.OpOverloadPacket):
        return any(schema.is_mutable for schema in function._schemas.values())
    return (
        name.split(".")[0].endswith("_")
        or bool(kwargs.get("inplace"))
        or any(kwargs.get(key) is not None for key in ("out", "max_norm"))
        or (isinstance(function, torch._ops.OpOverload) and function._schema.is_mutable)
    )


def is_plain(x: Tensor) -> bool:
    is_dense = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested
    return is_dense and not torch._C._functorch.is_functorch_wrapped_tensor(x)


class _Alias(torch.autograd.Function):
    """Like a view, but with no reference to its base, which `swap_tensors` would refuse."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


class Aliases:
    """Expressions hold an alias of each operand, since `swap_tensors` gives a tensor other memory unseen.

    A tensor that is used twice has one alias, so that a kernel reads it once.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[int, int, bool], weakref.ref[Tensor]] = {}

    def of(self, x: Tensor) -> Tensor:
        in_graph = x.requires_grad and torch.is_grad_enabled()
        key = id(x), x._cdata, in_graph
        alias = self._known[key]() if key in self._known else None
        if alias is None:
            alias = _Alias.apply(x) if in_graph else x.detach()  # type: ignore[no-untyped-call]
            if x.requires_grad and not in_graph and not x.is_inference():
                alias.requires_grad_()
            vars(alias)["original"] = x  # No other tensor can take its id while the alias lives.
            self._known[key] = weakref.ref(alias)
        return alias

    def forget(self) -> None:
        """A tensor's shape, memory or history is about to change."""
        self._known.clear()


def _addresses(x: Tensor) -> range:
    storage = x.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def copy_operands(roots: Iterable[Node], changing: Sequence[Tensor]) -> None:
    """Give the expressions a copy of each operand that shares memory with a tensor that is about to change.

    Computing them instead would write out whatever a variable still names, such as attention's scores.
    """
    spans = [_addresses(x) for x in changing]

    def is_changing(span: range) -> bool:
        """Two storages can overlap, if both were made from one NumPy array or buffer."""
        return any(span.start < other.stop and other.start < span.stop for other in spans)

    waiting, seen, copies = list(roots), set(), {}
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        waiting += [*node.args, *filter(None, [node.scores])]
        if isinstance(x := node.value, Tensor) and is_changing(_addresses(x)):
            if id(x) not in copies:
                once = x[tuple(slice(None if stride else 1) for stride in x.stride())]
                copies[id(x)] = x, once.clone().expand(x.shape)
            node.value = copies[id(x)][1]
