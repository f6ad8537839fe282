"""The elements that each part of a program reads and writes, for any pass of the loops around it."""

import functools
from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias

import islpy as isl

from ..polytopes import affine
from ..polytopes.affine import Integer
from ..polytopes.counting import count
from ..tracing.tree import Access, Array, Call, Item, Node, Statement
from .layout import ArrayLayout

Use: TypeAlias = Literal["read", "written", "exposed", "needed", "replaced", "located"]
"""
exposed: upward-exposed, that is, read before the part itself writes it.
needed, replaced: like exposed and written, but ignoring reductions (values that are only added to).
located: read or written at a known subscript.
"""
_KILLED_BY: dict[Use, Use] = {"exposed": "written", "needed": "replaced"}


class Footprints:
    """Sets of array elements. If `coarse`, each subscript is widened to the interval between its extremes."""

    def __init__(self, root: Node, layouts: dict[Array, ArrayLayout], coarse: bool) -> None:
        self.root, self.layouts, self.coarse = root, layouts, coarse
        self.arrays = functools.cache(self._arrays)
        self.of = functools.cache(self._of)
        self.distinct_bytes = functools.cache(self._distinct_bytes)
        self.summed_bytes = functools.cache(self._summed_bytes)
        self.is_sequential = functools.cache(self._is_sequential)
        self._points: dict[tuple[Statement, ArrayLayout, str, int], isl.Set] = {}

    def _arrays(self, item: Item) -> dict[Array, bool]:
        """The arrays that `item` uses, each with whether `item` writes it."""
        if isinstance(item, Statement):
            pairs = [
                (access.array, access.writes) for access in item.accesses if access.array in self.layouts
            ]
        elif isinstance(item, Call):
            inner = self.arrays(item.body).items()
            pairs = [(item.actuals.get(array, (array,))[0], writes) for array, writes in inner]
        else:
            pairs = [pair for child in item.items for pair in self.arrays(child).items()]
        return {array: False for array, _ in pairs} | {array: True for array, writes in pairs if writes}

    def data(self, item: Item) -> list[Array]:
        """The arrays that `item` uses, without the scalar locals that merely live in memory."""
        return [array for array in self.arrays(item) if array.is_bulk or array.is_input]

    def _of(self, item: Item, array: Array, use: Use) -> isl.Set:
        writes = self.arrays(item).get(array)
        if writes is None or (not writes and use in ("written", "replaced")):
            return self._nothing(array)
        if not writes and use in _KILLED_BY:
            return self.of(item, array, "read")
        if isinstance(item, Call):
            return self._union(array, self._called(item, array, use))
        points = self.per_pass(item, array, use)
        if isinstance(item, Statement) or not item.counter:
            return points
        if use in _KILLED_BY and not points.is_empty():
            points = points.subtract(self._earlier(item, array, _KILLED_BY[use]))
        return self._union(array, [affine.project(points, item.counter)])

    def per_pass(self, item: Statement | Node, array: Array, use: Use) -> isl.Set:
        """The elements that `item` uses; for a loop, in the one pass that its counter names."""

        def parts(use: Use) -> Iterator[isl.Set]:
            if isinstance(item, Node):
                return (self.of(child, array, use) for child in item.items if array in self.arrays(child))
            return (
                self.accessed(item, access) if _is_used(access, use) else self._nothing(array)
                for access in item.accesses
                if access.array is array
            )

        if use not in _KILLED_BY:
            return self._union(array, parts(use))
        result = killed = self._nothing(array)
        for reads, writes in zip(parts(use), parts(_KILLED_BY[use]), strict=True):
            result, killed = result.union(reads.subtract(killed)), killed.union(writes).coalesce()
        return self._union(array, [result])

    def _earlier(self, loop: Node, array: Array, use: Use) -> isl.Set:
        """The elements used in all the passes before the one that the loop's counter names."""
        before = affine.less(affine.symbol("earlier"), affine.symbol(loop.counter))
        points = affine.rename(self.per_pass(loop, array, use), loop.counter, "earlier")
        return affine.project(points.intersect_params(before), "earlier").coalesce()

    def _is_sequential(self, loop: Node) -> bool:
        """Whether the loop has a loop-carried dependence. Reductions do not count."""
        return (
            loop.carries
            or not loop.counter
            or any(
                not self.per_pass(loop, array, "needed").is_disjoint(self._earlier(loop, array, "written"))
                for array, writes in self.arrays(loop).items()
                if writes
            )
        )

    def accessed(self, statement: Statement, access: Access) -> isl.Set:
        layout, domain = self.layouts[access.array], statement.domain
        if access.offset is None:
            size = access.array.size
            points = layout.interval(0, -(-size // layout.unit)) if size else layout.interval()
            return self._without(points.intersect_params(domain), statement.inner_counters)
        if (key := (statement, layout, str(access.offset), access.size)) not in self._points:
            index = layout.element(access.offset, domain)
            if access.size > layout.unit:
                index = affine.add(index, part := affine.symbol("part"))
                domain = domain.intersect(affine.between(0, part, access.size // layout.unit))
            self._points[key] = self._at(layout, index, domain, (*statement.inner_counters, "part"))
        return self._points[key]

    def _at(self, layout: ArrayLayout, index: Integer, domain: isl.Set, hidden: Iterable[str]) -> isl.Set:
        if not self.coarse:
            return self._without(layout.points(index, domain), hidden)
        low, high = affine.extremes(index, domain) or (0, -1)
        return layout.interval(low, high + 1)

    def _called(self, call: Call, array: Array, use: Use) -> Iterator[isl.Set]:
        layout = self.layouts[array]
        for formal in self.arrays(call.body):
            actual, offset = call.actuals.get(formal, (formal, 0))
            if actual is not array or (points := self.of(call.body, formal, use)).is_empty():
                continue
            if not points.is_bounded():
                yield layout.interval().intersect_params(call.domain)
                continue
            for part in points.get_basic_sets():
                index, domain = layout.as_index(isl.Set.from_basic_set(part))
                index = affine.add(index, layout.element(offset, call.domain))
                coordinates = (f"y{axis}" for axis in range(len(layout.strides)))
                yield self._at(layout, index, domain.intersect(call.domain), coordinates)

    @staticmethod
    def _without(points: isl.Set, counters: Iterable[str]) -> isl.Set:
        return functools.reduce(affine.project, counters, points)

    def _nothing(self, array: Array) -> isl.Set:
        return _empty(len(self.layouts[array].strides))

    def _union(self, array: Array, parts: Iterable[isl.Set]) -> isl.Set:
        return simplified(functools.reduce(isl.Set.union, parts, self._nothing(array)))

    def bounded(self, points: isl.Set, array: Array) -> isl.Set:
        """Bound a set that has an unknown subscript: by the array's size, or else by its known subscripts."""
        if points.is_bounded():
            return points
        size, layout = array.size, self.layouts[array]
        whole = layout.interval(0, size // layout.unit) if size else self.of(self.root, array, "located")
        return points.intersect(whole)

    def in_any_run(self, item: Item, array: Array, *uses: Use) -> isl.Set:
        """The elements that `item` uses for any values of the enclosing loops' counters."""
        points = self._union(array, (self.of(item, array, use) for use in uses))
        return self.bounded(simplified(points.project_out_all_params()), array)

    def _distinct_bytes(self, item: Item, array: Array, *uses: Use) -> int:
        return count(self.in_any_run(item, array, *uses)) * self.layouts[array].unit

    def _summed_bytes(self, item: Item, *uses: Use) -> float:
        """The distinct bytes that one run uses, summed over all arrays and runs."""
        total = 0
        for array in self.arrays(item):
            points = self._union(array, (self.of(item, array, use) for use in uses))
            points = self.bounded(points, array).intersect_params(item.domain)
            total += count(points, sorted(affine.symbols(item.domain))) * self.layouts[array].unit
        return float(total * item.weight)


@functools.cache
def _empty(axes: int) -> isl.Set:
    return isl.Set.empty(isl.Space.set_alloc(isl.DEFAULT_CONTEXT, 0, axes))


def _is_used(access: Access, use: Use) -> bool:
    if use == "located":
        return access.offset is not None
    if access.offset is None and use not in ("written", "replaced"):
        return True  # A write at an unknown subscript may miss any element, so it counts as a read too.
    if use in ("needed", "replaced") and access.accumulates:
        return False
    return access.writes == (use in ("written", "replaced"))


def simplified(points: isl.Set) -> isl.Set:
    points = points.coalesce()
    if points.n_basic_set() > 1 and (hull := isl.Set.from_basic_set(points.simple_hull())).is_subset(points):
        return hull
    return points
