"""Find and replace the tensors in a call's arguments.

This runs for every op that is not fused, so the usual containers skip torch's slower pytree functions.
"""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .deferred import Deferred

_ATOMS = {int, float, bool, str, slice, type(None), type(Ellipsis)}


def tensors_in(tree: Any) -> list[Tensor]:
    kind = type(tree)
    if kind in _ATOMS:
        return []
    if kind in (tuple, list, dict):
        return [x for item in (tree.values() if kind is dict else tree) for x in tensors_in(item)]
    return [tree] if isinstance(tree, Tensor) else [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def with_values(tree: Any) -> Any:
    """`tree`, with each deferred tensor's value in its place."""
    kind = type(tree)
    if kind is Deferred:
        return tree.value()
    if kind in _ATOMS or isinstance(tree, Tensor):
        return tree
    if kind in (tuple, list):
        return kind(map(with_values, tree))
    if kind is dict:
        return {key: with_values(item) for key, item in tree.items()}
    return tree_map_only(Deferred, Deferred.value, tree)
