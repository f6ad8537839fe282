"""How a rule is listed, and what rules share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..nodes import BadOperands, Node, cast, working

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[Any, Callable[..., Any]] = {}
IN_PLACE: set[Any] = set()
ALIASING: set[Callable[..., Any]] = set()
"""Rules whose torch function returns the operand itself, not a copy, when there is nothing to do."""
NEEDS_DEVICE: set[Callable[..., Any]] = set()
"""Rules that take their operands' device as an extra first argument."""


class Squeezed(NamedTuple):
    node: Node
    dim: int


class Extreme(NamedTuple):
    """The result of max or min along the row, whose indices no kernel finds."""

    values: Node | Squeezed


def rule(*names: str, spaces: Sequence[Any] = (torch, Tensor, F, torch.special)) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for name in names or [function.__name__.lstrip("_")]:
            in_place = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
            for space in spaces:
                if hasattr(space, name):
                    RULES[getattr(space, name)] = function
                if hasattr(space, in_place):
                    RULES[getattr(space, in_place)] = function
                    IN_PLACE.add(getattr(space, in_place))
        return function

    return register


def real(x: Node) -> Node:
    if not x.dtype.is_floating_point:
        raise BadOperands(f"it is fused only for floats, not {x.dtype}")
    return cast(x, working(x.dtype))


def in_working_type(formula: Callable[..., Node]) -> Callable[..., Node]:
    """Make a rule of a formula for floats: widen `input` as torch does, and round the result back."""

    def widened(input: Node, *args: Any, **options: Any) -> Node:
        return cast(formula(real(input), *args, **options), input.dtype)

    return widened


def quotient_type(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()
