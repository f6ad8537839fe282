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


def stock_class(module: object) -> Any:
    return vars(type(module)).get("twinyoke_origin", (type(module),))[0]


def subclass_of(instance: Any, members: Members) -> Any:
    return _subclass(stock_class(instance), members)


def install(module: nn.Module, members: Members) -> None:
    _become(module, subclass_of(module, members))


def remove(module: nn.Module) -> None:
    _become(module, stock_class(module))


def _bound_forwards(module: nn.Module) -> list[str]:
    """The attributes that hold its class's `forward`. accelerate's hooks call it from there."""
    own = type(module).forward
    return [
        name
        for name in ("forward", "_old_forward")
        if getattr(vars(module).get(name), "__func__", None) is own
    ]


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether its `forward` was replaced by code that would not notice a new class."""
    return "forward" in vars(module) and not _bound_forwards(module)


def _become(module: nn.Module, kind: type[nn.Module]) -> None:
    names = _bound_forwards(module)
    module.__class__ = kind
    vars(module).update(dict.fromkeys(names, kind.forward.__get__(module)))
