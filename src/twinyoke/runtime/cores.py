"""Start a worker on another core than the thread that created it.

After a BLAS call, its threads spin for about 0.1 s. Linux then sees no idle core, and leaves a new thread
beside its parent, where the two share one core and the spinning thread keeps the other.
"""

import contextlib
import ctypes
import os
import sys

WORTH_MOVING = 0.008
"""The least seconds of work for which threads are moved. A moved one may wait milliseconds for its turn."""


def current() -> int | None:
    """The core that this thread is on, where the system tells."""
    return int(ctypes.CDLL(None).sched_getcpu()) if sys.platform == "linux" else None


def leave(core: int | None) -> None:
    """Move this thread off `core`. It is free to go anywhere afterwards."""
    if sys.platform == "linux" and core is not None:
        allowed = os.sched_getaffinity(0)
        with contextlib.suppress(OSError):  # There is no other core, or a sandbox forbids it.
            os.sched_setaffinity(0, allowed - {core})
            os.sched_setaffinity(0, allowed)
