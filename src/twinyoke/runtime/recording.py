"""What ran where, why, and when."""

import functools
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from twinyoke.planning.program import Program
from twinyoke.planning.simulator import Slot, simulate

from .trace import Timeline, write_trace

log = logging.getLogger("twinyoke")


@dataclass(frozen=True)
class Run:
    work: str
    plan: str
    _program: Program = field(repr=False)
    _slots: list[Slot] = field(repr=False)
    _start: float = field(repr=False)
    seconds: float

    @property
    def predicted_seconds(self) -> float:
        return simulate(self._program).seconds

    @property
    def steps(self) -> dict[str, int]:
        """How many ran on each engine and link."""
        return dict(Counter(str(self._program.steps[slot.step].lane) for slot in self._slots))


@dataclass
class Recording:
    runs: list[Run] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _progress: Callable[[str, float], None] | None = field(default=None, repr=False)
    _start: float = field(default_factory=time.perf_counter, repr=False)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Chrome's trace format, which Perfetto opens: a track for each unit, predicted beside measured."""
        timelines = []
        for run in self.runs:
            title, program = f"{run.work}: {run.plan}", run._program
            timelines += [
                Timeline("measured", title, program, run._slots, -self._start),
                Timeline("predicted", title, program, simulate(program).slots, run._start - self._start),
            ]
        write_trace(Path(path), timelines)


current: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextmanager
def record(progress: Callable[[str, float], None] | None = None) -> Iterator[Recording]:
    """Collect what this thread's `twinyoke.linalg` calls, pipelines and converted models do.

    `progress` gets the work's name and the share done. Any thread may call it, one at a time.
    """
    recording = Recording(_progress=progress)
    token = current.set(recording)
    try:
        yield recording
    finally:
        current.reset(token)


def note(message: str, level: int = logging.INFO) -> None:
    """Tell the log, and the recording if there is one."""
    log.log(level, "twinyoke: %s", message)
    if (recording := current.get()) and message not in recording.notes:
        recording.notes.append(message)


def observe(
    work: object, plan: object, program: Program, run: Callable[[Callable[[float], None] | None], list[Slot]]
) -> None:
    """Call `run` with a function to tell its progress to, and add it to the recording if there is one."""
    log.debug("twinyoke: %s: %s", work, plan)
    if (recording := current.get()) is None:
        run(None)
        return
    progress = recording._progress and functools.partial(recording._progress, str(work))
    if progress:
        progress(0.0)
    start = time.perf_counter()
    slots = run(progress)
    recording.runs.append(Run(str(work), str(plan), program, slots, start, time.perf_counter() - start))
    if progress:
        progress(1.0)
