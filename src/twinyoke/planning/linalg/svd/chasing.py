"""Stage 2: from the band to a bidiagonal. `kernels/cpu/linalg/chase.py` has the method."""

from dataclasses import dataclass

from twinyoke.planning.cost import ITEM_BYTES
from twinyoke.planning.graph import Graph, Region, Span, Task, length

from ..tilings import Workers
from .shapes import SIDES, SvdStage, steps_of


@dataclass(frozen=True)
class Sweeps(SvdStage):
    """Sweeps come in chunks, each with an array for each side's reflectors."""

    size: int
    band: int

    @property
    def chunks(self) -> list[Span]:
        return steps_of(self.size - 2 if self.band > 1 else 0, max(256, self.size // 1024 * 64))

    def steps(self, chunk: Span) -> int:
        """The number of bulge-chasing steps in the chunk's first sweep."""
        return -(-(self.size - chunk[0] - 1) // self.band)

    def reach(self, chunk: Span) -> float:
        """The sum of the lengths of its reflectors on one side."""
        return length(chunk) * (self.size - sum(chunk) / 2 + self.band / 2)

    def kept(self, side: str, chunk: Span) -> Region:
        return Region(f"{side} sweeps {chunk[0]}", (0, length(chunk)), (0, self.steps(chunk) * self.band))


@dataclass(frozen=True)
class Chasing(Sweeps):
    name = "band to bidiagonal"
    has_products = False
    keeps: bool
    cache_bytes: float

    def _phase(self, chunk: Span, threads: int) -> list[Task]:
        """Each thread advances as many sweeps at once as half its cache holds, trailing the one before."""
        steps = self.steps(chunk)
        fitting = int(self.cache_bytes / (6 * self.band**2 * ITEM_BYTES[self.dtype]))
        together = max(1, min(fitting, 16, steps // (4 * threads)))
        count = max(1, min(threads, steps // (together + 2)))
        work = self.work("chase", 16 * self.band * self.reach(chunk) / count, self.band, 2)
        # The tasks share out the sweeps themselves, and each writes its own rows of the reflectors.
        kept = tuple(self.kept(side, chunk) for side in SIDES if self.keeps)
        options = ("sweeps", chunk), ("together", together)
        return [Task("chase", work, Region("turns", (i, i + 1), (0, 0)), kept, options) for i in range(count)]

    def graph(self, workers: Workers) -> Graph:
        return Graph([self._phase(chunk, workers.threads) for chunk in self.chunks], False)
