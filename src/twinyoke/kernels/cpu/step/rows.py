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
from typing import NamedTuple, Protocol, TypeAlias

from ..codegen import elementary
from ..codegen.code import Code, Word
from ..codegen.rows import STORED_AS, DType, widened
from ..codegen.values import F32, I8, I64, Index, Pointer, Value, Variable
from ..codegen.vector import reduce
from ..matmul.int8 import activation_words, write_activations

FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "rsqrt": lambda x: 1.0 / x.sqrt(),
    "sqrt": Value.sqrt,
    "relu": lambda x: x.max(0.0),
    "silu": lambda x: x / (elementary.exp(-x) + 1.0),
    "gelu": lambda x: x * elementary.erf(x * math.sqrt(0.5)).fma(0.5, 0.5),
    "gelu_tanh": lambda x: x * elementary.sigmoid((x * x).fma(0.044715, 1.0) * x * math.sqrt(8 / math.pi)),
    "sigmoid": elementary.sigmoid,
    "tanh": elementary.tanh,
    "erf": elementary.erf,
    "exp": elementary.exp,
    "sin": elementary.sin,
    "cos": elementary.cos,
}
"""By torch's names, but for `gelu_tanh`."""


@dataclass(frozen=True)
class Place:
    """Element (group, column) of a loop is at offset + group * group_stride + column * stride in the slot."""

    slot: int
    offset: int = 0
    group_stride: int = 0
    stride: int = 1
    """1, or 0 for a value that is the same in all columns."""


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


def _vectors(code: Code, width: int, each: Callable[[Index, int], None]) -> None:
    """Call `each` with the first column and the lanes of vectors that cover `width`."""
    whole = width - width % code.lanes
    for column in code.range(0, whole, code.lanes) if whole else ():
        each(column, code.lanes)
    if whole < width:
        each(whole, width - whole)


@dataclass(frozen=True)
class Loop:
    """into[group, column] = value; or with `sums`, into[group] = the sum of the group's values."""

    groups: int
    width: int
    value: Expression
    into: Place
    sums: bool = False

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
            pointer = start(expression)
            return pointer.load(column, lanes) if expression.stride else pointer[0].splat(lanes)

        into, total = start(self.into), Variable(code.vector(0.0))

        def each(column: Index, lanes: int) -> None:
            value = evaluate(self.value, column, lanes)
            if self.sums:
                total.set(total + value.shuffle(value.like(0.0), [min(i, lanes) for i in range(code.lanes)]))
            else:
                into[column] = value

        _vectors(code, self.width, each)
        if self.sums:
            into[0] = reduce(total.get(), Value.__add__)


@dataclass(frozen=True)
class Lookup:
    """Copy a row of an embedding. The launcher must have checked that the index is within it."""

    table: int
    index: int
    dtype: DType
    width: int
    into: int

    def emit(self, code: Code, slots: list[Pointer]) -> None:
        number = slots[self.index][0].convert("fptosi", I64)
        row = slots[self.table].view(STORED_AS[self.dtype]) + number * self.width

        def each(column: Index, lanes: int) -> None:
            slots[self.into][column] = widened(row.load(column, lanes), self.dtype)

        _vectors(code, self.width, each)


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
