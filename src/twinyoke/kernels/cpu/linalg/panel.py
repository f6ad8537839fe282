"""The LQ factorization of a few long rows."""

from dataclasses import dataclass
from typing import NamedTuple

from ..codegen.code import Code, Word
from ..codegen.values import Index, Value, Variable
from ..codegen.vector import reduce
from .dense import Precision
from .planar import Field, Number, Planes, Running

ROW_MULTIPLE = 4


class PanelArguments(NamedTuple):
    address: Word
    """Each row is `length` entries of the panel, and three times `side` zeros that become T, L and V V^H."""
    plane_stride: Word
    row_stride: Word
    rows: Word
    """A multiple of ROW_MULTIPLE."""
    length: Word
    side: Word
    """Both are whole vectors, and at least `rows`."""


@dataclass(frozen=True)
class Panel:
    """Replace the rows A by their reflectors V, where A H_1 H_2 ... = A (I - V^H T V) = [L 0].

    A few rows meet a few reflectors at a time, along the rows, so nothing needs packing.
    """

    precision: Precision
    parts: int

    def __str__(self) -> str:
        return f"Householder panels ({'complex ' * (self.parts - 1)}{self.precision})"

    def emit(self, code: Code) -> None:
        given, field = code.arguments(PanelArguments), Field(code, self.precision, self.parts)
        lanes, start = field.lanes, field.planes(given.address, given.plane_stride)
        has_room = code.target.tile_rows * code.target.tile_vectors >= 16 and self.parts == 1
        height = ROW_MULTIPLE if has_room else ROW_MULTIPLE // 2
        t, lower, gram = (given.length + given.side * number for number in range(3))

        def row(number: Index) -> Planes:
            return start + code.integer(number * given.row_stride)

        def block(top: Value) -> list[Planes]:
            return [row(top + i) for i in range(height)]

        def dots(rows: list[Planes], reflectors: list[Planes]) -> list[list[Number]]:
            sums = [[Running(field.zeros) for _ in reflectors] for _ in rows]
            for column in code.range(0, given.length, lanes):
                others = [own.vector(column).conj() for own in reflectors]
                for own, totals in zip(rows, sums, strict=True):
                    vector = own.vector(column)
                    for total, other in zip(totals, others, strict=True):
                        total.add(vector, other)
            return [[total.get().lane_sum() for total in totals] for totals in sums]

        def subtract(rows: list[Planes], weights: list[list[Number]], reflectors: list[Planes]) -> None:
            for column in code.range(0, given.length, lanes):
                others = [own.vector(column) for own in reflectors]
                for own, factors in zip(rows, weights, strict=True):
                    vector = own.vector(column)
                    for factor, other in zip(factors, others, strict=True):
                        vector = vector.plus(-factor, other)
                    own[column] = vector

        def make_reflector(number: Value) -> None:
            own = row(number)
            head = own[number]
            for column in code.range(0, number + 1):
                own[lower + column] = own[column]
                own[column] = field.zero
            squares = Variable(field.zeros.parts[0])
            for column in code.range(0, given.length, lanes):
                squares.set(own.vector(column).plus_square(squares))
            first, scale, beta = field.reflection(head, reduce(squares.get(), Value.__add__))
            for column in code.range(0, given.length, lanes):
                own[column] = own.vector(column) * scale
            own[number], own[lower + number] = first, beta

        for top in code.range(0, given.rows, height):
            own = block(top)
            for i in range(height):
                make_reflector(top + i)
                products = dots(own[:i] + own[i + 1 :], [own[i]])
                for earlier, (product,) in zip(own[:i], products, strict=False):
                    earlier[gram + top + i] = product
                if i + 1 < height:
                    subtract(own[i + 1 :], products[i:], [own[i]])
            for other in code.range(0, given.rows, height):
                with code.when(~other.equals(top)):
                    rows = block(other)
                    weights = dots(rows, own)
                    with code.either(other < top) as (earlier_rows, later_rows):
                        with earlier_rows:
                            for into, line in zip(rows, weights, strict=True):
                                for j, product in enumerate(line):
                                    into[gram + top + j] = product
                        with later_rows:
                            for line in weights:
                                for j in range(height):
                                    for i in range(j):
                                        line[j] = line[j].plus(-line[i], own[i][gram + top + j])
                            subtract(rows, weights, own)

        # T is the inverse of the upper triangle of V V^H with ones on its diagonal.
        one = Number(field.zero.parts[0] + 1.0, *field.zero.parts[1:])
        for done in code.range(0, given.rows):
            number = given.rows - 1 - done
            into = row(number)
            for column in code.range(number // lanes * lanes, given.rows, lanes):
                total = Running(field.zeros)
                for later in code.range(number + 1, (column + lanes).min(given.rows)):
                    total.add(-into[gram + later], row(later).vector(t + column))
                into[t + column] = total
            into[t + number] = one
