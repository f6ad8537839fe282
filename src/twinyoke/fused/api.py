"""The `fuse` decorator: run a function under a trace, and report what could not be fused."""

import contextlib
import functools
import inspect
import operator
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import torch
from torch import Tensor

from . import running
from .arguments import with_values
from .explanation import Explanation, explain_launch
from .lowering import Launch
from .tracing import OpaqueGradient, Trace, current_trace

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)
Described = TypeVar("Described")


class FusionWarning(UserWarning):
    """An op runs in torch."""


class FusionError(RuntimeError):
    """An op would run in torch, and `strict` is set."""


class FusedFunction(Protocol[Parameters, Result]):
    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...

    def explain(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Explanation: ...


@overload
def fuse(
    function: Callable[Parameters, Result], *, strict: bool = False
) -> FusedFunction[Parameters, Result]: ...


@overload
def fuse(
    *, strict: bool = False
) -> Callable[[Callable[Parameters, Result]], FusedFunction[Parameters, Result]]: ...


def fuse(function: Any = None, *, strict: bool = False) -> Any:
    """Run a torch function's matrix products and the vector work around them as one kernel.

    What cannot be fused runs in torch with a `FusionWarning` that names the op, or raises `FusionError` if
    `strict`. The result's `explain(*args)` says how a call would run. docs/operators/fused.md lists the ops.
    """
    if function is None:
        return functools.partial(fuse, strict=strict)
    if not callable(function):
        raise TypeError(f"fuse takes a function, not {type(function).__name__}")
    return _FusedFunction(function, strict)


class _FusedFunction:
    """A class rather than a closure, so that it binds as a method and is deep-copied with its module."""

    __wrapped__: Any

    def __init__(self, function: Any, strict: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._strict, self._title = strict, getattr(function, "__name__", type(function).__name__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self.__wrapped__
        if torch.compiler.is_compiling() or torch._C._get_tracing_state():
            return function(*args, **kwargs)
        if outer := current_trace():
            refuse, outer.refuse = outer.refuse, self._refuse if self._strict else outer.refuse
            try:
                return function(*args, **kwargs)
            finally:
                outer.refuse = refuse
        refused: dict[str, Any] = {}
        trace = Trace(running.run, self._refuse if self._strict else refused.setdefault)
        result = call(trace, lambda: function(*args, **kwargs))
        for reason in dict.fromkeys(refused.values()):
            ops = ", ".join(op for op in refused if refused[op] == reason)
            warnings.warn(f"{self._title} runs {ops} in torch: {reason}", FusionWarning, stacklevel=2)
        return result

    def _refuse(self, op: str, reason: str) -> None:
        raise FusionError(f"{self._title} cannot fuse {op}: {reason}")

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        kernels, refused = kernels_of(lambda: self.__wrapped__(*args, **kwargs), explain_launch)
        return Explanation(self._title, tuple(kernels), refused)

    def __get__(self, instance: object, owner: type | None = None) -> "_FusedFunction":
        if instance is None or not inspect.isfunction(self.__wrapped__):
            return self
        return _FusedFunction(types.MethodType(self.__wrapped__, instance), self._strict)

    def __reduce__(self) -> Any:
        """After `@fuse`, the function's name refers to this object, so pickle it by that name."""
        if inspect.isfunction(function := self.__wrapped__):
            with contextlib.suppress(KeyError, AttributeError):
                if operator.attrgetter(function.__qualname__)(sys.modules[function.__module__]) is self:
                    return function.__qualname__
        return _FusedFunction, (function, self._strict)


def kernels_of(
    function: Callable[[], object], describe: Callable[[Launch], Described]
) -> tuple[list[Described], dict[str, str]]:
    """Describe each kernel of `function`, and give the reason for each op that runs in torch.

    Kernels whose results the function only returns are described but not run.
    """
    kernels: list[Described] = []
    refused: dict[str, str] = {}

    def noting(run: Callable[[Launch], list[Tensor]], launch: Launch) -> list[Tensor]:
        kernels.append(describe(launch))
        return run(launch)

    trace = Trace(functools.partial(noting, running.run), refused.__setitem__)
    result = _traced(trace, function)
    trace.rehearse(functools.partial(noting, running.empty_results))
    del result
    trace.run = running.run
    trace.release()
    return kernels, refused


def launch_of(function: Callable[[], object]) -> Launch:
    """The launch of a function that fuses into exactly one kernel."""
    (launch,), _ = kernels_of(function, lambda launch: launch)
    return launch


def call(trace: Trace, function: Callable[[], Any]) -> Any:
    result = _traced(trace, function)
    trace.finish()
    result = with_values(result)
    trace.release()
    return result


def _traced(trace: Trace, function: Callable[[], Any]) -> Any:
    if reason := running.why_transformed():
        trace.refuse("every op", reason)
        return function()
    try:
        return trace.follow(function)
    except OpaqueGradient:
        pass
    except Exception:
        # The function may have stored a result before raising, as a hook that stops a model early does.
        # Compute such results, unless the error is torch's own.
        if not trace.has_failed:
            trace.release()
        raise
    reason = "a custom autograd function, TorchScript or torch.func takes a fused result"
    if trace.has_changed_a_tensor:
        raise FusionError(f"{reason}, after a tensor was changed in place: move it outside")
    trace.refuse("every op", reason)
    return function()
