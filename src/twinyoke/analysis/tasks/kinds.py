"""What kind of work a part of a program is: a product, a triangular solve, a factorisation or vector work.

A statement `t += a * b` belongs to a matrix product if its loops have three independent directions: one that
changes a but not b, one that changes b but not a, and one that changes both but not t. The test is on the
ranks of the access matrices, which map the counters to the subscripts.
"""

import functools
import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..data.footprints import Footprints
from ..data.layout import ArrayLayout
from ..polytopes import affine
from ..tracing.tree import Access, Call, Factor, Item, Node, Statement, Update
from .counts import Counts, TreeSum

Matrix: TypeAlias = NDArray[np.float64]
Kind: TypeAlias = Literal["svd", "factor", "triangular", "matmul", "vector"]
_OF_ROUTINE: dict[str, Kind] = {
    "lapack_svd": "svd", "lapack_svdvals": "svd", "lapack_qr": "factor", "factor": "factor",
    "triangular": "triangular", "matmul": "matmul",
}  # fmt: skip
_MAX_FACTORS = 6
_PARALLEL_PASSES = 32
"""A parallel loop of this many passes fills an accelerator in one launch, whatever its body holds."""


class Nest(NamedTuple):
    kind: Kind
    root: Node
    """The outermost of the loops that form the nest."""
    flops: int
    """The flops of one run of its statement."""
    folded: int = 0
    """Further multiplications by a scalar, which a library takes out of a product."""


class Kinds:
    def __init__(self, counts: Counts, footprints: Footprints) -> None:
        self._counts, self._footprints = counts, footprints
        self._nests: dict[Statement, Nest] = {}
        self._seen: set[Node] = set()
        self.roots: set[Node] = set()
        self.flops = TreeSum(counts, self._flops)
        """The flops of the recognised nests and library routines, by kind."""
        self._folded = TreeSum(counts, lambda s: {"": self._nests[s].folded} if s in self._nests else {})
        self.launches = functools.cache(self._launches)
        self.has_sequential = functools.cache(self._has_sequential)

    def scan(self, item: Item, loops: tuple[Node, ...] = ()) -> None:
        """Find the nests in `item`. Call this before any other method on `item`."""
        if isinstance(item, Call):
            self.scan(item.body)
        elif isinstance(item, Statement):
            for update in item.updates:
                self._find(item, update, loops)
        elif item not in self._seen:
            self._seen.add(item)
            for child in item.items:
                if isinstance(child, Statement) and item.op in _OF_ROUTINE:
                    self._nests[child] = Nest(_OF_ROUTINE[item.op], item, child.operations.total())
                self.scan(child, (*loops, item) if item.counter else loops)

    def of(self, item: Item) -> Kind:
        flops, whole = self.flops(item), self._counts.flops(item)
        first = (kind for kind in ("svd", "factor", "triangular") if kind in flops)
        is_matmul = flops.get("matmul", 0) >= (whole - self.folded(item)) / 2 > 0
        return next(first, "matmul" if is_matmul else "vector")

    def folded(self, item: Item) -> Fraction:
        return self._folded(item).get("", Fraction(0))

    def _flops(self, statement: Statement) -> dict[Kind, int]:
        return {nest.kind: nest.flops} if (nest := self._nests.get(statement)) else {}

    def _find(self, statement: Statement, update: Update, loops: tuple[Node, ...]) -> None:
        if len(loops) < 3 or not self._counts.runs(statement):
            return
        for term in (term for term in update.terms if len(term) <= _MAX_FACTORS):
            for a, b in itertools.combinations(term, 2):
                others = [factor for factor in term if factor is not a and factor is not b]
                if found := self._nest(statement, update.target, [a, b, *others], loops):
                    adds, multiplies = (
                        sum(n for (kind, _), n in statement.operations.items() if kind == name)
                        for name in ("add", "multiply")
                    )
                    flops, folded = 2 * min(adds, multiplies), max(0, multiplies - adds)
                    self._nests[statement] = Nest(*found, flops, folded)
                    self.roots.add(found[1])
                    break

    def _nest(
        self, statement: Statement, target: Access | str, factors: Sequence[Factor], loops: tuple[Node, ...]
    ) -> tuple[Kind, Node] | None:
        """Classify a nest whose matrices are the first two factors. The rest must only be scalings."""
        counters, footprints = [loop.counter for loop in loops], self._footprints
        accesses = [target, *(access for factor in factors for access in factor)]
        if any(isinstance(access, Access) and access.offset is None for access in accesses):
            return None
        matrix_of = functools.partial(self._access_matrix, statement, counters=counters)
        first, second, *others = (np.vstack([matrix_of(access) for access in factor]) for factor in factors)
        if isinstance(target, str):
            summed = np.eye(len(loops))[[counter != target for counter in counters]]
        else:  # A buffer that each pass overwrites is private to the pass, so that counter indexes it too.
            points = footprints.accessed(statement, target)
            replaced = (footprints.per_pass(loop, target.array, "replaced") for loop in loops)
            is_private = [not points.is_disjoint(elements) for elements in replaced]
            summed = np.vstack([matrix_of(target), np.eye(len(loops))[is_private]])

        def is_product(used: Sequence[int]) -> bool:
            return _is_product(*(matrix[:, used] for matrix in (first, second, summed, *others)))

        for start in reversed(range(len(loops) - 2)):
            if not is_product(inner := range(start, len(loops))):
                continue
            ordered = [depth for depth in inner if footprints.is_sequential(loops[depth])]
            if is_product([depth for depth in inner if depth not in ordered]):
                return "matmul", loops[start]
            fed = [self._feeds_itself(statement, factor, loops[start]) for factor in factors[:2]]
            if all(fed):
                return "factor", loops[start]
            if any(fed) and (second if fed[0] else first)[:, ordered].any():
                return "triangular", loops[start]
        return None

    def _access_matrix(self, statement: Statement, access: Access, counters: Sequence[str]) -> Matrix:
        """The coefficient of each counter (columns) in each subscript (rows)."""
        assert access.offset is not None
        layout, domain = self._footprints.layouts.get(access.array, ArrayLayout(1, (1,))), statement.domain
        axes = map(affine.slopes, layout.coordinates(layout.element(access.offset, domain), domain))
        return np.array([[slopes.get(name, 0) for name in counters] for slopes in axes], dtype=np.float64)

    def _feeds_itself(self, statement: Statement, factor: Factor, root: Node) -> bool:
        """Whether `factor` reads elements that the nest writes."""
        footprints = self._footprints
        return any(
            not footprints.accessed(statement, access).is_disjoint(
                footprints.of(root, access.array, "written")
            )
            for access in factor
            if access.array in footprints.layouts
        )

    def _has_sequential(self, item: Item) -> bool:
        if isinstance(item, Call):
            return self.has_sequential(item.body)
        if isinstance(item, Statement):
            return False
        is_sequential = item.kind == "loop" and self._footprints.is_sequential(item)
        return is_sequential or any(map(self.has_sequential, item.items))

    def _launches(self, item: Item) -> float:
        """How many kernels an accelerator would launch in sequence to run `item`."""
        runs = float(self._counts.runs(item))
        if isinstance(item, Call):
            return runs * self.launches(item.body)
        if isinstance(item, Statement):
            return float(self._counts.points(item.outer_domain) * item.weight)
        if item.kind == "routine":
            return runs
        if item.kind == "function" or self._footprints.is_sequential(item):
            return sum(map(self.launches, item.items))
        if (trips := self._counts.trips(item)) < _PARALLEL_PASSES and self.has_sequential(item):
            return max(runs, sum(map(self.launches, item.items)) / max(1.0, trips))
        return runs


def _is_product(a: Matrix, b: Matrix, target: Matrix, *scales: Matrix) -> bool:
    def rank(*parts: Matrix) -> int:
        whole = np.vstack(parts)
        return int(np.linalg.matrix_rank(whole)) if whole.size else 0

    both = rank(a, b)
    return (
        max(rank(a), rank(b)) < both < rank(a) + rank(b)
        and rank(a, b, target) > rank(target)
        and all(rank(side, target) > rank(side) for side in (a, b))
        and all(any(rank(side, scale) == rank(side) for side in (a, b, target)) for scale in scales)
    )
