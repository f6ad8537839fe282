"""QR first: a wide matrix is L Q, and only the square L goes through the stages.

A very wide one is cut into blocks of columns, which stay in the cache. Each has its own L, and those, side
by side, are the next level's matrix.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from twinyoke.planning.graph import Graph, Region, Span, Task, length

from ..tilings import Workers, cut
from .shapes import SvdShape, SvdStage, steps_of, strips_of

_BLOCK_ELEMENTS = 1 << 19
_SHRINKING = 8
"""A block is at least this many times as wide as its L, so that the next level costs little."""


@dataclass(frozen=True)
class _Level(SvdStage):
    rows: int
    columns: int
    blocks: int

    @property
    def height(self) -> int:
        return 64 if self.rows < 1024 else 128

    def _blocks(self) -> Iterator[tuple[Span, Span, list[Region]]]:
        """(its columns, those of its L in the next level, its panels)"""
        for number, span in enumerate(cut((0, self.columns), self.blocks)):
            panels = [
                Region(f"block {number}", rows, (0, length(span) + 2 * length(rows)))
                for rows in steps_of(self.rows, self.height)
            ]
            yield span, (number * self.rows, (number + 1) * self.rows), panels

    def predict(self, workers: Workers, seconds: Callable[[Graph], float]) -> float:
        few = min(self.blocks, 2 * max(workers.threads, workers.multipliers))
        sample = replace(self, columns=self.columns * few // self.blocks, blocks=few)
        return seconds(sample.graph(workers)) * self.blocks / few


@dataclass(frozen=True)
class Compressing(_Level):
    """Factor each block of the array "source", and put the blocks' L side by side in "triangles"."""

    name = "QR first"

    def graph(self, workers: Workers) -> Graph:
        tasks = []
        for span, place, panels in self._blocks():
            tasks += [self.load(panel, Region("source", panel.rows, span)) for panel in panels]
            for number, panel in enumerate(panels):
                columns = panel.rows[0], length(span)
                work = self.factoring(length(panel.rows), length(columns))
                tasks.append(Task("factor_rows", work, panel, (), (("left", columns[0]),)))
                tasks += [self.reflect(later, panel, columns, False) for later in panels[number + 1 :]]
            triangle = Region("triangles", (0, self.rows), place)
            tasks.append(Task("stack_triangle", self.moving(triangle.elements // 2), triangle, tuple(panels)))
        return Graph([tasks], True)

    def undone(self, vectors: int) -> "Expanding":
        return Expanding(self.dtype, self.rows, self.columns, self.blocks, vectors)


@dataclass(frozen=True)
class Expanding(_Level):
    """Apply each block's Q to the triangles' right vectors, "short", giving those of the matrix, "long"."""

    name = "back through QR"
    vectors: int

    def graph(self, workers: Workers) -> Graph:
        tasks, known = [], min(self.vectors, self.rows)
        for span, place, panels in self._blocks():
            for part in (0, known), (known, self.vectors):
                for rows in strips_of(part, workers, length(span), panels[0].elements, self.blocks):
                    strip = Region("long", rows, span)
                    if rows[0] < known:
                        tasks.append(self.load(strip, Region("short", rows, place)))
                    for panel in reversed(panels):
                        tasks.append(self.reflect(strip, panel, (panel.rows[0], length(span)), True))
        return Graph([tasks], True)


def levels(shape: SvdShape) -> list[Compressing]:
    """The levels of LQ that make the matrix square. A full basis needs a single Q, and so a single block."""
    rows, columns, result = shape.rows, shape.columns, []
    while columns > rows:
        width = max(_SHRINKING * rows, 4096, _BLOCK_ELEMENTS // rows)
        blocks = 1 if shape.right > rows else max(1, columns // width)
        result.append(Compressing(shape.dtype, rows, columns, blocks))
        columns = blocks * rows
    return result
