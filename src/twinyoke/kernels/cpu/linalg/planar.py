"""Real or complex arithmetic from one source. Imaginary parts lie in a plane of their own.

A reflector is a row v with |v|^2 = 2, or zero. So H = I - v^H v is unitary and Hermitian, with no factor.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..codegen.code import Code
from ..codegen.values import ELEMENTS, F32, Index, Pointer, Precision, Value, Variable
from ..codegen.vector import reduce


class Number:
    """A scalar or a vector: one part if it is real, and two if it is complex."""

    def __init__(self, *parts: Value) -> None:
        self.parts = parts

    def map(self, function: Callable[[Value], Value]) -> Number:
        return Number(*map(function, self.parts))

    def conj(self) -> Number:
        return Number(self.parts[0], *(-part for part in self.parts[1:]))

    def __neg__(self) -> Number:
        return self.map(Value.__neg__)

    def __mul__(self, factor: Value) -> Number:
        return self.map(lambda part: part * factor)

    def where(self, condition: Value) -> Number:
        """Zero elsewhere."""
        return self.map(lambda part: condition.select(part, 0.0))

    def plus(self, a: Number, b: Number) -> Number:
        """self + a b"""
        parts = list(self.parts)
        for i, left in enumerate(a.parts):
            for j, right in enumerate(b.parts):
                parts[i ^ j] = parts[0].like(-left if i & j else left).fma(right, parts[i ^ j])
        return Number(*parts)

    def plus_square(self, total: Value) -> Value:
        """total + |self|^2"""
        for part in self.parts:
            total = part.fma(part, total)
        return total

    def lane_sum(self) -> Number:
        return self.map(lambda part: reduce(part, Value.__add__))


class Running(Number):
    """A number that loops can change."""

    def __init__(self, initial: Number) -> None:
        self._variables = [Variable(part) for part in initial.parts]
        super().__init__(*self._variables)

    def set(self, number: Number) -> None:
        for variable, part in zip(self._variables, number.parts, strict=True):
            variable.set(part)

    def add(self, a: Number, b: Number) -> None:
        self.set(self.plus(a, b))

    def get(self) -> Number:
        return Number(*(variable.get() for variable in self._variables))


@dataclass(frozen=True)
class Planes:
    """The address of an array of numbers. Indexing loads a scalar, and stores a scalar or a vector."""

    starts: tuple[Pointer, ...]
    lanes: int

    def __add__(self, offset: Index) -> Planes:
        return Planes(tuple(start + offset for start in self.starts), self.lanes)

    def __getitem__(self, offset: Index) -> Number:
        return Number(*(start[offset] for start in self.starts))

    def vector(self, offset: Index) -> Number:
        return Number(*(start.load(offset, self.lanes) for start in self.starts))

    def __setitem__(self, offset: Index, number: Number) -> None:
        for start, part in zip(self.starts, number.parts, strict=True):
            start[offset] = part


class Reflection(NamedTuple):
    """The reflector that takes a row x to (beta, 0, ...) is `first`, and then the rest of x times `scale`."""

    first: Number
    scale: Value
    beta: Number


class Field:
    """The number type of one kernel: its precision, and whether it has one part or two."""

    def __init__(self, code: Code, precision: Precision, parts: int) -> None:
        self.code, self.parts, self.element = code, parts, ELEMENTS[precision]
        self.lanes = code.lanes_of(self.element)
        self.zero = Number(*[Value(code.builder, self.element(0.0))] * parts)
        self.zeros = self.zero.map(lambda part: part.splat(self.lanes))
        limits = np.finfo(np.float32 if self.element == F32 else np.float64)
        self._negligible = float(limits.tiny / limits.eps)

    def planes(self, address: Value, gap: Index) -> Planes:
        """For NumPy's interleaved complex numbers, pass a gap of 1 and multiply offsets by `parts`."""
        start = self.code.pointer(address, self.element)
        return Planes(tuple(start + part * gap for part in range(self.parts)), self.lanes)

    def scratch(self, count: int) -> Planes:
        """Filled with zeros. `count` is in whole vectors."""
        planes = Planes(tuple(self.code.scratch(count, self.element) for _ in range(self.parts)), self.lanes)
        for offset in self.code.range(0, count, self.lanes):
            planes[offset] = self.zeros
        return planes

    def reflection(self, head: Number, tail: Value) -> Reflection:
        """`tail` is the sum of the squares after `head`.

        The matrix was scaled to a norm near 1. So squares cannot overflow, and where they would lose
        digits to underflow, they are far too small to matter and count as zero.
        """
        is_needed = tail > self._negligible
        square = head.plus_square(self.zero.parts[0])
        size, norm = square.sqrt(), (square + tail).sqrt()
        has_phase = square > self._negligible
        real, *imaginary = head.map(lambda part: part / size).where(has_phase).parts
        phase = Number(has_phase.select(real, 1.0), *imaginary)
        scale = is_needed.select(1.0 / (norm * (norm + size)).sqrt(), 0.0)
        beta = (is_needed.select(a, b) for a, b in zip((-phase * norm).parts, head.parts, strict=True))
        return Reflection(phase * ((size + norm) * scale), scale, Number(*beta))
