"""Where `loader.c` enters Python, in a program such as llama-bench."""

import os
import signal
import sys

from .backend import Backend
from .bindings import Ggml
from .registration import open_runner


def start(library: bytes) -> int:
    """The backend's registry, or 0 to refuse. `library` is the file of the ggml that asks."""
    # Importing `signal` installs Python's Ctrl-C handler. Give a C program its default action back.
    if not sys.orig_argv and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    names = ("DEVICE", "ONLY", "EXCEPT", "PLAN")
    device, only, exclude, plan = (os.environ.get(f"TWINYOKE_GGML_{name}") or None for name in names)
    try:
        runner = open_runner(device or "host", only, exclude, Ggml(os.fsdecode(library)), plan)
        backend = Backend(runner, _stop)
    except (ValueError, OSError) as error:
        print(f"twinyoke: the backend is not loaded: {error}", file=sys.stderr, flush=True)
        return 0
    message = f"twinyoke: device {backend.description}; `twinyoke ggml report` shows what runs where, and why"
    print(message, file=sys.stderr, flush=True)
    if runner.plan:
        print(f"twinyoke: {runner.plan.description}", file=sys.stderr, flush=True)
    return backend.registry


def _stop() -> None:
    """Exit, as ggml's backends do when a copy fails. The program would otherwise sample from NaN."""
    os._exit(1)
