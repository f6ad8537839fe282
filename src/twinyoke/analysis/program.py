"""All that is known of a program before an accelerator is considered."""

import functools
from collections import Counter

import islpy as isl

from twinyoke.planning.machine import Host
from twinyoke.planning.placement import Places
from twinyoke.planning.program import HOST

from .data.flows import OUTSIDE, DataFlow, flows_between, shared_bytes_of
from .data.footprints import Footprints
from .data.layout import layouts_of
from .polytopes.counting import TooIntricate
from .tasks.counts import Counts
from .tasks.kinds import Kinds
from .tasks.loop_costs import LoopCosts
from .tasks.pieces import Part, Partitioner
from .tasks.work import Works
from .tracing.program import Trace


class ProgramFacts:
    def __init__(self, trace: Trace, host: Host, levels: int | None, coarse: bool) -> None:
        self.root, self.host, self.counts = trace.root, host, Counts()
        self.footprints = footprints = Footprints(trace.root, layouts_of(*trace), coarse)
        self.kinds = Kinds(self.counts, footprints)
        self.kinds.scan(self.root)
        self.top, self.levels = Partitioner(self.counts, footprints, self.kinds).cut(self.root, levels)
        self.pieces = self.top.pieces
        self.tasks = [part for part in self.top.walk() if part.is_task]
        self._numbers = {piece: number for number, piece in enumerate(self.pieces)}
        timed, self.has_coarse_flows = [(piece.item, piece.time) for piece in self.pieces], False
        try:
            self.flows = flows_between(timed, footprints)
        except (TooIntricate, isl.Error):
            self.flows = flows_between(timed, Footprints(self.root, footprints.layouts, coarse=True))
            self.has_coarse_flows = True

        places = Places(host, [])
        loops = LoopCosts(self.counts, footprints, lambda work: places.price(HOST, work).seconds)
        for part in self.top.walk():
            loops.scan(part.item)
        self.works = Works(self.counts, footprints, self.kinds, loops)
        self.host_seconds, self.library_seconds = (
            [sum(places.price(HOST, work).seconds for work in works_of(piece.item)) for piece in self.pieces]
            for works_of in (self.works.on_host, functools.partial(self.works.by_library, places=places))
        )
        self.data_bytes = self.distinct_bytes(self.top)

    def inside(self, part: Part) -> frozenset[int]:
        return frozenset(self._numbers[piece] for piece in part.pieces)

    def runs(self, part: Part) -> float:
        return float(self.counts.runs(part.item))

    def distinct_bytes(self, part: Part) -> int:
        arrays = self.footprints.arrays(part.item)
        return sum(self.footprints.distinct_bytes(part.item, array, "read", "written") for array in arrays)

    def messages(self, flow: DataFlow) -> float:
        """A flow takes one message for each run of its writer, or of its readers if they run less often."""
        ends = flow.writer, *flow.readers
        made, *needed = (1.0 if end == OUTSIDE else self.runs(self.pieces[end]) for end in ends)
        return max(1.0, min(made, max(needed), flow.bytes / self.footprints.layouts[flow.array].unit))

    @functools.cached_property
    def shared_bytes(self) -> Counter[frozenset[int]]:
        return shared_bytes_of([piece.item for piece in self.pieces], self.footprints)
