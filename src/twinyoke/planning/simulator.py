"""Turn a program into a schedule. Every search minimises this schedule's length."""

import heapq
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from .program import Program
from .readiness import Readiness


class Slot(NamedTuple):
    step: int
    unit: int
    start: float
    end: float


@dataclass(frozen=True)
class Schedule:
    program: Program
    slots: list[Slot]
    seconds: float

    def busy(self) -> dict[str, float]:
        """The share of the time that each lane's units work."""
        total: dict[str, float] = {}
        for slot in self.slots:
            lane = self.program.steps[slot.step].lane
            assert lane
            total[lane] = total.get(lane, 0.0) + slot.end - slot.start
        return {lane: busy / self.program.lanes[lane] / (self.seconds or 1.0) for lane, busy in total.items()}

    def bound(self) -> str:
        """Name the bottleneck: the largest of several lower bounds on the schedule's time."""
        program, whole = self.program, self.seconds or 1.0
        bounds = [(share, f"{lane}, busy") for lane, share in self.busy().items()]
        path = f"the critical path (mostly {self._critical_kind()}), which takes"
        workers = len({(program.steps[slot.step].lane, slot.unit) for slot in self.slots})
        dispatches = sum(program.steps[slot.step].dispatches for slot in self.slots)
        bounds += [
            (max(program.remaining, default=0.0) / whole * 0.999, path),
            (dispatches * program.dispatch / whole, "handing out tasks, which takes"),
            ((workers - 1) * program.startup / whole, "starting threads, which takes"),
        ]
        share, what = max(bounds)
        return f"{what} {min(share, 1):.0%} of the time"

    def _critical_kind(self) -> str:
        program = self.program
        seconds: Counter[str] = Counter()
        choices = list(range(len(program.steps)))
        while choices:
            number = max(choices, key=program.remaining.__getitem__)
            step = program.steps[number]
            seconds[f"{step.name} on {step.lane}"] += step.seconds  # type: ignore[assignment]
            choices = program.followers[number]
        return seconds.most_common(1)[0][0] if seconds else "nothing"


def simulate(program: Program) -> Schedule:
    readiness = Readiness(program, lambda _: None)
    idle = {lane: list(reversed(range(units))) for lane, units in program.lanes.items()}
    running: list[tuple[float, int, str, int]] = []
    slots = []
    started: set[tuple[str, int]] = set()
    now = next_start = 0.0
    while True:
        for lane, ready in readiness.ready.items():
            while ready and idle[lane]:
                number, unit = readiness.take(lane), idle[lane].pop()
                start = max(now, next_start)
                if started and (lane, unit) not in started:
                    start += program.startup
                started.add((lane, unit))
                step = program.steps[number]
                end, next_start = start + step.seconds, start + step.dispatches * program.dispatch
                slots.append(Slot(number, unit, start, end))
                heapq.heappush(running, (end, number, lane, unit))
        if not running:
            return Schedule(program, slots, now)
        now = running[0][0]
        while running and running[0][0] == now:
            _, number, lane, unit = heapq.heappop(running)
            idle[lane].append(unit)
            readiness.finish(number)
