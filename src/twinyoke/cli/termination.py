"""Make SIGTERM and SIGHUP unwind a command as Ctrl-C does, so that it removes its temporary files."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from .exits import causes_of


class Terminated(KeyboardInterrupt):
    """A KeyboardInterrupt, because libraries let that pass and clean up after it."""


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Once the block has unwound, the signal ends the process, as whoever sent it expects."""
    received: list[int] = []

    def unwind(number: int, frame: FrameType | None) -> None:
        received.append(number)
        # `timeout` sends its signal twice, and the second must not cut the cleaning up short.
        if not any(isinstance(cause, Terminated) for cause in causes_of(sys.exception())):
            raise Terminated

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if is_main and hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]  # Not under nohup.
    try:
        for number in numbers:
            signal.signal(number, unwind)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
            sys.exit(128 + received[0])  # A container's first process is not ended by its own signal.
