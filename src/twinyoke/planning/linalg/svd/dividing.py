"""Stage 3: the SVD of a real bidiagonal, by dqds for values alone, and else by divide and conquer.

A node's middle row joins the two nodes beside it. `linalg/singular/merging.py` has the mathematics.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from twinyoke.planning.graph import Graph, Region, Span, Task, length

from ..tilings import Workers, cut, harmonic_mean
from .shapes import SIDES, SvdStage, strips_of

TABLE_ROWS = 7
_SMALLEST_NODE = 3


def middle(node: Span) -> int:
    return sum(node) // 2


@dataclass(frozen=True)
class ValuesOnly(SvdStage):
    name = "values by dqds"
    has_products = False
    size: int

    def graph(self, workers: Workers) -> Graph:
        work = self.work("dqds", self.size**2, 1, 1)
        return Graph([[Task("dqds", work, Region("values", (0, 1), (0, self.size)))]], False)


@dataclass(frozen=True)
class Dividing(SvdStage):
    """Write the bidiagonal's singular vectors to the arrays "left" and "right", which start as zeros."""

    name = "divide and conquer"
    size: int
    depth: int

    def _block(self, array: str, side: int, node: Span) -> Region:
        """Every node but the last of its level has one column more than rows."""
        return Region(array, node, (node[0], min(self.size, node[1] + side)))

    def _table(self, node: Span) -> Region:
        return Region("table", (0, TABLE_ROWS), node)

    def _leaf(self, node: Span) -> Task:
        work = self.work("leaf", length(node) ** 3, length(node), 4)
        return Task("leaf", work, self._block("left", 0, node), (), (("node", node),))

    def _prepare(self, node: Span) -> Iterator[Task]:
        size, table = length(node), self._table(node)
        yield Task("secular", self.work("secular", size**2, size, 6), table, (), (("node", node),))
        for side, name in enumerate(SIDES):
            kept, options = self._block(f"kept {name}", side, node), (("node", node), ("side", side))
            yield Task("arrange", self.moving(kept.elements), kept, (table,), options)

    def _merge(self, node: Span, nodes: int, workers: Workers) -> Iterator[Task]:
        """The products of one merge, priced with no deflation, since that depends on the data."""
        size, table, edge = length(node), self._table(node), middle(node) + 1
        for side, name in enumerate(SIDES):
            first, last = self._block(name, side, node).columns
            for half, whole in enumerate(((first, edge), (edge, last))):
                pieces = int(2.5 * size * length(whole) // workers.room) + 1 if workers.has_devices else 1
                for columns in cut(whole, min(pieces, length(whole))):
                    kept, width = Region(f"kept {name}", node, columns), length(columns)
                    # A device also holds the weights, which it computes from the table.
                    beside = kept.elements + table.elements
                    for rows in strips_of(node, workers, width + size, beside, 4 * nodes):
                        mean = harmonic_mean(length(rows), width, size // 2)
                        work = self.work("merge", length(rows) * width * size, mean, 3)
                        options = ("top", rows[0] - node[0]), ("side", side), ("half", half)
                        yield Task("merge", work, Region(name, rows, columns), (kept, table), options)

    def graph(self, workers: Workers) -> Graph:
        nodes, leaves, phases = [(0, self.size)], [], []
        for _ in range(self.depth):
            leaves += [node for node in nodes if length(node) < _SMALLEST_NODE]
            nodes = [node for node in nodes if length(node) >= _SMALLEST_NODE]
            phases.append([task for node in nodes for task in self._merge(node, len(nodes), workers)])
            phases.append([task for node in nodes for task in self._prepare(node)])
            halves = (((node[0], middle(node)), (middle(node) + 1, node[1])) for node in nodes)
            nodes = [half for pair in halves for half in pair]
        return Graph([[self._leaf(node) for node in leaves + nodes], *reversed(phases)], False)
