"""The values that pass between the pieces of a program, and the memory that the pieces share."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import islpy as isl

from ..polytopes.affine import DIM, PARAM
from ..polytopes.counting import count
from ..tracing.tree import Array, Item
from .footprints import Footprints, Use

OUTSIDE = -1
"""The piece number that stands for the entry function's caller."""
Time: TypeAlias = tuple[int | str, ...]
"""A piece's lexicographic schedule: its position at each level of the tree, and each loop's counter."""


class DataFlow(NamedTuple):
    """All the values that one piece writes and that the same pieces read."""

    array: Array
    writer: int
    readers: frozenset[int]
    bytes: int


def flows_between(pieces: Sequence[tuple[Item, Time]], footprints: Footprints) -> list[DataFlow]:
    """Exact dataflow by isl. Each write of an element is a new value, and only values that are read count."""
    depth = max((len(time) for _, time in pieces), default=0)

    def when(name: str, stage: int, time: Time) -> isl.UnionMap:
        timestamp = ", ".join(map(str, (stage, *time, *[0] * (depth - len(time)))))
        return isl.UnionMap(f"{{ {name}[{', '.join(_counters(time))}] -> [{timestamp}] }}")

    result = []
    for array in footprints.arrays(footprints.root):

        def accesses(number: int, use: Use, array: Array = array) -> isl.UnionMap:
            item, time = pieces[number]
            points = footprints.bounded(footprints.of(item, array, use), array).intersect_params(item.domain)
            return _relation(f"p{number}", _counters(time), points)

        everything = footprints.in_any_run(footprints.root, array, "read", "written")
        order = when("before", -1, ()).union(when("after", 1, ()))
        reads = _relation("after", [], everything) if array.outlives else isl.UnionMap("{ }")
        writes = _relation("before", [], everything) if array.is_input else isl.UnionMap("{ }")
        for number, (item, time) in enumerate(pieces):
            if array in footprints.arrays(item):
                order = order.union(when(f"p{number}", 0, time))
                reads = reads.union(accesses(number, "exposed"))
                writes = writes.union(accesses(number, "written"))
        problem = isl.UnionAccessInfo.from_sink(reads).set_must_source(writes).set_schedule_map(order)
        maps: list[isl.Map] = []
        problem.compute_flow().get_full_must_dependence().foreach_map(maps.append)
        read_by: defaultdict[int, list[tuple[int, isl.Set]]] = defaultdict(list)
        for dependence in maps:  # writer -> [reader -> element]
            names = (
                side.get_tuple_name(isl.dim_type.in_) for side in (dependence, dependence.range().unwrap())
            )
            writer, reader = (int(name[1:]) if name[0] == "p" else OUTSIDE for name in names)
            if writer != reader:
                read_by[writer].append((reader, dependence.range_factor_range().wrap().flatten().coalesce()))
        for writer in sorted(read_by):
            weight = 1 if writer == OUTSIDE else pieces[writer][0].weight
            for readers, elements in _partition(sorted(read_by[writer], key=lambda pair: pair[0])).items():
                size = round(elements * footprints.layouts[array].unit * weight)
                result += [DataFlow(array, writer, readers, size)] if size else []
    return result


def shared_bytes_of(pieces: Sequence[Item], footprints: Footprints) -> Counter[frozenset[int]]:
    """For each set of pieces, the bytes that all of them use and no other piece does."""
    result: Counter[frozenset[int]] = Counter()
    for array in footprints.arrays(footprints.root):
        users = [(number, item) for number, item in enumerate(pieces) if array in footprints.arrays(item)]
        used = ((number, footprints.in_any_run(item, array, "read", "written")) for number, item in users)
        for numbers, elements in _partition(used).items():
            result[numbers] += elements * footprints.layouts[array].unit
    return result


def _counters(time: Time) -> list[str]:
    return [coordinate for coordinate in time if isinstance(coordinate, str)]


def _relation(name: str, counters: list[str], points: isl.Set) -> isl.UnionMap:
    """The access relation: from a piece's iterations to the elements that each touches."""
    points = points.align_params(isl.Set(f"[{', '.join(counters)}] -> {{ : }}").get_space())
    points = points.project_out(PARAM, len(counters), points.dim(PARAM) - len(counters))
    points = points.detect_equalities().coalesce()
    relation = isl.Map.from_range(points).move_dims(isl.dim_type.in_, 0, PARAM, 0, len(counters))
    return isl.UnionMap.from_map(
        relation.set_tuple_name(isl.dim_type.in_, name).set_tuple_name(DIM, "element")
    )


def _partition(sets: Iterable[tuple[int, isl.Set]]) -> dict[frozenset[int], int]:
    """The size of each region of the sets' Venn diagram, keyed by the numbers of the sets that contain it."""
    regions: dict[frozenset[int], isl.Set] = {}
    for number, points in sets:
        rest = points
        for members, region in list(regions.items()):
            if not region.is_disjoint(points):
                regions[members | {number}] = region.intersect(points).coalesce()
                rest = rest.subtract(region).coalesce()
                if (left := region.subtract(points).coalesce()).is_empty():
                    del regions[members]
                else:
                    regions[members] = left
        if not rest.is_empty():
            regions[frozenset([number])] = rest
    return {members: count(region) for members, region in regions.items()}
