"""Stage 1: from a full matrix to a lower band, by an LQ and a QR panel in each round.

A round passes over what remains three times, a strip of rows at a time:

    project          W V^H for the right panel's V; that gives the columns of the left panel
    factor_columns   the left panel U, on the host
    gather, add_up   U W
    look_ahead       the rows of the next right panel, which `factor_rows` then factors on the host
    transform        one product of twice the band's depth applies both panels

    iterative   each step ends before the next begins, and strips go to a device and back for each
    blocked     the same steps, but strips stay on their device
    overlap     the parallel blocked model: a task waits only for its inputs, so the next right panel
                is factored while the strips are transformed
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from twinyoke.planning.graph import Graph, Region, Span, Task, length

from ..tilings import Model, Workers
from .shapes import SvdStage, steps_of

MODELS: tuple[Model, ...] = ("overlap", "blocked", "iterative")


@dataclass(frozen=True)
class Panels(SvdStage):
    """The storage of stage 1's panels. A group shares an array, so that stage 4 applies it at once."""

    rows: int
    columns: int
    band: int

    @property
    def rounds(self) -> int:
        """The number of left panels. There is one more right panel."""
        return (self.rows - 1) // self.band

    @property
    def _group_rows(self) -> int:
        return self.band * max(1, round(min(max(self.rows // 32, 64), 512) / self.band))

    def _reach(self, side: str) -> tuple[int, int]:
        """(how many reflectors there are, the length of the first)"""
        if side == "right":
            return self.rows, self.columns
        return self.rounds * self.band, self.rows - self.band

    def groups(self, side: str) -> list[Region]:
        count, longest = self._reach(side)
        return [
            Region(f"{side} panels {top}", (0, stop - top), (0, longest - top + 2 * (stop - top)))
            for top, stop in steps_of(count, self._group_rows)
        ]

    def panel(self, side: str, number: int) -> Region:
        (count, longest), first = self._reach(side), number * self.band
        height, offset = min(self.band, count - first), first % self._group_rows
        top = first - offset
        return Region(f"{side} panels {top}", (offset, offset + height), (offset, longest - top + 2 * height))


@dataclass(frozen=True)
class Banding(Panels):
    """Reduce the array "source" to panels of reflectors, whose triangular factors form the band."""

    name = "full to band"
    host_shares = False  # Every round would wait for the host's strip.
    model: Model
    strips: int

    def _stays(self, workers: Workers) -> bool:
        """Whether the strips keep their edges. If not, each round cuts what remains evenly."""
        return self.model == "blocked" or (self.model == "overlap" and workers.has_devices)

    def _cut(self, number: int, workers: Workers) -> list[Span]:
        band, first = self.band, 1 if self._stays(workers) else number + 1
        blocks, count = self.rounds + 1 - first, self.strips
        if workers.has_devices:
            fitting = int(workers.room // ((self.columns + 2 * band) * band)) - 4
            count = max(count, -(-blocks // fitting)) if fitting > 0 else count
        edges = [min(self.rows, (first + blocks * part // count) * band) for part in range(count + 1)]
        return [rows for rows in itertools.pairwise(edges) if rows[1] > max(rows[0], (number + 1) * band)]

    def _strip(self, rows: Span) -> Region:
        return Region("work", rows, (0, self.columns))

    def _factor_right(self, number: int) -> Task:
        panel, width = self.panel("right", number), self.columns - number * self.band
        return Task("factor_rows", self.factoring(length(panel.rows), width), panel)

    def _start(self, workers: Workers) -> list[list[Task]]:
        first, whole = self.panel("right", 0), (0, self.columns)
        strips = self._cut(0, workers)
        loads = [self.load(self._strip(rows), Region("source", rows, whole)) for rows in strips]
        return [[self.load(first, Region("source", first.rows, whole)), self._factor_right(0), *loads]]

    def _round(self, number: int, workers: Workers) -> list[list[Task]]:
        band, left = self.band, number * self.band
        top, width = left + band, self.columns - left
        right, ahead = self.panel("right", number), self.panel("right", number + 1)
        panel = self.panel("left", number)
        pair, done = Region("pair", (0, 2 * band), (0, self.columns)), top + length(ahead.rows)
        projects, gathers, transforms = [], [], []
        # Numbered from the last strip, so that each keeps its slot in "partials" as earlier ones finish.
        for place, rows in enumerate(reversed(self._cut(number, workers))):
            strip, sides = self._strip(rows), Region("sides", rows, (0, 2 * band))
            partial = Region("partials", (place * band, (place + 1) * band), (0, self.columns))
            begin, later = max(rows[0], top), max(rows[0], done)
            corner = ("top", begin - rows[0]), ("left", left)
            work = self.product(rows[1] - begin, width, band, 1, 3)
            projects.append(Task("project", work, sides, (strip, right), corner, strip))
            gather_options = *corner, ("first", begin - top)
            gathers.append(Task("gather", work, partial, (strip, sides, panel), gather_options, strip))
            if later < rows[1]:
                options = ("top", later - rows[0]), ("left", left), ("first", later - top)
                work = self.product(rows[1] - later, width, band, 2, 3)
                transforms.append(Task("transform", work, strip, (sides, panel, pair), options))
        all_sides = tuple(task.changes for task in reversed(projects))
        partials = tuple(task.changes for task in reversed(gathers))
        work = self.product(length(ahead.rows), width, band, 2, 4)
        look_ahead = Task("look_ahead", work, ahead, (strip, sides, panel, pair), corner, strip)
        adding = self.moving((len(partials) + 1) * band * width, 2)
        return [
            projects,
            [Task("factor_columns", self.factoring(band, self.rows - top), panel, all_sides, corner[:1])],
            gathers,
            [Task("add_up", adding, pair, (right, *partials), corner[1:])],
            [look_ahead, *transforms],
            [self._factor_right(number + 1)],
        ]

    def _graph(self, parts: list[list[list[Task]]], workers: Workers) -> Graph:
        phases = [phase for part in parts for phase in part]
        if self.model == "overlap":
            together = [phases] if self._stays(workers) else parts
            phases = [list(itertools.chain(*group)) for group in together]
        return Graph(phases, self._stays(workers))

    def graph(self, workers: Workers) -> Graph:
        rounds = [self._round(number, workers) for number in range(self.rounds)]
        return self._graph([self._start(workers), *rounds], workers)

    def predict(self, workers: Workers, seconds: Callable[[Graph], float]) -> float:
        """Sum the rounds' times by two-point Gauss quadrature, as they are about quadratic in the round."""
        if self.rounds < 6:
            return seconds(self.graph(workers))

        def added(earlier: list[list[list[Task]]], number: int) -> float:
            """The time that a round adds once `earlier` has placed the strips and started the threads."""
            more = [*earlier, self._round(number, workers)]
            return seconds(self._graph(more, workers)) - seconds(self._graph(earlier, workers))

        start = [self._start(workers), self._round(0, workers)]
        points = (round(self.rounds / 2 + sign * (self.rounds - 1) / math.sqrt(12)) for sign in (-1, 1))
        rounds = sum(added([self._round(number - 1, workers)], number) for number in points)
        return seconds(self._graph(start, workers)) + rounds * (self.rounds - 1) / 2
