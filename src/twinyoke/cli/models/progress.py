"""Show a conversion's progress on standard error: a live line on a terminal, and plain lines elsewhere."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.status import Status
from rich.text import Text

from twinyoke.models.progress import Progress

from ..display import open_console

_QUIET_SECONDS = 30
"""Off a terminal, the time between lines within one stage."""


class _ShownProgress(Progress):
    def __init__(self) -> None:
        super().__init__()
        self._console = open_console(stderr=True)
        self.status = Status("", console=self._console)
        self._last_line = time.monotonic()

    def show(self, *, is_new_stage: bool = False, remark: str = "") -> None:
        line = f"{self.title}: {remark}" if remark else self.title
        if (seconds := self.seconds_left) is not None:
            left = f"{seconds / 60:.0f} min" if seconds >= 90 else f"{max(5, round(seconds / 5) * 5)} s"
            line += f" (about {left} left in all)"
        if self._console.is_terminal:
            self.status.update(Text(line))
            self.status.start()
        elif is_new_stage or time.monotonic() > self._last_line + _QUIET_SECONDS:
            self._console.print(f"{line} ...")
            self._last_line = time.monotonic()

    def tell(self, message: str) -> None:
        self._console.print(f"{message}.")


@contextmanager
def shown_progress() -> Iterator[Progress]:
    progress = _ShownProgress()
    try:
        yield progress
    finally:
        progress.status.stop()
