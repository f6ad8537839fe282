"""Stage 4: take the bidiagonal's vectors back through stage 2, and then through stage 1.

Both change the rows of "left" and "right".
"""

from dataclasses import dataclass

from twinyoke.planning.graph import Graph, Region, Span, Task, length

from ..tilings import Workers, harmonic_mean
from .banding import Panels
from .chasing import Sweeps
from .shapes import SIDES, strips_of

_CHUNKS_ON_HOST = 4
"""The chunks that one host task applies. Each task transposes its strip twice, so it takes several."""


@dataclass(frozen=True)
class Unchasing(Sweeps):
    name = "back to the band"
    vectors: int

    def _unchase(self, strip: Region, chunks: list[Span]) -> Task:
        rows, reach = length(strip.rows), sum(map(self.reach, chunks))
        # Without the host's kernel, each diamond is two products, half of them zeros.
        diamonds = sum(self.steps(chunk) * -(-length(chunk) // self.band) for chunk in chunks)
        size = harmonic_mean(rows, self.band, 2 * self.band)
        plain = self.work("matmul", 8 * rows * reach, size, 2 * diamonds)
        work = self.work("diamond", 4 * rows * reach, self.band, 2 + rows // 16)._replace(otherwise=plain)
        options = ("first", chunks[0][0]), ("size", self.size), ("band", self.band)
        return Task("unchase", work, strip, tuple(self.kept(strip.array, chunk) for chunk in chunks), options)

    def graph(self, workers: Workers) -> Graph:
        tasks, chunks, per_task = [], self.chunks, 1 if workers.has_devices else _CHUNKS_ON_HOST
        beside = self.kept("left", chunks[0]).elements if chunks else 0
        for side, name in enumerate(SIDES):
            for rows in strips_of((0, self.vectors), workers, self.size, beside, 2):
                strip = Region(name, rows, (0, self.size))
                options = ("rows", rows), ("side", side)
                tasks.append(Task("spread", self.moving(strip.elements), strip, (), options))
                for first in reversed(range(0, len(chunks), per_task)):
                    tasks.append(self._unchase(strip, chunks[first : first + per_task]))
        return Graph([tasks], True)


@dataclass(frozen=True)
class Unbanding(Panels):
    name = "back to full"
    vectors: tuple[int, int]

    def graph(self, workers: Workers) -> Graph:
        tasks = []
        for name, vectors, width in zip(SIDES, self.vectors, (self.rows, self.columns), strict=True):
            groups = {group: group.shape[1] - 2 * group.shape[0] for group in reversed(self.groups(name))}
            for group, reach in groups.items():
                height = length(group.rows)
                work = self.work("triangular", height * height * (reach + height), height, 3)
                tasks.append(Task("regroup", work, group))
            beside = max((group.elements for group in groups), default=0)
            for rows in strips_of((0, vectors), workers, width, beside, 2):
                strip = Region(name, rows, (0, width))
                for group, reach in groups.items():
                    tasks.append(self.reflect(strip, group, (width - reach, width), True))
        return Graph([tasks], True)
