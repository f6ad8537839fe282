"""Split a program between the host and one choice of accelerators."""

import functools
from collections import defaultdict

from twinyoke.planning.cost import CannotRun, Work, transfer_seconds
from twinyoke.planning.graph import Graph, Region, Task
from twinyoke.planning.lowering import lower
from twinyoke.planning.machine import Accelerator, DType
from twinyoke.planning.placement import Places
from twinyoke.planning.program import HOST
from twinyoke.planning.simulator import Schedule, simulate

from ..data.flows import OUTSIDE
from ..program import Program
from ..tasks.pieces import Part
from .processors import device_side
from .selection import Candidate, Problem, Selection, Transfer, select

_NOTHING, _IDLE = Region("", (0, 0), (0, 0)), Work("loop_arithmetic", "float64", 0, 1)


class Split:
    """With no accelerator, all stays on the host. `memory` is that of each accelerator."""

    def __init__(
        self,
        program: Program,
        accelerator: Accelerator | None = None,
        number: int = 0,
        lowest: DType | None = None,
        memory: float | None = None,
        time_limit: float = 0.0,
    ) -> None:
        self.program, self.accelerator, self.number = program, accelerator, number
        self.places = Places(program.host, [device_side(accelerator, number)] if accelerator else [], lowest)
        self.works: dict[int, list[Work]] = {}
        self.refusals: dict[int, str] = {}
        for at, piece in enumerate(program.pieces if accelerator else ()):
            try:
                self.works[at] = program.works.on_device(piece.item, self.places)
            except CannotRun as reason:
                self.refusals[at] = str(reason)
        self.candidates = [
            own
            for own in program.tasks
            if program.inside(own) <= self.works.keys() and not program.counts.pinned(own.item)
        ]
        self.problem, self.selection = Problem([], [], {}, 0.0), Selection([], 0.0, 0.0)
        if accelerator:
            self.problem = self._problem(number * (memory or accelerator.memory_bytes))
            self.selection = select(self.problem, time_limit)
        self.chosen = [self.candidates[at] for at in self.selection.chosen]
        self.offloaded = self.problem.pieces(self.selection.chosen)

    def _problem(self, memory: float) -> Problem:
        program, link = self.program, self.places.accelerators[0].link
        candidates = [
            Candidate(
                inside := program.inside(own),
                self.device_seconds(own) - sum(program.host_seconds[at] for at in inside),
            )
            for own in self.candidates
        ]
        transfers = [
            Transfer(own.writer, own.readers, transfer_seconds(link, own.bytes, program.messages(own)))
            for own in program.flows
        ]
        shares = program.shares if candidates and program.data_bytes > memory else {}
        return Problem(candidates, transfers, shares, memory)

    def device_seconds(self, part: Part) -> float:
        """With a message from the host to start each run, and without its data's transfers."""
        works = (work for at in self.program.inside(part) for work in self.works[at])
        starts = transfer_seconds(self.places.accelerators[0].link, 1, self.program.runs(part))
        return starts + sum(self.places.price(0, work).seconds for work in works)

    def graph(self) -> tuple[Graph, list[int]]:
        """And its placement. The tasks run in turn, as the program's do, each for all of its runs at once."""
        program = self.program
        values = {
            Region(f"{own.array.name} #{at}", (0, own.bytes), (0, 1)): own
            for at, own in enumerate(program.flows)
        }
        messages = {region: program.messages(own) for region, own in values.items()}
        starts = {}
        for part in self.chosen:
            first = min(program.inside(part))
            starts[first] = Region(f"start #{first}", (0, 1), (0, 1))
            messages[starts[first]] = program.runs(part)
        tasks, placement = [], []
        for at in (*range(len(program.pieces)), OUTSIDE):
            name, place, works = "return", HOST, [_IDLE]
            if at in self.offloaded:
                name, place, works = program.pieces[at].name, 0, self.works[at]
            elif at != OUTSIDE:
                name, works = program.pieces[at].name, program.works.on_host(program.pieces[at].item) or works
            reads = [region for region, own in values.items() if at in own.readers]
            makes = tuple(region for region, own in values.items() if at == own.writer)
            reads += [starts[at]] if at in starts else []
            tasks.append(Task(name, works[0], _NOTHING, tuple(reads), makes=makes))
            tasks += [Task(name, own, _NOTHING) for own in works[1:]]
            placement += [place] * len(works)
        return Graph([[own] for own in tasks], tiled=True, item_bytes=1, messages=messages), placement

    @functools.cached_property
    def schedule(self) -> Schedule:
        return simulate(lower(*self.graph(), self.places))

    def bound(self) -> str:
        """What takes the most time."""
        seconds: dict[str, float] = defaultdict(float)
        for step in self.schedule.program.steps:
            what = f"{step.name} on {step.lane}" if step.task else "transfers"
            seconds[what] += step.seconds
        what, whole = max(seconds, key=seconds.__getitem__), self.schedule.seconds
        return f"{what}, {seconds[what] / whole:.0%} of the time" if whole else "nothing that was counted"
