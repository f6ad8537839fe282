"""Row programs: all that a model does to one token between two products.

A program is a list of steps over numbered slots of floats. A slot is scratch, or else comes with the launch:
a buffer that has a row for each token, or a tensor that all tokens share. Sizes are part of the program, so
one compiled kernel serves the same place in every layer.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeAlias

from ..codegen import elementary
from ..codegen.code import Code, Word
from ..codegen.rows import STORED_AS, DType, widened
from ..codegen.values import F32, I8, I32, I64, Index, Pointer, Value, Variable
from ..codegen.vector import reduce
from ..matmul.int8 import activation_words, write_activations

FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "clamp_min": Value.max,
    "clamp_max": Value.min,
    "rsqrt": lambda x: 1.0 / x.sqrt(),
    "sqrt": Value.sqrt,
    "relu": lambda x: x.max(0.0),
    "silu": lambda x: x / (elementary.exp(-x) + 1.0),
    "gelu": elementary.gelu,
    "gelu_tanh": lambda x: x * elementary.sigmoid((x * x).fma(0.044715, 1.0) * x * math.sqrt(8 / math.pi)),
    "softplus": lambda x: x.max(0.0) + elementary.log1p(elementary.exp(-abs(x))),
    "sigmoid": elementary.sigmoid,
    "tanh": elementary.tanh,
    "erf": elementary.erf,
    "exp": elementary.exp,
    "sin": elementary.sin,
    "cos": elementary.cos,
}
"""By torch's names, but for `gelu_tanh`."""

Reduction: TypeAlias = Literal["sum", "amax"]
_REDUCTIONS: dict[Reduction, tuple[Callable[[Value, Value], Value], float]] = {
    "sum": (Value.__add__, 0.0),
    "amax": (Value.max, -math.inf),
}
"""How to combine two values, and the value that changes nothing."""


@dataclass(frozen=True)
class Place:
    """Element (group, column) of a loop is at offset + group * group_stride + column * stride in the slot."""

    slot: int
    offset: int = 0
    group_stride: int = 0
    stride: int = 1
    """0 for a value that is the same in all columns."""


@dataclass(frozen=True)
class Apply:
    function: str
    operands: tuple[Expression, ...]


Expression: TypeAlias = Place | Apply | float


class Slot(NamedTuple):
    """A launch's argument for each slot that is not scratch."""

    address: Word
    row_bytes: Word
    """0 if all tokens share it."""


class Step(Protocol):
    """A frozen dataclass."""

    def emit(self, code: Code, slots: list[Pointer]) -> None: ...


def vectors(code: Code, width: int, each: Callable[[Index, int], None]) -> None:
    """Call `each` with the first column and the lanes of vectors that cover `width`."""
    whole = width - width % code.lanes
    for column in code.range(0, whole, code.lanes) if whole else ():
        each(column, code.lanes)
    if whole < width:
        each(whole, width - whole)


def load_strided(first: Pointer, stride: int, lanes: int) -> Value:
    if stride == 0:
        return first[0].splat(lanes)
    whole = first.load(0, (lanes - 1) * stride + 1)
    return whole if stride == 1 else whole.shuffle(whole, range(0, lanes * stride, stride))


@dataclass(frozen=True)
class Loop:
    """into[group, column] = value; or with a reduction, into[group] = that of the group's values."""

    groups: int
    width: int
    value: Expression
    into: Place
    reduction: Reduction | None = None

    def emit(self, code: Code, slots: list[Pointer]) -> None:
        for group in code.range(0, self.groups):
            self._group(code, slots, group)

    def _group(self, code: Code, slots: list[Pointer], group: Value) -> None:
        def start(place: Place) -> Pointer:
            return slots[place.slot] + (group * place.group_stride + place.offset)

        def evaluate(expression: Expression, column: Index, lanes: int) -> Value:
            if isinstance(expression, Apply):
                return FUNCTIONS[expression.function](
                    *(evaluate(x, column, lanes) for x in expression.operands)
                )
            if not isinstance(expression, Place):
                return code.real(expression).splat(lanes)
            return load_strided(start(expression) + column * expression.stride, expression.stride, lanes)

        combine, neutral = _REDUCTIONS[self.reduction or "sum"]
        into, total = start(self.into), Variable(code.vector(neutral))

        def each(column: Index, lanes: int) -> None:
            value = evaluate(self.value, column, lanes)
            if self.reduction:
                order = [min(lane, lanes) for lane in range(code.lanes)]
                total.set(combine(total, value.shuffle(value.like(neutral), order)))
            elif self.into.stride == 1:
                into[column] = value
            else:
                for lane in range(lanes):
                    into[(column + lane) * self.into.stride] = value.lane(lane)

        vectors(code, self.width, each)
        if self.reduction:
            into[0] = reduce(total.get(), combine)


@dataclass(frozen=True)
class Lookup:
    """Copy `count` rows of a table. The launcher must know that the indices are within it."""

    table: int
    indices: Place
    count: int
    dtype: DType
    width: int
    into: int

    def emit(self, code: Code, slots: list[Pointer]) -> None:
        for place in code.range(0, self.count):
            number = slots[self.indices.slot][place + self.indices.offset].convert("fptosi", I64)
            row = slots[self.table].view(STORED_AS[self.dtype]) + number * self.width

            def each(column: Index, lanes: int) -> None:
                slots[self.into][place * self.width + column] = widened(row.load(column, lanes), self.dtype)

            vectors(code, self.width, each)


@dataclass(frozen=True)
class Largest:
    """The `count` largest of `width` values in falling order, and after them their indices.

    Values are compared by their bits, so the indices are distinct and in range even if some values are NaN.
    """

    source: int
    width: int
    count: int
    into: int

    def emit(self, code: Code, slots: list[Pointer]) -> None:
        source, into, keys, taken = (
            slots[self.source],
            slots[self.into],
            code.scratch(self.width, I32),
            -(2**31),
        )

        def each(column: Index, lanes: int) -> None:
            bits = source.load(column, lanes).bits_as(I32)
            keys[column] = (bits < 0).select(bits.apply("xor", 2**31 - 1), bits).max(taken + 1)

        vectors(code, self.width, each)
        for place in code.range(0, self.count):
            best, largest = Variable(code.integer(0)), Variable(keys[0])
            for index in code.range(1, self.width):
                best.set((keys[index] > largest).select(index, best))
                largest.set(largest.max(keys[index]))
            into[place], into[place + self.count] = source[best.get()], best.convert("sitofp", F32)
            keys[best.get()] = taken


@dataclass(frozen=True)
class Quantize:
    """Rotate and round each of `groups` rows, for an int8 product or as int8 queries. Overwrites `source`."""

    source: int
    groups: int
    width: int
    block: int
    """Elements that share a scale."""
    passes: int
    into: int

    def emit(self, code: Code, slots: list[Pointer]) -> None:
        size = self.passes * activation_words(code.target, self.width, self.block)
        for group in code.range(0, self.groups):
            x, into = slots[self.source] + group * self.width, slots[self.into] + group * size
            write_activations(code, x, self.width, self.block, into, self.passes)


class Arguments(NamedTuple):
    """The `Slot`s follow these."""

    rows: Word
    rows_per_task: Word


@dataclass(frozen=True)
class RowProgram:
    slots: tuple[int | None, ...]
    """How many floats of scratch each is, or None if it comes with the launch."""
    steps: tuple[Step, ...]

    def emit(self, code: Code) -> None:
        arguments = code.arguments(Arguments)
        memories = [code.arguments(Slot) if size is None else code.scratch(size) for size in self.slots]
        for task in code.tasks():
            first = task * arguments.rows_per_task
            for row in code.range(first, arguments.rows.min(first + arguments.rows_per_task)):
                slots = [
                    (code.pointer(memory.address, I8) + row * memory.row_bytes).view(F32)
                    if isinstance(memory, Slot)
                    else memory
                    for memory in memories
                ]
                for step in self.steps:
                    step.emit(code, slots)
