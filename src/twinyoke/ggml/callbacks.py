"""Python functions that C calls. ctypes drops an exception there and returns garbage, so none may get out."""

import _thread
import ctypes
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from twinyoke.files import STOP_SIGNALS

_RETRY_SECONDS = 0.02


def guarded(function: Callable[..., Any], on_error: Callable[[BaseException], Any]) -> Callable[..., Any]:
    def _called_from_c(*values: Any) -> Any:
        try:
            return function(*values)
        except BaseException as error:
            return on_error(error)

    return _called_from_c


def address_of(callback: Any) -> int:
    return ctypes.cast(callback, ctypes.c_void_p).value or 0


class _DeferredHandler:
    """A signal's handler, made to wait until C has returned, as it would if there were no callbacks.

    Python runs a pending handler on entering a callback, before any `try`. Ctrl-C would skip an op.
    """

    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self._handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        caller = frame
        while caller and caller.f_code.co_name != "_called_from_c":
            caller = caller.f_back
        if caller:
            timer = threading.Timer(_RETRY_SECONDS, _thread.interrupt_main, [number])
            timer.daemon = True
            timer.start()
        else:
            self._handler(number, frame)


def hold_signals() -> None:
    """Defer the signal handlers. Call it often, since notebooks set theirs anew for each cell."""
    if threading.current_thread() is threading.main_thread():
        for number in (*STOP_SIGNALS, getattr(signal, "SIGALRM", signal.SIGINT)):
            if callable(handler := signal.getsignal(number)) and not isinstance(handler, _DeferredHandler):
                signal.signal(number, _DeferredHandler(handler))
