"""Causal attention of many queries over a paged cache, in float32 or in int8.

It is the flash loop of `attention/softmax.py`, with scores as [key, query], but it reads pages where they lie
and copies no key. A task is one head of one span.

In int8, queries and keys have been smoothed, rotated and rounded, and each has a scale. A value's scale is
folded into its attention weight, and the weights are rounded to unsigned bytes with a scale for each query
and page. So no query's result depends on another query.
"""

import math
from dataclasses import dataclass, replace

from ..attention.operands import FLOOR, Sizes, TileMover
from ..codegen.code import CACHE_LINE, Code, Matrix
from ..codegen.rows import Rows
from ..codegen.values import F32, I8, I32, Index, Value, Variable
from ..codegen.vector import LOG2_E, exp2, fill, reduce
from ..matmul.dots import RUN, Start, byte_microkernel
from ..matmul.microkernel import Finish, multiply
from ..matmul.quantize import ROUNDER, ROUNDER_BITS, TINY
from ..target import Target
from .pages import PAGE, Page
from .spans import FAR, Arguments, LayerShape, Sequence, Span, sees_page, weight_limit

MAX_QUERIES = 64
"""In a span."""


@dataclass(frozen=True)
class PagedPrefill:
    shape: LayerShape

    def tiling(self, target: Target) -> Target:
        """The register tile to compile it for. Its rows divide a page and a head."""
        if not self.shape.format.is_int8:
            return target
        if target.byte_dot == "vpmaddubsw":  # It holds each sum in 16 bits and in 32.
            return replace(target, tile_rows=8, tile_vectors=1)
        return replace(target, tile_rows=8 if target.lanes == 16 else 4)

    def emit(self, code: Code) -> None:
        emitter = _Emitter(code, self.shape)
        for task in code.tasks():
            emitter.task(task)


class _Emitter:
    def __init__(self, code: Code, shape: LayerShape) -> None:
        self.code, self.shape, self.format = code, shape, shape.format
        self.arguments = code.arguments(Arguments)
        self.width, dim = code.target.tile_columns, shape.format.dim
        self.columns = range(0, self.width, code.lanes)
        self.query_words, tiles = shape.format.query_words(code.target), MAX_QUERIES // self.width
        self.queries = code.matrix(tiles * self.query_words, self.width, I32 if self.format.is_int8 else F32)
        self.sums = code.matrix(tiles * dim, self.width)
        self.maxima, self.totals = code.matrix(tiles, self.width), code.matrix(tiles, self.width)
        self.scores = code.matrix(PAGE, self.width)
        self.weights = code.matrix(PAGE // 4, self.width, I32)
        self.mover = TileMover(code, Sizes("float32", dim, dim))

    def task(self, task: Value) -> None:
        code, arguments, width, dim = self.code, self.arguments, self.width, self.format.dim
        span, head = code.entry(Span, arguments.spans, task // self.shape.heads), task % self.shape.heads
        self.sequence = sequence = Sequence(code, arguments, span, head // self.shape.group)
        self.behind, self.sinks_end = sequence.reach(head)
        tiles = (span.count + width - 1) // width
        self.read_queries(span, head, tiles)
        for tile in code.range(0, tiles):
            fill(code, self.sums.offset(tile * dim), dim, width, 0.0)
            fill(code, self.maxima.offset(tile), 1, width, FLOOR)
            fill(code, self.totals.offset(tile), 1, width, 0.0)

        share = self.format.size // (MAX_QUERIES // width)
        for number in code.range(sequence.first_page, sequence.last_page + 1):
            first_key = number * PAGE
            with code.when(sees_page(first_key, span.position, self.behind, self.sinks_end)):
                page = self.format.at(code, sequence.address(number))
                following = code.pointer(sequence.address(number + 1), I8)
                all_real = reduce(sequence.mask.load(first_key, PAGE), Value.min) > 0
                for tile in code.range(0, tiles):
                    position = span.position + tile * width
                    for offset in code.range(tile * share, (tile + 1) * share, CACHE_LINE):
                        (following + offset).prefetch()
                    is_seen = sees_page(first_key, position, self.behind, self.sinks_end)
                    with code.when(is_seen & (first_key < position + width)):
                        self.visit(tile, position, page, first_key, all_real)

        out = Rows.of(code, arguments.out, "float32", dim, 0, head)
        for tile in code.range(0, tiles):
            count = (span.count - tile * width).min(width)
            self.mover.write(
                out, span.row + tile * width, count, self.sums.offset(tile * dim), self.totals.offset(tile)
            )

    def read_queries(self, span: Span, head: Value, tiles: Value) -> None:
        """Transpose them into tiles, word by word. Lanes past the last query repeat it."""
        code, words = self.code, self.query_words
        start = code.pointer(self.arguments.queries, self.queries.start.element) + head * words
        for query in code.range(0, tiles * self.width):
            row = start + (span.row + query.min(span.count - 1)) * self.arguments.query_stride
            lane = self.queries.offset(query // self.width * words, query % self.width)
            for word in code.range(0, words, 4):
                for step in range(4):
                    lane[word + step, 0] = row[word + step]

    def visit(self, tile: Value, position: Value, page: Page, first_key: Value, all_real: Value) -> None:
        """Fold a page into a tile. Scores and maxima lack a factor for each query, its unit."""
        code, queries = self.code, self.queries.offset(tile * self.query_words)
        units = [code.vector(self.arguments.scale * LOG2_E) for _ in self.columns]
        if self.format.is_int8:
            scales = [queries[self.query_words - 1, column].bits_as(F32) for column in self.columns]
            units = [(unit * scale).max(TINY) for unit, scale in zip(units, scales, strict=True)]
        old = [self.maxima[tile, column] for column in self.columns]
        maxima = [Variable(value) for value in old]
        self.score(queries, page, units, maxima)
        if self.shape.is_capped:
            units = [code.vector(1.0) for _ in units]
        is_inside = (first_key + (PAGE - 1) <= position) & (
            first_key >= position + (self.width - 1) - self.behind
        )
        with code.when(~(is_inside & all_real)):
            for maximum, value in zip(maxima, old, strict=True):
                maximum.set(value)
            self.mask(position, first_key, maxima)

        decays, steps = [], []
        for column, before, maximum, unit in zip(self.columns, old, maxima, units, strict=True):
            self.maxima[tile, column] = after = maximum.get()
            decays.append(decay := exp2((before - after) * unit))
            total, step = self.exponentiate(column, after, unit, page)
            self.totals[tile, column] = self.totals[tile, column].fma(decay, total)
            steps.append(step)
        sums = self.sums.offset(tile * self.format.dim)

        def finish(row: Index, column: int, product: Value) -> None:
            product = product * steps[column // code.lanes] if self.format.is_int8 else product
            sums[row, column] = sums[row, column].fma(decays[column // code.lanes], product)

        if self.format.is_int8:
            self.multiply_bytes(page.values.T, self.weights, self.format.dim, PAGE // 4, finish, None)
        else:  # Places past the last token may hold anything.
            keys = (self.sequence.end.min(position + self.width) - first_key).min(PAGE)
            multiply(
                code, page.values.T, self.scores, (self.format.dim, self.width, keys), finish, unroll=True
            )

    def score(self, queries: Matrix, page: Page, units: list[Value], maxima: list[Variable]) -> None:
        code, words = self.code, self.format.dim // self.format.packing

        def finish(key: Index, column: int, dots: Value) -> None:
            score = dots * page.key_scales[key] if self.format.is_int8 else dots
            if self.shape.is_capped:
                score = self.arguments.capped(score * units[column // code.lanes])
            self.scores[key, column] = score
            maximum = maxima[column // code.lanes]
            maximum.set(score.max(maximum))

        def start(_: int, vector: int, run: Index) -> Value:
            return queries[words + run, vector * code.lanes]

        if self.format.is_int8:
            self.multiply_bytes(page.keys.T, queries, PAGE, words, finish, start)
        else:
            multiply(code, page.keys.T, queries, (PAGE, self.width, words), finish)

    def multiply_bytes(
        self, a: Matrix, b: Matrix, rows: int, words: int, finish: Finish, start: Start | None
    ) -> None:
        """With starts, `b` is the signed side."""
        code, height = self.code, self.code.target.tile_rows
        for top in code.range(0, rows, height):
            tile = byte_microkernel(
                code,
                a.offset(top),
                b,
                height,
                len(self.columns),
                words,
                a_is_signed=start is None,
                start=start,
            )
            for row, line in enumerate(tile):
                for column, dots in zip(self.columns, line, strict=True):
                    finish(top + row, column, dots.convert("sitofp", F32))

    def mask(self, position: Value, first_key: Value, maxima: list[Variable]) -> None:
        code = self.code
        for row in code.range(0, PAGE):
            key = first_key + row
            reach = (key < self.sinks_end).select(FAR, self.behind).to(I32)
            # A key that is not real is put after every query.
            distances = code.lane_numbers((self.sequence.mask[key] > 0).select(position - key, -self.width))
            for maximum, column in zip(maxima, self.columns, strict=True):
                score = (distances + column).within(reach).select(self.scores[row, column], -math.inf)
                self.scores[row, column] = score
                maximum.set(score.max(maximum))

    def exponentiate(self, column: int, maximum: Value, unit: Value, page: Page) -> tuple[Value, Value]:
        """Turn a vector's scores into weights. Returns their sum, and the scale of their bytes."""
        code, is_int8 = self.code, self.format.is_int8
        total, largest = Variable(code.vector(0.0)), Variable(code.vector(TINY))
        for first in code.range(0, PAGE, 4 * RUN):
            groups = [code.vector(-0.0)] * 2
            for index in range(4 * RUN):
                weight = exp2((self.scores[first + index, column] - maximum) * unit, coarse=is_int8)
                total.set(total + weight)
                if is_int8:
                    weight = weight * page.value_scales[first + index]
                    groups[index // 2 % 2] += weight
                self.scores[first + index, column] = weight
            if is_int8:
                largest.set(groups[0].max(groups[1]).max(largest))
        limit = weight_limit(code.target)
        inverse = limit / largest.get()
        for word in code.range(0, PAGE // 4) if is_int8 else ():
            rounded = [self.scores[word * 4 + i, column].fma(inverse, ROUNDER).bits_as(I32) for i in range(4)]
            excess = ROUNDER_BITS * 0x01010101 % 2**32  # What the rounder's bits add up to; below 2^32.
            packed = rounded[0] + (rounded[1] << 8) + (rounded[2] << 16) + (rounded[3] << 24)
            self.weights[word, column] = packed + (2**32 - excess)
        return total.get(), largest * (1 / limit)
