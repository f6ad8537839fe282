"""The LQ factorization of a few long rows."""

from dataclasses import dataclass
from typing import NamedTuple

from ..codegen.code import Code, Word
from ..codegen.values import Index, Precision, Value, Variable
from ..codegen.vector import reduce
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

    Its products are dot products of a few rows with a few reflectors, so nothing needs packing.
    """

    precision: Precision
    parts: int

    def emit(self, code: Code) -> None:
        args, field = code.arguments(PanelArguments), Field(code, self.precision, self.parts)
        lanes, start = field.lanes, field.planes(args.address, args.plane_stride)
        has_room = code.target.tile_rows * code.target.tile_vectors >= 16 and self.parts == 1
        height = ROW_MULTIPLE if has_room else ROW_MULTIPLE // 2
        t, lower, gram = (args.length + args.side * number for number in range(3))

        def row(number: Index) -> Planes:
            return start + code.integer(number * args.row_stride)

        def block(top: Value) -> list[Planes]:
            return [row(top + i) for i in range(height)]

        def dots(rows: list[Planes], reflectors: list[Planes]) -> list[list[Number]]:
            sums = [[Running(field.zeros) for _ in reflectors] for _ in rows]
            for column in code.range(0, args.length, lanes):
                others = [v.vector(column).conj() for v in reflectors]
                for target_row, totals in zip(rows, sums, strict=True):
                    vector = target_row.vector(column)
                    for total, other in zip(totals, others, strict=True):
                        total.add(vector, other)
            return [[total.get().lane_sum() for total in totals] for totals in sums]

        def subtract(rows: list[Planes], weights: list[list[Number]], reflectors: list[Planes]) -> None:
            for column in code.range(0, args.length, lanes):
                others = [v.vector(column) for v in reflectors]
                for target_row, factors in zip(rows, weights, strict=True):
                    vector = target_row.vector(column)
                    for factor, other in zip(factors, others, strict=True):
                        vector = vector.plus(-factor, other)
                    target_row[column] = vector

        def make_reflector(number: Value) -> None:
            v = row(number)
            head = v[number]
            for column in code.range(0, number + 1):
                v[lower + column] = v[column]
                v[column] = field.zero
            squares = Variable(field.zeros.parts[0])
            for column in code.range(0, args.length, lanes):
                squares.set(v.vector(column).plus_square(squares))
            first, scale, beta = field.reflection(head, reduce(squares.get(), Value.__add__))
            for column in code.range(0, args.length, lanes):
                v[column] = v.vector(column) * scale
            v[number], v[lower + number] = first, beta

        for top in code.range(0, args.rows, height):
            reflectors = block(top)
            for i in range(height):
                make_reflector(top + i)
                products = dots(reflectors[:i] + reflectors[i + 1 :], [reflectors[i]])
                for earlier, (product,) in zip(reflectors[:i], products, strict=False):
                    earlier[gram + top + i] = product
                if i + 1 < height:
                    subtract(reflectors[i + 1 :], products[i:], [reflectors[i]])
            for other in code.range(0, args.rows, height):
                with code.when(~other.equals(top)):
                    rows = block(other)
                    weights = dots(rows, reflectors)
                    with code.either(other < top) as (earlier_rows, later_rows):
                        with earlier_rows:
                            for into, line in zip(rows, weights, strict=True):
                                for j, product in enumerate(line):
                                    into[gram + top + j] = product
                        with later_rows:
                            for line in weights:
                                for j in range(height):
                                    for i in range(j):
                                        line[j] = line[j].plus(-line[i], reflectors[i][gram + top + j])
                            subtract(rows, weights, reflectors)

        # T is the inverse of the upper triangle of V V^H with ones on its diagonal.
        one = Number(field.zero.parts[0] + 1.0, *field.zero.parts[1:])
        for done in code.range(0, args.rows):
            number = args.rows - 1 - done
            into = row(number)
            for column in code.range(number // lanes * lanes, args.rows, lanes):
                total = Running(field.zeros)
                for later in code.range(number + 1, (column + lanes).min(args.rows)):
                    total.add(-into[gram + later], row(later).vector(t + column))
                into[t + column] = total
            into[t + number] = one
