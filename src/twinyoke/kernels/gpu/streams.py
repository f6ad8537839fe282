"""Run independent launches side by side, without the host waiting for any."""

import itertools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

import torch

SIDE_STREAMS = 3

Job: TypeAlias = list[Callable[[], None]]
"""Launches that must run in this order."""


class _Sides(threading.local):
    """Each thread has its own side streams: one that is in a graph capture is closed to other threads."""

    def __init__(self) -> None:
        self.by_device: dict[torch.device, list[torch.cuda.Stream]] = {}


_sides = _Sides()


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, whichever its arguments are on."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def side_by_side(device: torch.device, jobs: Sequence[Job]) -> None:
    """Each job starts after the work already on the current stream, and ends before any later work on it.

    Jobs must allocate nothing. What they use belongs to the current stream, so it is safe to free on return.
    """
    if len(jobs) == 1 or device.type != "cuda":
        for launch in itertools.chain(*jobs):
            launch()
        return
    if device not in _sides.by_device:
        _sides.by_device[device] = [torch.cuda.Stream(device) for _ in range(SIDE_STREAMS)]
    main, sides = torch.cuda.current_stream(device), _sides.by_device[device][: len(jobs) - 1]
    fork = main.record_event()
    for side in sides:
        side.wait_event(fork)
    try:
        for stream, job in zip(itertools.cycle([main, *sides]), jobs):
            torch.cuda.set_stream(stream)
            for launch in job:
                launch()
    finally:
        torch.cuda.set_stream(main)
        for side in sides:
            main.wait_stream(side)
