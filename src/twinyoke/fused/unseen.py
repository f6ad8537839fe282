"""Catch the ops that torch does not report to a trace, such as `set_` and those in TorchScript or C++.

They all pass through the dispatcher, where a dispatch mode sees them. The mode is lifted while the trace
handles a call, so ordinary ops never pay for it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Prepare = Callable[[Any, Any, dict[str, Any]], tuple[Any, dict[str, Any]]]
"""Takes an op, its arguments and its keywords, and returns the arguments and keywords to run it with."""


class _Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, prepare: Prepare) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.prepare = prepare
        self.keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            # The dispatcher has switched autograd off by now. `prepare` needs it as it was at the start.
            with torch._C._ForceDispatchKeyGuard(*self.keys):
                args, kwargs = self.prepare(func, args, kwargs or {})
            return func(*args, **kwargs)


@contextlib.contextmanager
def watching(prepare: Prepare) -> Iterator[None]:
    """The mode is pushed directly, because entering it would set flags that all threads share."""
    torch._C._push_on_torch_dispatch_stack(_Watcher(prepare))
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def unwatched(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` with the watcher lifted, unless another dispatch mode has been entered since."""
    count = torch._C._len_torch_dispatch_stack()
    if not count or not isinstance(torch._C._get_dispatch_stack_at(count - 1), _Watcher):
        return function(*args)
    watcher = torch._C._pop_torch_dispatch_stack(None)
    try:
        return function(*args)
    finally:
        torch._C._push_on_torch_dispatch_stack(watcher)
