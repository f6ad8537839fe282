"""Turn a placed graph into a program, with every transfer and every eviction spelled out.

Deciding these ahead lets the simulator price them, and lets an upload start as soon as its data exists.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

from .cost import ITEM_BYTES, CannotRun, transfer_seconds
from .graph import Graph, Region, Task
from .placement import Places
from .program import HOST, Program, Step

Copy: TypeAlias = tuple[int, Region]
"""A region at a place."""


def lower(graph: Graph, placement: Sequence[int], places: Places) -> Program:
    tasks = graph.tasks
    builder = _ProgramBuilder(places, graph.item_bytes or ITEM_BYTES[tasks[0].work.dtype], graph.messages)
    where = iter(placement)
    phases = [[(task, next(where)) for task in phase] for phase in graph.phases if phase]
    for scope in [phases] if graph.tiled else [[phase] for phase in phases]:
        builder.add_scope(scope)
    used = {step.lane for step in builder.steps}
    lanes = {lane: units for lane, units in lanes_of(places).items() if lane in used}
    return Program(builder.steps, lanes, places.host.startup, places.host.dispatch, builder.bytes_moved)


def lanes_of(places: Places) -> dict[str, int]:
    processors = places.host, *places.accelerators
    lanes = {processor.lane(engine): engine.units for processor in processors for engine in processor.engines}
    for accelerator in places.accelerators:
        for direction in ("upload", "download"):
            lanes[f"{accelerator.name} {direction}"] = accelerator.link.streams
    return lanes


class _ProgramBuilder:
    def __init__(self, places: Places, item_bytes: int, messages: Mapping[Region, float]) -> None:
        self.places, self.item_bytes, self.messages = places, item_bytes, messages
        self.made: set[Region] = set()
        self.steps: list[Step] = []
        self.bytes_moved = 0
        self.barrier: list[int] = []
        self.writer: dict[Copy, int] = {}
        self.readers: defaultdict[Copy, list[int]] = defaultdict(list)
        self.current: dict[Region, set[int]] = {}
        """The places that hold a region's latest value, if not the host alone."""
        self.held: list[dict[Region, None]] = [{} for _ in places.accelerators]
        self.room = [accelerator.memory_bytes for accelerator in places.accelerators]
        self.last_free: list[list[int]] = [[] for _ in places.accelerators]
        self.uses: defaultdict[Copy, deque[int]] = defaultdict(deque)

    def add_scope(self, phases: list[list[tuple[Task, int]]]) -> None:
        """Lower phases between which tiles may stay on devices. Devices are empty before and after them."""
        placed = [pair for phase in phases for pair in phase]
        last_change = {task.changes: number for number, (task, _) in enumerate(placed)}
        for number, (task, place) in enumerate(placed):
            for region in task.makes:  # Up front: an earlier task that stands for a whole loop may read it.
                self.made.add(region)
                self.current[region] = {place}
            if place != HOST:
                for region in {task.changes, *task.reads}:
                    self.uses[place, region].append(number)
        number = 0
        for phase in phases:
            first = len(self.steps)
            for task, place in phase:
                self._compute(task, place)
                if last_change[task.changes] == number:
                    self._bring(task.changes, HOST)
                number += 1
            if phase is phases[-1]:
                for place, held in enumerate(self.held):
                    for region in list(held):
                        self._evict(region, place)
            self.steps.append(Step("join", tuple(range(first, len(self.steps)))))
            self.barrier = [len(self.steps) - 1]
            self.writer.clear()
            self.readers.clear()

    def _after(self, changes: Copy, reads: Sequence[Copy]) -> tuple[int, ...]:
        """The dependencies of the next step, which is then noted as the latest user of these copies."""
        number = len(self.steps)
        after = {*self.barrier, *self.readers.pop(changes, ())}
        after.update(self.writer[copy] for copy in (changes, *reads) if copy in self.writer)
        for copy in reads:
            self.readers[copy].append(number)
        self.writer[changes] = number
        return tuple(after)

    def _compute(self, task: Task, place: int) -> None:
        regions = dict.fromkeys((task.changes, *task.reads))
        for region in regions:
            if place != HOST and region not in self.held[place]:
                self._make_room(region, place, task)
            self._bring(region, place)
        if place != HOST:
            for region in regions:
                self.uses[place, region].popleft()
        seconds, lane, precision = self.places.price(place, task.work)
        after = self._after((place, task.changes), [(place, region) for region in task.reads])
        lowered = None if precision == task.work.dtype else precision
        self.steps.append(Step("compute", after, lane, seconds, place, task.changes, task, lowered))
        self.current[task.changes] = {place}

    def _bring(self, region: Region, place: int) -> None:
        current = self.current.setdefault(region, {HOST})
        if place in current or not region.elements:
            return
        if HOST not in current:
            (owner,) = current
            self._transfer("download", region, owner, self._after((HOST, region), [(owner, region)]))
        if place != HOST:
            after = self._after((place, region), [(HOST, region)])
            self._transfer("upload", region, place, tuple({*after, *self.last_free[place]}))
        current.update((HOST, place))

    def _transfer(
        self, kind: Literal["upload", "download"], region: Region, place: int, after: tuple[int, ...]
    ) -> None:
        accelerator, size = self.places.accelerators[place], region.elements * self.item_bytes
        seconds = transfer_seconds(accelerator.link, size, self.messages.get(region, 1))
        self.steps.append(Step(kind, after, f"{accelerator.name} {kind}", seconds, place, region))
        self.bytes_moved += size

    def _make_room(self, region: Region, place: int, task: Task) -> None:
        """Evict the regions whose next use is furthest away (Belady's rule), until `region` fits."""
        size, needed = region.elements * self.item_bytes, {task.changes, *task.reads}
        while self.room[place] < size:
            spare = [other for other in self.held[place] if other not in needed]
            if not spare:
                device, elements = self.places.accelerators[place], sum(other.elements for other in needed)
                raise CannotRun(
                    f"one task needs {elements * self.item_bytes:,} bytes, "
                    f"and {device.name} has room for {device.memory_bytes:,.0f}"
                )
            self._evict(max(spare, key=lambda other: next(iter(self.uses[place, other]), 2**62)), place)
        self.held[place][region] = None
        self.room[place] -= size

    def _evict(self, region: Region, place: int) -> None:
        """Frees run in order, and uploads wait for frees, so no order can overfill a device."""
        if self.current[region] == {place} and region.elements and region not in self.made:
            self._bring(region, HOST)
        after = tuple({*self._after((place, region), ()), *self.last_free[place]})
        self.last_free[place] = [len(self.steps)]
        self.steps.append(Step("free", after, place=place, region=region))
        self.current[region].discard(place)
        del self.held[place][region]
        self.room[place] += region.elements * self.item_bytes
