"""Apply the reflectors of `chase.py` to vectors, last sweep first.

One step of a few consecutive sweeps is a diamond: rows V, each one place right of the last. It acts as two
products, X -= (X V^H) T V. With as many sweeps as the register tile has rows, X V^H never leaves the
registers, T is a short substitution there, and the diamond's two empty corners are skipped.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..codegen.code import CACHE_LINE, Code, Word, round_up
from ..codegen.values import Index, Precision, byte_size
from .planar import Field, Number, Planes, Running

MAX_BAND = 256
_STACKED = 8
"""Diamonds that meet the same entries of X in turn, while those are in L1."""
OVERHANG = 80
"""With the band, this bounds how far past the vectors' end the last diamonds reach."""


class DiamondArguments(NamedTuple):
    address: Word
    """Vectors in panels, transposed: a row is one entry of several vectors, and as wide as the register
    tile. For complex ones its first half holds real parts. The first row is the first sweep's first."""
    panel_stride: Word
    panels: Word
    length: Word
    band: Word
    reflectors: Word
    reflector_stride: Word
    sweeps: Word


@dataclass(frozen=True)
class Diamonds:
    precision: Precision
    parts: int

    def emit(self, code: Code) -> None:
        args, field = code.arguments(DiamondArguments), Field(code, self.precision, self.parts)
        lanes, height, line = field.lanes, code.target.tile_rows, CACHE_LINE // byte_size(field.element)
        width, stack = code.target.tile_vectors * lanes, _STACKED * height
        assert stack + 2 * height <= OVERHANG
        columns = range(0, width // self.parts, lanes)
        x, source = field.planes(args.address, width // self.parts), field.planes(args.reflectors, 1)
        stride = round_up(MAX_BAND + height, 2 * line) + line
        packed, grams = field.scratch(stack * stride), field.scratch(round_up(stack * height, lanes))
        span = args.band.max(height)

        def pack(number: Index, sweep: Index, place: Index) -> None:
            v = packed + number * (height * stride)
            for row in code.range(0, height):
                index = (sweep + row).min(args.sweeps - 1)
                reflector = source + (index * args.reflector_stride + place) * self.parts
                for i in code.range(0, args.band * self.parts, line):
                    (reflector.starts[0] + args.band * self.parts + i).prefetch()
                for i in code.range(0, args.band):
                    v[row * (stride + 1) + i] = reflector[i * self.parts].where(sweep + row < args.sweeps)
            for j in range(1, height):
                sums = [Running(field.zeros) for _ in range(j)]
                for i in code.range(0, span + height, lanes):
                    for earlier, total in enumerate(sums):
                        total.add(v.vector(j * stride + i), v.vector(earlier * stride + i).conj())
                for earlier, total in enumerate(sums):
                    grams[(number * height + j) * height + earlier] = total.get().lane_sum()

        def along(visit: Callable[[Index, range], None]) -> None:
            """Each place of a diamond, with the reflectors that reach it."""
            for i in range(height - 1):
                visit(i, range(i + 1))
            for place in code.range(height - 1, span):
                visit(place, range(height))
            for i in range(height - 1):
                visit(span + i, range(i + 1, height))

        def apply(number: Index, window: Planes) -> None:
            v, gram = packed + number * (height * stride), grams + number * (height * height)
            sums = [[Running(field.zeros) for _ in columns] for _ in range(height)]

            def project(i: Index, reflectors: range) -> None:
                row = [window.vector(i * width + column) for column in columns]
                for j in reflectors:
                    factor = (v + i)[j * stride].conj()
                    for total, vector in zip(sums[j], row, strict=True):
                        total.add(vector, factor)

            along(project)
            weights: list[list[Number]] = [[total.get() for total in totals] for totals in sums]
            for j in reversed(range(height)):
                for earlier in range(j):
                    factor = -gram[j * height + earlier]
                    weights[earlier] = [
                        a.plus(factor, b) for a, b in zip(weights[earlier], weights[j], strict=True)
                    ]

            def subtract(i: Index, reflectors: range) -> None:
                row = [window.vector(i * width + column) for column in columns]
                for j in reflectors:
                    factor = -(v + i)[j * stride]
                    row = [a.plus(factor, b) for a, b in zip(row, weights[j], strict=True)]
                for column, vector in zip(columns, row, strict=True):
                    window[i * width + column] = vector

            along(subtract)

        stacks = (args.sweeps + (stack - 1)) // stack
        for done in code.range(0, stacks):
            first = (stacks - 1 - done) * stack
            count = ((args.sweeps - first).min(stack) + (height - 1)) // height
            for place in code.range(0, args.length - first, args.band):
                for number in code.range(0, count):
                    pack(number, first + number * height, place)
                for panel in code.range(0, args.panels):
                    window = x + (panel * args.panel_stride + (first + place) * width)
                    for applied in code.range(0, count):
                        number = count - 1 - applied
                        share = (span + stack) * width // _STACKED
                        for i in code.range(applied * share, (applied + 1) * share, line):
                            (window.starts[0] + args.panel_stride + i).prefetch()
                        apply(number, window + number * (height * width))
