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
from ..program import ProgramFacts
from ..tasks.pieces import Part
from .processors import device_side
from .selection import Candidate, Problem, Selection, Transfer, select

_NOTHING, _IDLE = Region("", (0, 0), (0, 0)), Work("loop_arithmetic", "float64", 0, 1)


class Split:
    """With no accelerator, everything stays on the host. `memory` is the bytes of each accelerator."""

    def __init__(
        self,
        program: ProgramFacts,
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
        for index, piece in enumerate(program.pieces if accelerator else ()):
            try:
                self.works[index] = program.works.on_device(piece.item, self.places)
            except CannotRun as reason:
                self.refusals[index] = str(reason)
        self.candidates = [
            task
            for task in program.tasks
            if program.inside(task) <= self.works.keys() and not program.counts.pinned(task.item)
        ]
        self.problem, self.selection = Problem([], [], {}, 0.0), Selection([], 0.0, 0.0)
        if accelerator:
            self.problem = self._problem(number * (memory or accelerator.memory_bytes))
            self.selection = select(self.problem, time_limit)
        self.chosen = [self.candidates[index] for index in self.selection.chosen]
        self.offloaded = self.problem.pieces(self.selection.chosen)

    def _problem(self, memory: float) -> Problem:
        program, link = self.program, self.places.accelerators[0].link
        candidates = []
        for task in self.candidates:
            inside = program.inside(task)
            on_host = sum(program.host_seconds[piece] for piece in inside)
            candidates.append(Candidate(inside, self.device_seconds(task) - on_host))
        transfers = [
            Transfer(flow.writer, flow.readers, transfer_seconds(link, flow.bytes, program.messages(flow)))
            for flow in program.flows
        ]
        shared_bytes = program.shared_bytes if candidates and program.data_bytes > memory else {}
        return Problem(candidates, transfers, shared_bytes, memory)

    def device_seconds(self, part: Part) -> float:
        """Includes one message from the host to start each run, but not the transfers of data."""
        works = (work for piece in self.program.inside(part) for work in self.works[piece])
        starts = transfer_seconds(self.places.accelerators[0].link, 1, self.program.runs(part))
        return starts + sum(self.places.price(0, work).seconds for work in works)

    def graph(self) -> tuple[Graph, list[int]]:
        """The task graph and its placement. Tasks run in program order, each for all of its runs at once."""
        program = self.program
        values = {
            Region(f"{flow.array.name} #{index}", (0, flow.bytes), (0, 1)): flow
            for index, flow in enumerate(program.flows)
        }
        messages = {region: program.messages(flow) for region, flow in values.items()}
        starts = {}
        for part in self.chosen:
            first = min(program.inside(part))
            starts[first] = Region(f"start #{first}", (0, 1), (0, 1))
            messages[starts[first]] = program.runs(part)
        tasks, placement = [], []
        for piece in (*range(len(program.pieces)), OUTSIDE):
            name, place, works = "return", HOST, [_IDLE]
            if piece in self.offloaded:
                name, place, works = program.pieces[piece].name, 0, self.works[piece]
            elif piece != OUTSIDE:
                part = program.pieces[piece]
                name, works = part.name, program.works.on_host(part.item) or works
            reads = [region for region, flow in values.items() if piece in flow.readers]
            makes = tuple(region for region, flow in values.items() if piece == flow.writer)
            reads += [starts[piece]] if piece in starts else []
            tasks.append(Task(name, works[0], _NOTHING, tuple(reads), makes=makes))
            tasks += [Task(name, work, _NOTHING) for work in works[1:]]
            placement += [place] * len(works)
        return Graph([[task] for task in tasks], tiled=True, item_bytes=1, messages=messages), placement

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
