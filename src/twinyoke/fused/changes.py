"""A deferred op reads its operands later than eager torch would. Shield them from in-place changes."""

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
    if name in ("batch_norm", "instance_norm"):
        return bool(kwargs.get("training") or kwargs.get("running_mean") is not None)
    return (
        name.split(".")[0].endswith("_")
        or bool(kwargs.get("inplace"))
        or any(kwargs.get(key) is not None for key in ("out", "max_norm"))
        or (isinstance(function, torch._ops.OpOverload) and function._schema.is_mutable)
    )


def is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested


def copy_operands(roots: Iterable[Node], changing: Sequence[Tensor]) -> None:
    """Give the expressions a copy of each operand that shares memory with a tensor that is about to change.

    Computing them instead would write out whatever a variable still names, such as attention's scores.
    """
    addresses = {x.untyped_storage().data_ptr() for x in changing}
    waiting, seen, copies = list(roots), set(), {}
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        waiting += [*node.args, *filter(None, [node.scores])]
        if isinstance(x := node.value, Tensor) and x.untyped_storage().data_ptr() in addresses:
            if id(x) not in copies:
                once = x[tuple(slice(None if stride else 1) for stride in x.stride())]
                copies[id(x)] = x, once.clone().expand(x.shape)
            node.value = copies[id(x)][1]
