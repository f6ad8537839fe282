"""Cholesky and triangular solves as task graphs, in each computation model.

Refinement r cuts the triangle's side into r parts. The models differ in how they group the products:

    recursive   halve; one large product between the halves
    iterative   r rounds; each has one panel and one product over all that remains
    blocked     the same rounds, with every product and panel cut into tiles
    overlap     the same tiles with no rounds: a task waits only for its own inputs
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, TypeAlias

from ..cost import ITEM_BYTES, Work
from ..graph import Graph, Region, Span, Task, length
from ..machine import DType

Model: TypeAlias = Literal["recursive", "iterative", "blocked", "overlap"]
MODELS: tuple[Model, ...] = ("overlap", "iterative", "recursive", "blocked")

VECTOR_SOLVES = 3
"""BLAS copies the whole triangle for a block of columns, which costs as much as this many single ones."""
_ALIGNMENT = 32
"""Edges fall on whole register tiles and cache lines."""
_MOST_PIECES = 32


class Workers(NamedTuple):
    """The threads and devices that a graph is cut for."""

    threads: int
    multipliers: int
    """How many run products at once: the accelerators if there are any, or else the threads."""
    room: float = math.inf
    """Elements that fit on the smallest accelerator."""

    @property
    def has_devices(self) -> bool:
        return self.room < math.inf


def cut(span: Span, parts: int) -> list[Span]:
    low, high = span
    step = _ALIGNMENT if high - low >= 4 * _ALIGNMENT * parts else 1
    edges = [low + round((high - low) * part / parts / step) * step for part in range(parts)]
    return [(start, stop) for start, stop in itertools.pairwise([*edges, high]) if start < stop]


def _hull(spans: list[Span]) -> Span:
    return min(spans)[0], max(spans)[1]


def harmonic_mean(*sides: int) -> float:
    """Harmonic, because the data moved for each operation is the sum of the sides' reciprocals."""
    return len(sides) / sum(1 / side for side in sides)


def round_size(size: int) -> int:
    """Round up to one of 8 sizes between each two powers of two."""
    step = 1 << max(0, size.bit_length() - 4)
    return -(-size // step) * step


def _rounds(model: Model, tiles: list[Span]) -> Iterator[tuple[Span | None, Span, list[Span]]]:
    """(the diagonal tile to finish first, the columns that are then known, the tiles that they update)."""
    if model != "recursive":
        for number, tile in enumerate(tiles):
            yield tile, tile, tiles[number + 1 :]
    elif len(tiles) == 1:
        yield tiles[0], tiles[0], []
    else:
        first, second = tiles[: len(tiles) // 2], tiles[len(tiles) // 2 :]
        yield from _rounds(model, first)
        yield None, _hull(first), second
        yield from _rounds(model, second)


def _graph(model: Model, phases: list[list[Task]]) -> Graph:
    if model == "overlap":
        phases = [list(itertools.chain(*phases))]
    return Graph([phase for phase in phases if phase], model in ("blocked", "overlap"))


def _pieces(workers: Workers, sides: tuple[int, int], depth: int) -> int:
    """Cuts along each side of a product: enough to keep the workers busy, and for a piece to fit."""
    count = 1 if workers.multipliers == 1 else math.ceil(math.sqrt(8 * workers.multipliers))
    count = max(1, min(count, max(sides) // (4 * _ALIGNMENT)))

    def elements(count: int) -> int:
        rows, columns = (length(max(cut((0, side), count), key=length)) for side in sides)
        return rows * columns + (rows + columns) * depth

    while count < _MOST_PIECES and workers.has_devices and elements(count) > workers.room:
        count += 1
    return count


@dataclass(frozen=True)
class _Dense:
    size: int
    dtype: DType

    @property
    def _weight(self) -> int:
        return 4 if self.dtype.startswith("complex") else 1

    def rounded(self) -> Self:
        """A nearby problem that stands for this one, so that one search serves many sizes."""
        return replace(self, size=round_size(self.size))

    def graph(self, model: Model, refinement: int, workers: Workers) -> Graph:
        return self.graph_over(cut((0, self.size), refinement), model, workers)

    def graph_over(self, tiles: list[Span], model: Model, workers: Workers) -> Graph:
        raise NotImplementedError

    def _update(self, c: Region, a: Region, b: Region) -> Task:
        (rows, columns), depth = c.shape, length(a.columns)
        operations = rows * columns * depth * (1 if a == b else 2) * self._weight
        # A triangle packs and moves as much for each operation as a square of half its side.
        size = harmonic_mean(rows, columns, depth) / (2 if a == b else 1)
        work = Work("matmul", self.dtype, operations, size)
        return Task("update", work, c, (a, b), (("triangle", a == b),))

    def _solve(self, x: Region, t: Region, lower: bool = True) -> Task:
        rows, size = x.shape
        work = Work("triangular", self.dtype, rows * size * size * self._weight, harmonic_mean(rows, size))
        return Task("solve", work, x, (t,), (("lower", lower),))


@dataclass(frozen=True)
class Factorization(_Dense):
    """Copy the lower triangle of "source" to "factor", and turn it into its Cholesky factor."""

    def __str__(self) -> str:
        return f"cholesky, n = {self.size}, {self.dtype}"

    @property
    def whole(self) -> Work:
        return Work("lapack_factor", self.dtype, self.size**3 / 3 * self._weight, self.size)

    def graph_over(self, tiles: list[Span], model: Model, workers: Workers) -> Graph:
        if tiled := model in ("blocked", "overlap"):
            phases = [[self._copy(rows, columns) for i, columns in enumerate(tiles) for rows in tiles[i:]]]
        else:
            strips = cut((0, self.size), 1 if workers.threads == 1 else 2 * workers.threads)
            phases = [[self._copy(rows, (0, rows[1])) for rows in strips]]
        for diagonal, known, rest in _rounds(model, tiles):
            if diagonal:
                side = length(diagonal)
                work = Work("factor", self.dtype, side**3 / 3 * self._weight, side)
                options = (("offset", diagonal[0]),)
                phases.append([Task("factor", work, _tile(diagonal, diagonal), (), options)])
            if not rest:
                continue
            below = _hull(rest)
            strips = rest if tiled else cut(below, max(1, min(workers.threads, length(below) // _ALIGNMENT)))
            phases.append([self._solve(_tile(rows, known), _tile(known, known)) for rows in strips])
            strips = rest if tiled else cut(below, _pieces(workers, (length(below),) * 2, length(known)))
            pairs = [(rows, columns) for i, columns in enumerate(strips) for rows in strips[i:]]
            phases.append([self._update(_tile(i, j), _tile(i, known), _tile(j, known)) for i, j in pairs])
        return _graph(model, phases)

    def _copy(self, rows: Span, columns: Span) -> Task:
        region, crosses = _tile(rows, columns), columns[1] > rows[0]
        elements = region.elements - (length(rows) * (length(rows) - 1) / 2 if crosses else 0)
        work = Work("copy", self.dtype, elements, length(rows))
        diagonal = rows[0] - columns[0] if crosses else None
        return Task("copy", work, region, (Region("source", rows, columns),), (("diagonal", diagonal),))


def _tile(rows: Span, columns: Span) -> Region:
    return Region("factor", rows, columns)


@dataclass(frozen=True)
class Substitution(_Dense):
    """x = x t^-H, where "x" holds one right-hand side in each row and "t" is a triangle."""

    sides: int
    lower: bool

    def __str__(self) -> str:
        sides = f"{self.sides} right-hand side" + ("" if self.sides == 1 else "s")
        return f"triangular solve, n = {self.size}, {sides}, {self.dtype}"

    @property
    def whole(self) -> Work:
        operations = self.size**2 * self.sides
        read = min(self.sides, VECTOR_SOLVES) * self.size**2 / 2 * ITEM_BYTES[self.dtype]
        return Work("lapack_solve", self.dtype, operations * self._weight, math.cbrt(operations), read)

    def rounded(self) -> Self:
        return replace(super().rounded(), sides=round_size(self.sides))

    def graph_over(self, tiles: list[Span], model: Model, workers: Workers) -> Graph:
        tiled = model in ("blocked", "overlap")
        # Right-hand sides are independent: a strip for each thread, and more if tiles would be tall.
        count = min(max(1, self.sides // length(tiles[0]) // workers.threads), 4) * workers.threads
        strips = cut((0, self.sides), max(1, min(count, self.sides // _ALIGNMENT)))
        phases = []
        for diagonal, known, rest in _rounds(model, tiles if self.lower else tiles[::-1]):
            if diagonal:
                triangle = Region("t", diagonal, diagonal)
                unknowns = [Region("x", rows, diagonal) for rows in strips]
                phases.append([self._solve(x, triangle, self.lower) for x in unknowns])
            if rest and not tiled:
                sides = length(_hull(rest)), length(strips[0])
                rest = cut(_hull(rest), _pieces(workers, sides, length(known)))
            updates = []
            for later, rows in itertools.product(rest, strips):
                x, solved = Region("x", rows, later), Region("x", rows, known)
                updates.append(self._update(x, solved, Region("t", later, known)))
            phases.append(updates)
        return _graph(model, phases)


TiledProblem: TypeAlias = Factorization | Substitution
