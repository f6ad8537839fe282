"""Delinearisation: recover the rows and columns of arrays that a program addresses by flat offset.

Any strides give the right sets of elements. The true ones give simple sets: triangles and rectangles.
"""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

import islpy as isl

from ..polytopes import affine
from ..polytopes.affine import Integer
from ..tracing.tree import Array, Call, Node, Statement, walk_all

_MAX_STRIDES = 3


class ArrayLayout(NamedTuple):
    unit: int
    """The bytes of an element."""
    strides: tuple[int, ...]
    """In elements. Each divides the one before it, and the last is 1."""

    def coordinates(self, index: Integer, domain: isl.Set) -> list[Integer]:
        result = []
        for stride in self.strides:
            result.append(coordinate := affine.gist(affine.floor_divide(index, stride), domain))
            index = affine.subtract(index, affine.scale(coordinate, stride))
        return result

    def element(self, offset: Integer, domain: isl.Set) -> Integer:
        return affine.floor_divide(affine.gist(offset, domain), self.unit)

    def points(self, index: Integer, domain: isl.Set) -> isl.Set:
        """The elements at flat `index`, for the values of the counters in `domain`."""
        for axis, coordinate in enumerate(self.coordinates(index, domain)):
            domain = domain.intersect(affine.equal(affine.symbol(f"d{axis}"), coordinate))
        return self._as_dimensions(domain)

    def interval(self, start: int | None = None, end: int | None = None) -> isl.Set:
        """The elements with start <= flat index < end. Without bounds, all elements."""
        axes = [affine.symbol(f"d{axis}") for axis in range(len(self.strides))]
        domain = affine.equal(axes[0], axes[0])
        for axis, outer, stride in zip(axes[1:], self.strides, self.strides[1:], strict=False):
            domain = domain.intersect(affine.between(0, axis, outer // stride))
        if start is not None and end is not None:
            domain = domain.intersect(affine.between(start, self._flat("d"), end))
        return self._as_dimensions(domain).detect_equalities().remove_redundancies()

    def as_index(self, points: isl.Set) -> tuple[Integer, isl.Set]:
        """The inverse of `points`: a flat index and its domain, in new counters y0, y1 and so on."""
        for axis in range(len(self.strides)):
            points = points.set_dim_name(affine.DIM, axis, f"y{axis}")
        return self._flat("y"), points.move_dims(affine.PARAM, 0, affine.DIM, 0, len(self.strides)).params()

    def _flat(self, letter: str) -> Integer:
        index: Integer = 0
        for axis, stride in enumerate(self.strides):
            index = affine.add(index, affine.scale(affine.symbol(f"{letter}{axis}"), stride))
        return index

    def _as_dimensions(self, domain: isl.Set) -> isl.Set:
        points = isl.Set.from_params(domain)
        for axis in range(len(self.strides)):
            position = points.find_dim_by_name(affine.PARAM, f"d{axis}")
            points = points.move_dims(affine.DIM, axis, affine.PARAM, position, 1)
        return points.reset_space(points.get_space().params().add_dims(affine.DIM, len(self.strides)))


def layouts_of(root: Node, hints: set[int]) -> dict[Array, ArrayLayout]:
    """The layout of each array that holds data, not just sizes. A formal array shares its actuals' layout."""
    family: dict[Array, list[Array]] = {}
    offsets: defaultdict[Array, list[Integer]] = defaultdict(list)
    sizes: defaultdict[Array, set[int]] = defaultdict(set)
    kept = set()
    for item in walk_all(root):
        for access in item.accesses if isinstance(item, Statement) else ():
            array = access.array
            family.setdefault(array, [array])
            offsets[array] += [] if access.offset is None else [access.offset]
            sizes[array].add(access.size)
            if array.is_bulk or (access.is_float and access.size):
                kept.add(array)
        for formal, (array, offset) in item.actuals.items() if isinstance(item, Call) else ():
            offsets[array].append(offset)
            both = list(dict.fromkeys(family.get(formal, [formal]) + family.get(array, [array])))
            family |= dict.fromkeys(both, both)
    result: dict[Array, ArrayLayout] = {}
    for array in sorted(kept, key=lambda array: array.number):
        if array not in result:
            members = family[array]
            used = [offset for member in members for offset in offsets[member]]
            widths = (size for member in members for size in sizes[member])
            unit = math.gcd(*widths, *map(_divisor, used)) or 1
            result |= dict.fromkeys(members, ArrayLayout(unit, _strides(used, unit, hints)))
    return result


def _divisor(offset: Integer) -> int:
    """A common divisor of all the values that `offset` takes."""
    if isinstance(offset, int):
        return offset
    values = []
    for _, aff in offset.get_pieces():
        values.append(aff.get_constant_val())
        values += [aff.get_coefficient_val(kind, i) for kind in _VARIABLES for i in range(aff.dim(kind))]
    return math.gcd(*(value.to_python() if value.is_int() else 1 for value in values))


_VARIABLES = affine.PARAM, isl.dim_type.div


def _is_near(stride: int, length: int) -> bool:
    """Whether `stride` fits rows of `length`: it spans whole rows, or moves along a diagonal."""
    return not stride % length or (length > 16 and abs(stride - length) == 1)


def _strides(offsets: list[Integer], unit: int, hints: set[int]) -> tuple[int, ...]:
    """Choose row lengths by the subscripts' votes. `hints`, in elements or bytes, are the candidates."""
    lengths = {hint for hint in hints | {hint // unit for hint in hints if not hint % unit} if hint > 1}
    votes: Counter[int] = Counter()
    for offset in offsets:
        for stride in (abs(slope) // unit for slope in affine.slopes(offset).values()):
            if stride and (length := max((row for row in lengths if _is_near(stride, row)), default=0)):
                votes[length] += 4 if length == stride else 1 if length > 16 else 0
    strides: list[int] = []
    for length in sorted(+votes, key=lambda row: (-votes[row], -row)):
        if len(strides) < _MAX_STRIDES and all(not max(length, kept) % min(length, kept) for kept in strides):
            strides.append(length)
    return (*sorted(strides, reverse=True), 1)
