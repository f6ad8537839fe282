"""Products with weights that are rotated, rounded to bytes and packed once.

Activations are rotated alike. Rotated rows are nearly Gaussian, so a scale for each block of about 128
elements loses no more than `integer.py`'s for each 32, and the inner loop is dot instructions alone. One
scale for a whole row would save 4% of the time with AVX2, but has nearly twice the noise. In two passes, a
second row of bytes holds what rounding the first has lost, which gives about 15 bits for twice the
arithmetic.

A panel is the rows of one tile, and a strip is one vector of those: its bfloat16 scales as [block, row], and
then its bytes as [word of the depth, row]. Strips lie as [vector, panel], so a thread reads a stream through
memory for each vector. A core's prefetchers then keep more requests in flight than for a single stream.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..codegen import jit
from ..codegen.code import CACHE_LINE, Code, Matrix, Word, round_up
from ..codegen.rows import DType, Rows, Strided
from ..codegen.values import F32, I8, I16, I32, Index, Pointer, Value, Variable
from ..codegen.vector import from_bf16
from ..target import Target
from ..threads import Job, run, token_span
from .blocking import prefetch_tile, row_tiles
from .dots import byte_microkernel
from .quantize import RUN_BYTES, WEIGHTS, quantize, quantize_activations, row_words
from .rotation import rotate, rotated_width

FEW_TOKENS = 16
"""Up to this many, memory sets the pace."""
_LARGEST_BLOCK = 144
_PACKED_ROWS = 16
_RUNS_AHEAD = 3
"""How far a single tile of tokens prefetches in each stream. On Zen 3, four times as far is 15% slower."""


def block_size(width: int) -> int:
    """How many elements of a row share a scale. `width` is a `rotated_width`."""
    return max(size for size in range(RUN_BYTES, _LARGEST_BLOCK + 1, RUN_BYTES) if width % size == 0)


def activation_words(target: Target, width: int, block: int) -> int:
    """The size of one pass's row of activations."""
    return width // block * row_words(target, block)


def write_activations(code: Code, x: Pointer, width: int, block: int, into: Pointer, passes: int) -> None:
    """Rotate and round one token, which has been multiplied by its `rotation.factors`. Overwrites `x`."""
    rotated, words = rotate(code, x, width), activation_words(code.target, width, block)
    for number in range(passes):
        for index in code.range(0, width // block):
            start = into.view(I32) + (index * row_words(code.target, block) + number * words)
            quantize_activations(code, rotated + index * block, block, start, keep_rest=number + 1 < passes)


def _tile(target: Target) -> tuple[int, int]:
    """Rows of activations, and vectors of weight rows. `vpmaddubsw` holds each sum in 16 bits and in 32."""
    if target.byte_dot == "vpmaddubsw":
        return (2, 4) if target.lanes == 8 else (4, 3)
    return target.long_tile


@dataclass(frozen=True)
class _Panels:
    width: int
    target: Target

    @property
    def strips(self) -> int:
        return _tile(self.target)[1]

    @property
    def rows(self) -> int:
        return self.strips * self.target.lanes

    @property
    def scale_bytes(self) -> int:
        return int(round_up(2 * self.target.lanes * (self.width // block_size(self.width)), CACHE_LINE))

    @property
    def strip_bytes(self) -> int:
        return self.scale_bytes + self.target.lanes * self.width

    def stream_bytes(self, rows: Any) -> Any:
        """From one strip of a panel to the next, in a weight of `rows`."""
        return (rows + (self.rows - 1)) // self.rows * self.strip_bytes

    def at(self, start: Pointer, stream_bytes: Index) -> tuple[Matrix, Matrix]:
        """The scales and the words of the panel at `start`. Columns must be taken in whole vectors."""
        lanes = self.target.lanes
        scales = Matrix(start.view(I16), lanes, lanes, stream_bytes // (2 * lanes))
        return scales, Matrix((start + self.scale_bytes).view(I32), lanes, lanes, stream_bytes // (4 * lanes))


class _PackArguments(NamedTuple):
    source: Strided
    rows: Word
    factors: Word
    into: Word
    first_row: Word
    stream_bytes: Word


@dataclass(frozen=True)
class Pack:
    """A task is _PACKED_ROWS rows."""

    dtype: DType
    width: int

    def emit(self, code: Code) -> None:
        arguments, width, block = code.arguments(_PackArguments), self.width, block_size(self.width)
        source, panels = Rows.of(code, arguments.source, self.dtype, width, 0, 0), _Panels(width, code.target)
        floats, rounded = code.scratch(width), code.scratch(block // 4, I32)
        factors = code.pointer(arguments.factors, F32)
        for task in code.tasks():
            for row in code.range(task * _PACKED_ROWS, arguments.rows.min((task + 1) * _PACKED_ROWS)):
                source.read(row, floats)
                for first in code.range(0, width, code.lanes):
                    floats[first] = floats.load(first, code.lanes) * factors.load(first, code.lanes)
                rotated, place = rotate(code, floats, width), arguments.first_row + row
                stream = (
                    code.pointer(arguments.into, I8)
                    + place % panels.rows // code.lanes * arguments.stream_bytes
                )
                scales, words = panels.at(stream + place // panels.rows * panels.strip_bytes, 0)
                lane = place % code.lanes
                for index in code.range(0, width // block):
                    scale = quantize(code, rotated + index * block, block, rounded, WEIGHTS, in_bf16=True)
                    scales.at(index)[lane] = (scale.bits_as(I32) >> 16).to(I16)
                    column = words.at(index * (block // 4)) + lane
                    for word in range(block // 4):
                        column[word * code.lanes] = rounded[word]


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
    """A task is some consecutive panels, and a span of tokens."""

    width: int
    passes: int
    is_streaming: bool
    """For few tokens: the inner loop prefetches every line of the weights that come next."""

    def tile_rows(self, target: Target) -> int:
        return _Panels(self.width, target).rows

    def x_words(self, target: Target) -> int:
        """Of one token."""
        return self.passes * activation_words(target, self.width, block_size(self.width))

    def emit(self, code: Code) -> None:
        arguments = code.arguments(_Arguments)
        spans = (arguments.tokens + arguments.span - 1) // arguments.span
        per_task = arguments.panels_per_task * self.tile_rows(code.target)
        x = Matrix(code.pointer(arguments.x, I32), self.x_words(code.target), code.lanes)
        out = Matrix(code.pointer(arguments.out, F32), arguments.out_stride, code.lanes)
        for task in code.tasks():
            first, start = task // spans * per_task, task % spans * arguments.span
            tokens = (arguments.tokens - start).min(arguments.span)
            part = first, arguments.rows.min(first + per_task)
            self.block(
                code, arguments.weights, arguments.rows, part, x.offset(start), tokens, out.offset(start)
            )

    def block(
        self, code: Code, weights: Value, rows: Value, part: tuple[Value, Value], x: Matrix,
        tokens: Value, out: Matrix
    ) -> None:  # fmt: skip
        """The columns `part` of `out`, which start at a tile, from the weight of `rows` at an address."""
        panels = _Panels(self.width, code.target)
        height, columns = _tile(code.target)[0] // self.passes, panels.rows
        sums, stream_bytes = code.matrix(height, columns), panels.stream_bytes(rows)
        passes = Matrix(x.start.view(I32), self.x_words(code.target) // self.passes, code.lanes)
        tiles = (tokens + height - 1) // height
        for first in code.range(*part, columns):
            panel = code.pointer(weights, I8) + first // columns * panels.strip_bytes
            for token, count in row_tiles(code, 0, tokens, height):
                prefetch_tile(corner := out.offset(token, first), count, columns)
                prefetch = self._prefetcher(code, panel, stream_bytes, token // height, tiles)
                parts = panels.at(panel, stream_bytes)
                self._multiply(code, passes.offset(token * self.passes), *parts, sums, count, prefetch)
                _store(code, sums, corner, count, (rows - first).min(columns))

    def _prefetcher(
        self, code: Code, panel: Pointer, stream_bytes: Value, tile: Value, tiles: Value
    ) -> Callable[[Value], None]:
        """What to call for each run. The tiles share out the next panel, to keep memory busy."""
        panels, run_bytes = _Panels(self.width, code.target), RUN_BYTES * code.lanes
        if self.is_streaming:  # Each tile takes a part of every stream.
            streams = [panel + number * stream_bytes for number in range(panels.strips)]
            lines, part, parts = max(1, run_bytes // CACHE_LINE), tile, tiles
        else:
            streams = [panel + tile % panels.strips * stream_bytes]
            lines, part, parts = 1, tile // panels.strips, (tiles // panels.strips).max(1)
        step = (parts + (run_bytes // lines - 1)) // parts
        distance = tiles.equals(1).select(code.integer(_RUNS_AHEAD * run_bytes), panels.strip_bytes)
        offset = Variable(distance + panels.scale_bytes + part * step * (lines * self.width // RUN_BYTES))

        def prefetch(_: Value) -> None:
            for stream in streams:
                for line in range(lines):
                    (stream + (offset + step * line)).prefetch()
            offset.set(offset + step * lines)

        return prefetch

    def _multiply(
        self, code: Code, x: Matrix, scales: Matrix, weights: Matrix, sums: Matrix, tokens: int,
        prefetch: Callable[[Value], None],
    ) -> None:  # fmt: skip
        block, lanes, (_, vectors) = block_size(self.width), code.lanes, _tile(code.target)
        size = row_words(code.target, block)
        for token in range(tokens):
            for vector in range(vectors):
                sums[token, vector * lanes] = code.vector(0.0)
        for index in code.range(0, self.width // block):
            part = x.offset(0, index * size)

            def start(row: int, _: int, run: Index, part: Matrix = part) -> Value:
                return part.scalar(row, block // 4 + run).splat(lanes)

            dots = byte_microkernel(
                code, part, weights.offset(index * (block // 4)), tokens * self.passes, vectors, block // 4,
                a_is_signed=True, start=start, meanwhile=prefetch,
            )  # fmt: skip
            for vector in range(vectors):
                weight_scale = from_bf16(scales[index, vector * lanes])
                for token in range(tokens):
                    total = code.vector(-0.0)
                    for row in range(token * self.passes, (token + 1) * self.passes):
                        scale = part.at(row, size - 1).view(F32)[0]
                        total = dots[row][vector].convert("sitofp", F32).fma(scale, total)
                    sums[token, vector * lanes] = total.fma(weight_scale, sums[token, vector * lanes])


def _store(code: Code, sums: Matrix, out: Matrix, tokens: int, columns: Value) -> None:
    """The last panel may have fewer `columns` than the tile."""
    assert isinstance(sums.row_stride, int)
    with code.either(columns.equals(sums.row_stride)) as (whole, partial):
        with whole:
            for token in range(tokens):
                for first in range(0, sums.row_stride, code.lanes):
                    out[token, first] = sums[token, first]
        with partial:
            for row in code.range(0, tokens):
                for column in code.range(0, columns):
                    out[row, column] = sums.scalar(row, column)


@dataclass(frozen=True)
class Int8Weight:
    """[rows, depth], in `memory` of `size` bytes, which starts as zeros and is filled by `pack`."""

    rows: int
    depth: int
    target: Target
    memory: NDArray[np.uint8]

    @staticmethod
    def size(rows: int, depth: int, target: Target) -> int:
        panels = _Panels(rotated_width(depth), target)
        return int(panels.strips * panels.stream_bytes(rows))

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
        into, stream_bytes = self.memory.ctypes.data, _Panels(width, self.target).stream_bytes(self.rows)
        arguments = _PackArguments(source, rows, padded.ctypes.data, into, first_row, stream_bytes)
        run([Job(jit.load(Pack(dtype, width), self.target), -(-rows // _PACKED_ROWS), arguments)], threads)

    def job(self, x: int, tokens: int, passes: int, out: int, out_stride: int, threads: int) -> Job:
        """out = x @ weight^T. At the address `x` are the rows of `write_activations`, with no gaps."""
        width, is_streaming = rotated_width(self.depth), tokens <= FEW_TOKENS
        columns = _Panels(width, self.target).rows
        panels = -(-self.rows // columns)
        if is_streaming:  # Tasks of about 2 MB, since each starts with nothing prefetched.
            per_task, span = -(-panels // (threads * max(1, self.memory.size // threads >> 21))), tokens
        else:
            per_task = max(1, min(panels // (8 * threads), 128 // columns))
            span = token_span(tokens, 12, tokens, -(-panels // (4 * per_task)), threads)
        kernel = jit.load(Int8Product(width, passes, is_streaming), self.target)
        arguments = _Arguments(self.memory.ctypes.data, self.rows, x, tokens, out, out_stride, per_task, span)
        return Job(kernel, -(-panels // per_task) * -(-tokens // span), arguments, self)
