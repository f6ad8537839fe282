"""Give a module other methods by changing its class. On the instance they would make a reference cycle."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import nn

Members: TypeAlias = Callable[[Any], dict[str, Any]]
"""A module-level function that gives the subclass's methods for a stock class."""


def _reduce(module: Any, protocol: Any) -> Any:
    return _blank, type(module).twinyoke_origin, module.__getstate__()


def _blank(stock: Any, members: Members) -> nn.Module:
    return object.__new__(_subclass(stock, members))


@functools.cache
def _subclass(stock: Any, members: Members) -> type[nn.Module]:
    """It keeps the class's name, by which transformers finds blocks and saves models."""
    common = {"twinyoke_origin": (stock, members), "__module__": stock.__module__, "__reduce_ex__": _reduce}
    return type(stock.__name__, (stock,), members(stock) | common)


def stock_class(module: nn.Module) -> Any:
    return vars(type(module)).get("twinyoke_origin", (type(module),))[0]


def install(module: nn.Module, members: Members) -> None:
    module.__class__ = _subclass(stock_class(module), members)


def remove(module: nn.Module) -> None:
    module.__class__ = stock_class(module)
