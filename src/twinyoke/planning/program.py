"""Steps, and the order among them: what the simulator times and the runtime runs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .cost import Work
from .graph import Region, Task
from .machine import DType

HOST = -1
"""A place is this, or the number of an accelerator."""


class Step(NamedTuple):
    kind: Literal["compute", "upload", "download", "free", "join"]
    after: tuple[int, ...]
    """Earlier steps that must have ended."""
    lane: str | None = None
    """The engine or link that it occupies. Without one it takes no time."""
    seconds: float = 0.0
    place: int = HOST
    region: Region | None = None
    task: Task | None = None
    precision: DType | None = None
    """The lower precision to compute the task in, if any."""

    @property
    def name(self) -> str:
        return self.task.op if self.task else self.kind

    @property
    def dispatches(self) -> int:
        """How many calls the step makes from Python. No other step can start during them."""
        return 1 + self.task.work.calls if self.task and self.place == HOST else 1


def predicted_step(name: str, work: Work, lane: str, seconds: float, after: Sequence[int] = ()) -> Step:
    """A step that is only simulated, so that its task needs no operands."""
    return Step("compute", tuple(after), lane, seconds, task=Task(name, work, Region("out", (0, 0), (0, 0))))


@dataclass(frozen=True, eq=False)
class Program:
    steps: list[Step]
    lanes: dict[str, int]
    """The number of units in each lane, which is how many steps it runs at once."""
    startup: float = 0.0
    """The seconds to start each worker thread after the first."""
    dispatch: float = 0.0
    """The least time between two starts: one interpreter hands out all steps."""
    bytes_moved: int = 0

    @functools.cached_property
    def followers(self) -> list[list[int]]:
        followers: list[list[int]] = [[] for _ in self.steps]
        for number, step in enumerate(self.steps):
            for earlier in step.after:
                followers[earlier].append(number)
        return followers

    @functools.cached_property
    def remaining(self) -> list[float]:
        """The longest path from each step's start to the end. The ready step with the longest goes first."""
        remaining = [0.0] * len(self.steps)
        for number in reversed(range(len(self.steps))):
            step = self.steps[number]
            longest = remaining[number] = remaining[number] + step.seconds
            for earlier in step.after:
                if remaining[earlier] < longest:
                    remaining[earlier] = longest
        return remaining


def in_turn(programs: Sequence[Program]) -> Program:
    """Chain programs end to start. Each one's last step must wait for all of its others."""
    steps: list[Step] = []
    for program in programs:
        first = len(steps)
        start = (first - 1,) if first else ()
        for step in program.steps:
            steps.append(step._replace(after=tuple(first + i for i in step.after) or start))
    lanes = {lane: units for program in programs for lane, units in program.lanes.items()}
    moved = sum(program.bytes_moved for program in programs)
    return Program(steps, lanes, programs[0].startup, programs[0].dispatch, moved)
