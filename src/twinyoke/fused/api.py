"""`fuse`"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, cast, overload

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from . import running
from .deferred import Deferred
from .explanation import Explanation, explain_launch
from .lowering import Launch
from .tracing import OpaqueGradient, Trace, is_tracing

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)


class FusionWarning(UserWarning):
    """An op runs in torch."""


class FusionError(RuntimeError):
    """An op would run in torch, and `strict` is set."""


class Fused(Protocol[Parameters, Result]):
    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...

    def explain(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Explanation: ...


@overload
def fuse(function: Callable[Parameters, Result], *, strict: bool = False) -> Fused[Parameters, Result]: ...


@overload
def fuse(*, strict: bool = False) -> Callable[[Callable[Parameters, Result]], Fused[Parameters, Result]]: ...


def fuse(function: Any = None, *, strict: bool = False) -> Any:
    """Run a torch function's matrix products and the vector work around them as one kernel.

    What cannot be fused runs in torch with a `FusionWarning` that names the op, or raises `FusionError` if
    `strict`. The result's `explain(*args)` says how a call would run. docs/fused.md lists the ops.
    """
    if function is None:
        return functools.partial(fuse, strict=strict)
    if not callable(function):
        raise TypeError(f"fuse takes a function, not {type(function).__name__}")
    title = getattr(function, "__name__", type(function).__name__)

    @functools.wraps(function, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch._C._get_tracing_state() or is_tracing():
            return function(*args, **kwargs)
        refused: dict[str, str] = {}

        def refuse(op: str, reason: str) -> None:
            if strict:
                raise FusionError(f"{title} cannot fuse {op}: {reason}")
            refused.setdefault(op, reason)

        result = call(Trace(running.run, refuse), lambda: function(*args, **kwargs), running.run)
        for reason in dict.fromkeys(refused.values()):
            ops = ", ".join(op for op in refused if refused[op] == reason)
            warnings.warn(f"{title} runs {ops} in torch: {reason}", FusionWarning, stacklevel=2)
        return result

    def explain(*args: Any, **kwargs: Any) -> Explanation:
        launches, refused = launches_of(lambda: function(*args, **kwargs))
        return Explanation(title, tuple(map(explain_launch, launches)), refused)

    cast(Any, fused).explain = explain
    return fused


def launches_of(function: Callable[[], object]) -> tuple[list[Launch], dict[str, str]]:
    """Its kernels, and why each other op runs in torch. Only what such an op needs is computed."""
    launches: list[Launch] = []
    refused: dict[str, str] = {}

    def noting(run: Callable[[Launch], list[Tensor]]) -> Callable[[Launch], list[Tensor]]:
        def note(launch: Launch) -> list[Tensor]:
            launches.append(launch)
            return run(launch)

        return note

    call(Trace(noting(running.run), refused.__setitem__), function, noting(running.empty_results))
    return launches, refused


def call(trace: Trace, function: Callable[[], Any], run_last: Callable[[Launch], list[Tensor]]) -> Any:
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        trace.refuse("every op", "the kernels' gradients do not serve torch.func or forward mode")
        return function()
    try:
        with trace:
            result = function()
    except OpaqueGradient:
        reason = "a custom autograd function takes a fused result"
        if trace.has_changed_a_tensor:
            raise FusionError(f"{reason}, after a tensor was changed in place: move it outside") from None
        trace.refuse("every op", reason)
        return function()
    trace.run = run_last
    trace.finish()
    if isinstance(result, Deferred):
        return result.value()
    return tree_map_only(Deferred, Deferred.value, result)
