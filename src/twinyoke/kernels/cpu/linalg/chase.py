"""From a lower band to a lower bidiagonal, by chasing bulges with Householder reflectors.

Sweep s clears column s. Its step t works on the b rows from s + 1 + t b alone, in two blocks of b x b:

    beside the diagonal   takes the last step's right reflector, and gives a left one from its first column
    on the diagonal       takes that, and gives the next right one from its first row

Step t of a sweep needs step t + 1 of the sweep before. A thread takes a few sweeps and moves them down
together, so that their blocks stay in its cache. The next thread follows it with the next few.
"""

from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from ..codegen.code import CACHE_LINE, Code, Word
from ..codegen.values import I64, Index, Value, Variable
from ..codegen.vector import reduce
from .dense import Precision
from .planar import Field, Number, Planes, Running

MOST_TOGETHER = 16
COUNTER_STEP = CACHE_LINE // 8
_SPINS = 4096
"""Looks at another thread's counter before this one offers its core, which that thread may need."""


class ChaseArguments(NamedTuple):
    address: Word
    """Of entry (0, 0). There are `band` rows of zeros after the last, and room for bulges in each row."""
    plane_stride: Word
    row_stride: Word
    size: Word
    band: Word
    first_sweep: Word
    sweeps: Word
    together: Word
    counters: Word
    """Zeros that the threads share, COUNTER_STEP apart: the queue, and then each group's steps done."""
    left: Word
    right: Word
    """Where to keep the reflectors, or zero: a row for each sweep, with its steps side by side."""
    kept_stride: Word
    give_way: Word
    """The address of `sched_yield`, or zero."""


@dataclass(frozen=True)
class Chase:
    precision: Precision
    parts: int
    vectors: int
    """In a row of a block. The last may reach past it."""

    def __str__(self) -> str:
        return f"bulge chasing ({'complex ' * (self.parts - 1)}{self.precision}, {self.vectors} vectors wide)"

    def emit(self, code: Code) -> None:
        given = code.arguments(ChaseArguments)
        steps = _Steps(code, Field(code, self.precision, self.parts), given, self.vectors)
        counters = code.pointer(given.counters, I64)
        for group in code.claims(counters, (given.sweeps + given.together - 1) // given.together):
            first = group * given.together
            count = (given.sweeps - first).min(given.together)
            ahead, own = counters + group * COUNTER_STEP, counters + (group + 1) * COUNTER_STEP
            fronts = (given.size - given.first_sweep - first - 2) // given.band + count
            for front in code.range(0, fronts):
                with code.when(group > 0):
                    spins = Variable(code.integer(0))
                    for _ in code.repeat_while(lambda: ahead.acquire() < front + 2):
                        spins.set(spins + 1)
                        code.call_if_given((spins > _SPINS).select(given.give_way, 0))
                for member in code.range(0, count.min(front + 1)):
                    steps.take(first + member, front - member, member)
                own.release(front + 2 - count)
            own.release(code.integer(2**62))


class _Steps:
    def __init__(self, code: Code, field: Field, given: ChaseArguments, vectors: int) -> None:
        self.code, self.field, self.given = code, field, given
        self.width = vectors * field.lanes
        self.columns = range(0, self.width, field.lanes)
        self.matrix = field.planes(given.address, given.plane_stride)
        self.left, self.rights = field.scratch(self.width), field.scratch(MOST_TOGETHER * self.width)
        self.lane = Value(
            code.builder, ir.Constant(ir.VectorType(I64, field.lanes), list(range(field.lanes)))
        )

    def at(self, row: Index, column: Index) -> Planes:
        return self.matrix + self.code.integer(row * self.given.row_stride + column)

    def load(self, row: Planes) -> list[Number]:
        return [row.vector(column) for column in self.columns]

    def store(self, row: Planes, vectors: list[Number]) -> None:
        for column, vector in zip(self.columns, vectors, strict=True):
            row[column] = vector

    def reflected(self, row: list[Number], v: list[Number]) -> list[Number]:
        total = self.field.zeros
        for own, other in zip(row, v, strict=True):
            total = total.plus(own, other.conj())
        return _plus(row, -total.lane_sum(), v)

    def tail(self, row: list[Number]) -> Value:
        squares = self.field.zeros.parts[0]
        for vector in (row[0].where(self.lane > 0), *row[1:]):
            squares = vector.plus_square(squares)
        return reduce(squares, Value.__add__)

    def take(self, number: Value, step: Value, member: Value) -> None:
        code, given = self.code, self.given
        top = given.first_sweep + number + 1 + step * given.band
        right = self.rights + member * self.width
        with code.when(top < given.size):
            with code.either(step.equals(0)) as (start, later):
                with start:
                    self.clear_column(top)
                with later:
                    self.beside_diagonal(top, right)
            self.on_diagonal(top, right)
            with code.when(given.left > 0):
                place = (number * given.kept_stride + step * given.band) * self.field.parts
                kept_left, kept_right = (
                    self.field.planes(own, 1) + place for own in (given.left, given.right)
                )
                for i in code.range(0, given.band):
                    kept_left[i * self.field.parts], kept_right[i * self.field.parts] = self.left[i], right[i]

    def make_left(self) -> tuple[Number, Value, Number]:
        """Turn the conjugated column in `left` into its reflector."""
        column = self.load(self.left)
        first, scale, beta = self.field.reflection(self.left[0], self.tail(column))
        self.store(self.left, [vector * scale for vector in column])
        self.left[0] = first
        return first, scale, beta.conj()

    def clear_column(self, top: Value) -> None:
        for i in self.code.range(0, self.given.band):
            entry = self.at(top + i, top - 1)
            self.left[i], entry[0] = entry[0].conj(), self.field.zero
        self.at(top, top - 1)[0] = self.make_left()[2]

    def beside_diagonal(self, top: Value, right: Planes) -> None:
        code, band, zeros = self.code, self.given.band, self.field.zeros
        v, corner = self.load(right), self.at(top, top - band)
        # The left reflector is the first column, scaled, so its product with the block is summed meanwhile.
        sums = [Running(zeros) for _ in self.columns]
        for i in code.range(0, band):
            place = corner + i * self.given.row_stride
            row = self.reflected(self.load(place), v)
            self.store(place, row)
            self.left[i] = entry = row[0].map(lambda part: part.lane(0)).conj()
            for total, vector in zip(sums, row, strict=True):
                total.add(entry.where(i > 0), vector)
        first, scale, beta = self.make_left()
        w = _plus([total.get() * scale for total in sums], first, self.load(corner))
        w[-1] = w[-1].where(self.lane + self.columns[-1] < band)
        for i in code.range(0, band):
            place = corner + i * self.given.row_stride
            head, *others = _plus(self.load(place), -self.left[i].conj(), w)
            self.store(place, [head.where(self.lane > 0), *others])
        corner[0] = beta

    def on_diagonal(self, top: Value, right: Planes) -> None:
        """Right of this block there are only zeros."""
        code, band, corner = self.code, self.given.band, self.at(top, top)
        sums = [Running(self.field.zeros) for _ in self.columns]
        for i in code.range(0, band):
            factor = self.left[i]
            for total, vector in zip(sums, self.load(corner + i * self.given.row_stride), strict=True):
                total.add(factor, vector)
        w = [total.get() for total in sums]
        row = _plus(self.load(corner), -self.left[0].conj(), w)
        first, scale, beta = self.field.reflection(row[0].map(lambda part: part.lane(0)), self.tail(row))
        v = [vector * scale for vector in row]
        v[0] = Number(*((self.lane > 0).select(*pair) for pair in zip(v[0].parts, first.parts, strict=True)))
        self.store(right, v)
        self.store(corner, [self.field.zeros] * len(v))
        corner[0] = beta
        for i in code.range(1, band):
            place = corner + i * self.given.row_stride
            self.store(place, self.reflected(_plus(self.load(place), -self.left[i].conj(), w), v))


def _plus(row: list[Number], factor: Number, other: list[Number]) -> list[Number]:
    return [own.plus(factor, vector) for own, vector in zip(row, other, strict=True)]
