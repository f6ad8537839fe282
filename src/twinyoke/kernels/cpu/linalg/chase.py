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
from ..codegen.values import I64, Index, Precision, Value, Variable
from ..codegen.vector import reduce
from .planar import Field, Number, Planes, Running

MAX_GROUP = 16
COUNTER_STRIDE = CACHE_LINE // 8
_SPINS = 4096
"""Polls of another thread's counter before this one yields its core, which that thread may need."""


class ChaseArguments(NamedTuple):
    address: Word
    """Of entry (0, 0). There are `band` rows of zeros after the last, and room for bulges in each row."""
    plane_stride: Word
    row_stride: Word
    size: Word
    band: Word
    first_sweep: Word
    sweeps: Word
    group_size: Word
    """How many sweeps a thread moves down together."""
    counters: Word
    """Zeros that the threads share, COUNTER_STRIDE apart: the queue, and then each group's steps done."""
    left: Word
    right: Word
    """Where to keep the reflectors, or zero: a row for each sweep, with its steps side by side."""
    kept_stride: Word
    sched_yield: Word
    """The address of `sched_yield`, or zero."""


@dataclass(frozen=True)
class Chase:
    precision: Precision
    parts: int
    vectors: int
    """SIMD vectors in a row of a block. The last may overrun the row."""

    def emit(self, code: Code) -> None:
        args = code.arguments(ChaseArguments)
        steps = _Steps(code, Field(code, self.precision, self.parts), args, self.vectors)
        counters = code.pointer(args.counters, I64)
        for group in code.claims(counters, (args.sweeps + args.group_size - 1) // args.group_size):
            first = group * args.group_size
            count = (args.sweeps - first).min(args.group_size)
            ahead, progress = counters + group * COUNTER_STRIDE, counters + (group + 1) * COUNTER_STRIDE
            fronts = (args.size - args.first_sweep - first - 2) // args.band + count
            for front in code.range(0, fronts):
                with code.when(group > 0):
                    spins = Variable(code.integer(0))
                    for _ in code.repeat_while(lambda: ahead.acquire() < front + 2):
                        spins.set(spins + 1)
                        code.call_if_given((spins > _SPINS).select(args.sched_yield, 0))
                for member in code.range(0, count.min(front + 1)):
                    steps.take(first + member, front - member, member)
                progress.release(front + 2 - count)
            progress.release(code.integer(2**62))


class _Steps:
    def __init__(self, code: Code, field: Field, args: ChaseArguments, vectors: int) -> None:
        self.code, self.field, self.args = code, field, args
        self.width = vectors * field.lanes
        self.columns = range(0, self.width, field.lanes)
        self.matrix = field.planes(args.address, args.plane_stride)
        self.left, self.rights = field.scratch(self.width), field.scratch(MAX_GROUP * self.width)
        self.lane = Value(
            code.builder, ir.Constant(ir.VectorType(I64, field.lanes), list(range(field.lanes)))
        )

    def at(self, row: Index, column: Index) -> Planes:
        return self.matrix + self.code.integer(row * self.args.row_stride + column)

    def load(self, row: Planes) -> list[Number]:
        return [row.vector(column) for column in self.columns]

    def store(self, row: Planes, vectors: list[Number]) -> None:
        for column, vector in zip(self.columns, vectors, strict=True):
            row[column] = vector

    def reflected(self, row: list[Number], v: list[Number]) -> list[Number]:
        total = self.field.zeros
        for vector, other in zip(row, v, strict=True):
            total = total.plus(vector, other.conj())
        return _plus(row, -total.lane_sum(), v)

    def tail(self, row: list[Number]) -> Value:
        squares = self.field.zeros.parts[0]
        for vector in (row[0].where(self.lane > 0), *row[1:]):
            squares = vector.plus_square(squares)
        return reduce(squares, Value.__add__)

    def take(self, number: Value, step: Value, member: Value) -> None:
        code, args = self.code, self.args
        top = args.first_sweep + number + 1 + step * args.band
        right = self.rights + member * self.width
        with code.when(top < args.size):
            with code.either(step.equals(0)) as (start, later):
                with start:
                    self.clear_column(top)
                with later:
                    self.beside_diagonal(top, right)
            self.on_diagonal(top, right)
            with code.when(args.left > 0):
                place = (number * args.kept_stride + step * args.band) * self.field.parts
                kept_left, kept_right = (
                    self.field.planes(side, 1) + place for side in (args.left, args.right)
                )
                for i in code.range(0, args.band):
                    kept_left[i * self.field.parts], kept_right[i * self.field.parts] = self.left[i], right[i]

    def make_left(self) -> tuple[Number, Value, Number]:
        """Turn the conjugated column in `left` into its reflector."""
        column = self.load(self.left)
        first, scale, beta = self.field.reflection(self.left[0], self.tail(column))
        self.store(self.left, [vector * scale for vector in column])
        self.left[0] = first
        return first, scale, beta.conj()

    def clear_column(self, top: Value) -> None:
        for i in self.code.range(0, self.args.band):
            entry = self.at(top + i, top - 1)
            self.left[i], entry[0] = entry[0].conj(), self.field.zero
        self.at(top, top - 1)[0] = self.make_left()[2]

    def beside_diagonal(self, top: Value, right: Planes) -> None:
        code, band, zeros = self.code, self.args.band, self.field.zeros
        v, corner = self.load(right), self.at(top, top - band)
        # The left reflector is the first column, scaled, so its product with the block is summed meanwhile.
        sums = [Running(zeros) for _ in self.columns]
        for i in code.range(0, band):
            place = corner + i * self.args.row_stride
            row = self.reflected(self.load(place), v)
            self.store(place, row)
            self.left[i] = entry = row[0].map(lambda part: part.lane(0)).conj()
            for total, vector in zip(sums, row, strict=True):
                total.add(entry.where(i > 0), vector)
        first, scale, beta = self.make_left()
        w = _plus([total.get() * scale for total in sums], first, self.load(corner))
        w[-1] = w[-1].where(self.lane + self.columns[-1] < band)
        for i in code.range(0, band):
            place = corner + i * self.args.row_stride
            head, *others = _plus(self.load(place), -self.left[i].conj(), w)
            self.store(place, [head.where(self.lane > 0), *others])
        corner[0] = beta

    def on_diagonal(self, top: Value, right: Planes) -> None:
        """Right of this block there are only zeros."""
        code, band, corner = self.code, self.args.band, self.at(top, top)
        sums = [Running(self.field.zeros) for _ in self.columns]
        for i in code.range(0, band):
            factor = self.left[i]
            for total, vector in zip(sums, self.load(corner + i * self.args.row_stride), strict=True):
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
            place = corner + i * self.args.row_stride
            self.store(place, self.reflected(_plus(self.load(place), -self.left[i].conj(), w), v))


def _plus(row: list[Number], factor: Number, other: list[Number]) -> list[Number]:
    return [a.plus(factor, b) for a, b in zip(row, other, strict=True)]
