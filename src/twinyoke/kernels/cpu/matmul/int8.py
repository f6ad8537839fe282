"""Products with weights that are rotated, rounded to bytes with one scale a row, and packed once.

The inner loop is dot instructions alone, which `integer.py`'s scale for each 32 weights does not allow.
Activations are rotated alike and get one scale a token. In two passes, a second row of bytes holds what
rounding the first has lost, which gives about 15 bits for twice the arithmetic and the same weights.

Weights lie in panels, [word of the depth, row], in the order in which they are read. So a decode step is one
stream through memory.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..codegen import jit
from ..codegen.code import CACHE_LINE, Code, Matrix, Word, round_up
from ..codegen.rows import DType, Rows, Strided
from ..codegen.values import F32, I8, I32, Index, Pointer, Value, Variable
from ..target import Target
from ..threads import Job, run, token_span
from .blocking import prefetch_tile, row_tiles
from .dots import RUN, byte_microkernel
from .quantize import WEIGHTS, quantize, quantize_activations, row_words
from .rotation import rotate, rotated_width

MAX_DEPTH = 1 << 17
"""Past this, a 32-bit sum could overflow."""
FEW_TOKENS = 16
"""Up to this many, memory sets the pace."""
_PACKED_ROWS = 16
_AHEAD = 1536
"""How many bytes ahead a single tile of tokens prefetches."""


def _tile(target: Target) -> tuple[int, int]:
    """Rows of activations, and vectors of weight rows. `vpmaddubsw` holds each sum in 16 bits and in 32."""
    if target.byte_dot == "vpmaddubsw":
        return (2, 4) if target.lanes == 8 else (4, 3)
    return target.long_tile


def panel_rows(target: Target) -> int:
    return _tile(target)[1] * target.lanes


def write_activations(code: Code, x: Pointer, width: int, into: Pointer, passes: int) -> None:
    """Rotate and round one token, which has been multiplied by its `rotation.factors`. Overwrites `x`."""
    rotated = rotate(code, x, width)
    for number in range(passes):
        row = into.view(I32) + number * row_words(code.target, width)
        quantize_activations(code, rotated, width, row, keep_rest=number + 1 < passes)


class _PackArguments(NamedTuple):
    source: Strided
    rows: Word
    factors: Word
    into: Word
    first_row: Word


@dataclass(frozen=True)
class Pack:
    """A task is _PACKED_ROWS rows."""

    dtype: DType
    width: int

    def emit(self, code: Code) -> None:
        arguments, width, panel = code.arguments(_PackArguments), self.width, panel_rows(code.target)
        source = Rows.of(code, arguments.source, self.dtype, width, 0, 0)
        floats, words = code.scratch(width), code.scratch(width // 4, I32)
        factors = code.pointer(arguments.factors, F32)
        for task in code.tasks():
            for row in code.range(task * _PACKED_ROWS, arguments.rows.min((task + 1) * _PACKED_ROWS)):
                source.read(row, floats)
                for first in code.range(0, width, code.lanes):
                    floats[first] = floats.load(first, code.lanes) * factors.load(first, code.lanes)
                scale = quantize(code, rotate(code, floats, width), width, words, WEIGHTS)
                place = arguments.first_row + row
                column = code.pointer(arguments.into, I32) + place // panel * (panel * (width // 4 + 1))
                column += place % panel
                for word in code.range(0, width // 4):
                    column[word * panel] = words[word]
                column.view(F32)[width // 4 * panel] = scale


class _Arguments(NamedTuple):
    weights: Word
    rows: Word
    x: Word
    tokens: Word
    out: Word
    out_stride: Word
    """In floats."""
    panels_per_task: Word
    span: Word
    """Tokens in a task."""


@dataclass(frozen=True)
class Int8Product:
    """A task is some consecutive panels, and a span of tokens. A panel ends with its rows' scales."""

    width: int
    passes: int
    is_streaming: bool
    """For few tokens: the inner loop prefetches every line of the weights that come next."""

    def emit(self, code: Code) -> None:
        arguments, columns = code.arguments(_Arguments), panel_rows(code.target)
        height = _tile(code.target)[0] // self.passes
        panel_bytes, run_bytes = (self.width + 4) * columns, 4 * RUN * columns
        panels = (arguments.rows + columns - 1) // columns
        spans = (arguments.tokens + arguments.span - 1) // arguments.span
        x = Matrix(code.pointer(arguments.x, I32), row_words(code.target, self.width), code.lanes)
        staging = code.matrix(height, columns)
        for task in code.tasks():
            first_panel, start = task // spans * arguments.panels_per_task, task % spans * arguments.span
            stop = arguments.tokens.min(start + arguments.span)
            tiles = (stop - start + height - 1) // height
            # The tiles share out the prefetching of the next panel, so that memory works all the time.
            lines = run_bytes // CACHE_LINE if self.is_streaming else 1
            advance = (tiles + (run_bytes // lines - 1)) // tiles
            for panel in code.range(first_panel, panels.min(first_panel + arguments.panels_per_task)):
                weights = code.pointer(arguments.weights, I8) + panel * panel_bytes
                distance = tiles.equals(1).select(code.integer(_AHEAD), panel_bytes)
                prefetch = _prefetcher(weights + distance, lines, advance)
                out = Matrix(
                    code.pointer(arguments.out, F32) + panel * columns, arguments.out_stride, code.lanes
                )
                present = (arguments.rows - panel * columns).min(columns)
                for token, count in row_tiles(code, start, stop, height):
                    prefetch_tile(out.offset(token), count, columns)
                    tile = self._tile(code, x.offset(token * self.passes), weights, count, prefetch)
                    _store(code, tile, out.offset(token), present, staging)

    def _tile(
        self, code: Code, x: Matrix, weights: Pointer, tokens: int, prefetch: Callable[[Value], None]
    ) -> list[list[Value]]:
        words, lanes, vectors = self.width // 4, code.lanes, _tile(code.target)[1]
        panel = Matrix(weights.view(I32), vectors * lanes, lanes)

        def start(row: int, _: int, run: Index) -> Value:
            return x.scalar(row, words + run).splat(lanes)

        rows = tokens * self.passes
        sums = byte_microkernel(
            code, x, panel, rows, vectors, words, a_is_signed=True, start=start, meanwhile=prefetch
        )
        tile = []
        for token in range(tokens):
            totals = [code.vector(-0.0)] * vectors
            for row in range(token * self.passes, (token + 1) * self.passes):
                scale = x.at(row, row_words(code.target, self.width) - 1).view(F32)[0]
                totals = [
                    a.convert("sitofp", F32).fma(scale, b) for a, b in zip(sums[row], totals, strict=True)
                ]
            tile.append([total * panel[words, i * lanes].bits_as(F32) for i, total in enumerate(totals)])
        return tile


def _prefetcher(start: Pointer, lines: int, advance: Value) -> Callable[[Value], None]:
    """Each call prefetches the next `lines` addresses, which lie `advance` bytes apart."""
    offset = Variable(advance.like(0))

    def prefetch(_: Value) -> None:
        for line in range(lines):
            (start + (offset + advance * line)).prefetch()
        offset.set(offset + advance * lines)

    return prefetch


def _store(code: Code, tile: list[list[Value]], out: Matrix, columns: Value, staging: Matrix) -> None:
    """The last panel may have fewer `columns` than the tile, and then goes through `staging`."""
    with code.either(columns.equals(staging.row_stride)) as (whole, partial):
        for branch, into in ((whole, out), (partial, staging)):
            with branch:
                for row, line in enumerate(tile):
                    for vector, total in enumerate(line):
                        into[row, vector * code.lanes] = total
                if into is staging:
                    for token in code.range(0, len(tile)):
                        for column in code.range(0, columns):
                            out[token, column] = staging.scalar(token, column)


@dataclass(frozen=True)
class Int8Weight:
    """[rows, depth], in `memory` of `size` bytes, which starts as zeros and is filled by `pack`."""

    rows: int
    depth: int
    target: Target
    memory: NDArray[np.uint8]

    @staticmethod
    def size(rows: int, depth: int, target: Target) -> int:
        return int(round_up(rows, panel_rows(target))) * (rotated_width(depth) + 4)

    def pack(
        self,
        first_row: int,
        rows: int,
        source: Strided,
        dtype: DType,
        factors: NDArray[np.float32],
        threads: int,
    ) -> None:
        """Fill some of the rows from a float matrix. `factors` are the weights', from `rotation.factors`."""
        width = rotated_width(self.depth)
        padded = np.pad(factors, (0, width - self.depth))
        arguments = _PackArguments(source, rows, padded.ctypes.data, self.memory.ctypes.data, first_row)
        run([Job(jit.load(Pack(dtype, width), self.target), -(-rows // _PACKED_ROWS), arguments)], threads)

    def job(self, x: int, tokens: int, passes: int, out: int, out_stride: int, threads: int) -> Job:
        """out = x @ weight^T. At the address `x` are the rows of `write_activations`, with no gaps."""
        panels, is_streaming = -(-self.rows // panel_rows(self.target)), tokens <= FEW_TOKENS
        if is_streaming:  # Long tasks, since each starts with nothing prefetched.
            per_task, span = -(-panels // (threads * max(1, self.memory.size // threads >> 21))), tokens
        else:
            per_task = max(1, min(panels // (8 * threads), 128 // panel_rows(self.target)))
            span = token_span(tokens, 12, tokens, -(-panels // (4 * per_task)), threads)
        kernel = jit.load(Int8Product(rotated_width(self.depth), passes, is_streaming), self.target)
        arguments = _Arguments(self.memory.ctypes.data, self.rows, x, tokens, out, out_stride, per_task, span)
        return Job(kernel, -(-panels // per_task) * -(-tokens // span), arguments, self)
