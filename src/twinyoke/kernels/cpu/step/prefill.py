"""Attention of many queries over pages of keys, in float32 or in int8.

It is the flash loop of `attention/softmax.py`, with scores as [key, query], but it reads pages where they lie
and copies no key. A task is one head of one span.

In int8, queries and keys have been smoothed, rotated and rounded, and each has a scale. A value's scale is
folded into its attention weight, and the weights are rounded to unsigned bytes with a scale for each query
and page. So no query's result depends on another query.

A head with a cutoff skips keys as `attention/skipping.py` describes.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..attention.operands import FLOOR, Sizes, TileMover
from ..attention.skipping import Picks, cutoff_of, first_then_backwards, floor_of
from ..codegen.code import CACHE_LINE, Code, Matrix
from ..codegen.rows import Rows
from ..codegen.values import F32, I8, I32, I64, Index, Value, Variable
from ..codegen.vector import LOG2_E, exp2, fill, reduce
from ..matmul.dots import RUN, Start, byte_microkernel, word_microkernel
from ..matmul.microkernel import Finish, multiply
from ..matmul.quantize import ROUNDER, ROUNDER_BITS, TINY
from ..target import Target
from .pages import PAGE, Page
from .spans import BIAS_MARGIN, FAR, Arguments, LayerShape, Sequence, Span, sees_page, weight_limit

MAX_QUERIES = 64
"""In a span."""
_MOST_PICKED = {True: 40, False: 56}
"""Of a page's keys, by whether it is int8. For more, it is quicker to visit them all."""
_GROUPS = PAGE // (2 * RUN)
"""Of the weights in a page that share a 16-bit sum."""


class _Lanes(NamedTuple):
    """One vector of a tile's queries, in one visit."""

    old_maximum: Value
    maximum: Value
    unit: Value
    floor: Value | None


@dataclass(frozen=True)
class PagedPrefill:
    shape: LayerShape

    def tiling(self, target: Target) -> Target:
        """The register tile to compile it for. Its rows divide a page and a head."""
        if self.shape.is_sparse and target.lanes == 16:  # Fewer queries together want fewer keys.
            return replace(target, tile_rows=8 if target.byte_dot == "vpmaddubsw" else 16, tile_vectors=1)
        if not self.shape.format.is_int8:
            return target
        # `vpmaddubsw` holds each sum in 16 bits and in 32.
        if target.byte_dot == "vpmaddubsw" or (self.shape.is_sparse and target.lanes == 8):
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
        self.picks, self.groups = Picks(code, PAGE), code.matrix(_GROUPS, code.lanes)
        self.picked_values = code.matrix(PAGE // 4, dim, I32)
        self.behinds = code.scratch(MAX_QUERIES, I32)
        """How far back each query sees. No query's window starts before an earlier query's."""
        self.mover = TileMover(code, Sizes("float32", dim, dim))

    def task(self, task: Value) -> None:
        code, arguments, width, dim = self.code, self.arguments, self.width, self.format.dim
        span, head = code.entry(Span, arguments.spans, task // self.shape.heads), task % self.shape.heads
        self.span, self.head = span, head
        self.sequence = sequence = Sequence(
            code, arguments, span, head // self.shape.group, self.shape.is_causal
        )
        self.sinks_end = sequence.sinks_end(head)
        self.cutoff = cutoff_of(sequence.window(head).cutoff)
        tiles = (span.count + width - 1) // width
        for query in code.range(0, tiles * width):
            self.behinds[query] = sequence.behind(head, span.position + query.min(span.count - 1)).to(I32)
        self.read_queries(span, head, tiles)
        for tile in code.range(0, tiles):
            fill(code, self.sums.offset(tile * dim), dim, width, 0.0)
            fill(code, self.maxima.offset(tile), 1, width, FLOOR)
            fill(code, self.totals.offset(tile), 1, width, 0.0)

        share = self.format.size // (MAX_QUERIES // width)
        for number, upcoming in self.page_order():
            first_key = number * PAGE
            with code.when(self.sees(first_key, 0, MAX_QUERIES)):
                page = self.format.at(code, sequence.address(number))
                following = code.pointer(sequence.address(upcoming), I8)
                all_real = reduce(sequence.mask.load(first_key, PAGE), Value.min) > 0
                for tile in code.range(0, tiles):
                    position = span.position + tile * width
                    for offset in code.range(tile * share, (tile + 1) * share, CACHE_LINE):
                        (following + offset).prefetch()
                    with code.when(self.sees(first_key, tile * width, width)):
                        self.visit(tile, position, page, first_key, all_real)

        out = Rows.of(code, arguments.out, "float32", dim, 0, head)
        for tile in code.range(0, tiles):
            count = (span.count - tile * width).min(width)
            if self.shape.has_sink_logits:
                self.add_sink(tile)
            self.mover.write(
                out, span.row + tile * width, count, self.sums.offset(tile * dim), self.totals.offset(tile)
            )

    def page_order(self) -> Iterator[tuple[Value, Value]]:
        """As `first_then_backwards`. If later keys are seen too, backwards from the queries' own page."""
        first, last = self.sequence.first_page, self.sequence.last_page
        if self.shape.is_causal:
            yield from first_then_backwards(self.code, first, last + 1, 1)
            return
        others, own = (last - first).max(1), (self.span.position // PAGE - first).max(1)
        for done in self.code.range(0, last + 1 - first):
            now, following = (first + 1 + (own + 2 * others - step) % others for step in (done, done + 1))
            yield done.equals(0).select(first, now), following

    def sees(self, first_key: Value, query: Index, count: int) -> Value:
        """Whether a page matters to any of `count` queries of the span, from `query` on."""
        position, behind = self.span.position + query, self.behind(query)
        is_not_behind = sees_page(first_key, position, behind, self.sinks_end)
        end = position + count if self.shape.is_causal else (position + count + behind).max(self.sinks_end)
        is_seen: Value = is_not_behind & (first_key < end)
        return is_seen

    def units(self, tile: Value) -> list[Value]:
        """What takes a tile's dot products to scores in units of log 2."""
        unit, queries = (
            self.code.vector(self.arguments.scale * LOG2_E),
            self.queries.offset(tile * self.query_words),
        )
        if not self.format.is_int8:
            return [unit for _ in self.columns]
        return [(unit * queries[self.query_words - 1, x].bits_as(F32)).max(TINY) for x in self.columns]

    @property
    def scores_have_units(self) -> bool:
        return self.shape.is_capped or self.shape.has_biases

    def add_sink(self, tile: Value) -> None:
        for column, unit in zip(self.columns, self.units(tile), strict=True):
            maximum = self.maxima[tile, column] * (1.0 if self.scores_have_units else unit)
            weight = self.arguments.sink_weight(self.code, self.head, maximum)
            self.totals[tile, column] = self.totals[tile, column] + weight

    def behind(self, query: Index) -> Value:
        return self.behinds[query].to(I64)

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
        units, old = self.units(tile), [self.maxima[tile, column] for column in self.columns]
        maxima = [Variable(value) for value in old]
        self.score(queries, page, units, maxima, position - first_key)
        if self.scores_have_units:
            units = [code.vector(1.0) for _ in units]
        last_start = position + (self.width - 1) - self.behind(tile * self.width + (self.width - 1))
        first_end = position if self.shape.is_causal else position + self.behind(0)
        is_inside = (first_key + (PAGE - 1) <= first_end) & (first_key >= last_start)
        with code.when(~(is_inside & all_real)):
            for maximum, value in zip(maxima, old, strict=True):
                maximum.set(value)
            self.mask(tile, position, first_key, maxima)

        new = [maximum.get() for maximum in maxima]
        # Places past the last token may hold anything.
        end = self.sequence.end.min(position + self.width) if self.shape.is_causal else self.sequence.end
        keys = PAGE if self.format.is_int8 else (end - first_key).min(PAGE)
        if not self.shape.is_sparse:
            self.fold(tile, page, keys, False, [_Lanes(*x, None) for x in zip(old, new, units, strict=True)])
            return
        floors = [floor_of(top, self.cutoff / unit) for top, unit in zip(new, units, strict=True)]
        lanes = [_Lanes(*x) for x in zip(old, new, units, floors, strict=True)]

        def is_kept(key: Value) -> Value:
            kept = (
                ~(self.scores[key, column] < floor)
                for column, floor in zip(self.columns, floors, strict=True)
            )
            return functools.reduce(operator.or_, kept).any()

        count = Variable(code.integer(PAGE))
        with code.when(self.cutoff > -math.inf):
            count.set(self.picks.find(keys, is_kept))
        with code.either(count > _MOST_PICKED[self.format.is_int8]) as (many, few):
            with many:
                self.fold(tile, page, keys, False, lanes)
            with few, code.when(count > 0):
                self.fold(tile, page, count.get(), True, lanes)

    def fold(self, tile: Value, page: Page, keys: Index, are_picked: bool, lanes: list[_Lanes]) -> None:
        """Add the page's first `keys`, or that many picked ones. Either way gives the same bits."""
        code, dim, decays, steps = self.code, self.format.dim, [], []
        for column, part in zip(self.columns, lanes, strict=True):
            self.maxima[tile, column] = part.maximum
            decays.append(decay := exp2((part.old_maximum - part.maximum) * part.unit))
            total, step = self.exponentiate(column, part, page, keys if are_picked else None)
            self.totals[tile, column] = self.totals[tile, column].fma(decay, total)
            steps.append(step)
        sums = self.sums.offset(tile * dim)

        def finish(row: Index, column: int, product: Value) -> None:
            product = product * steps[column // code.lanes] if self.format.is_int8 else product
            sums[row, column] = sums[row, column].fma(decays[column // code.lanes], product)

        if not self.format.is_int8:
            picked = self.picks.indices if are_picked else None
            multiply(
                code, page.values.T, self.scores, (dim, self.width, keys), finish, unroll=True, picked=picked
            )
        elif are_picked:
            self.gather_values(page, words := (keys + 3) // 4)
            self.multiply_bytes(self.picked_values.T, self.weights, dim, words, finish, None)
        else:
            self.multiply_bytes(page.values.T, self.weights, dim, PAGE // 4, finish, None)

    def gather_values(self, page: Page, words: Index) -> None:
        """Lay the picked keys' values out as a page's are, four to a word."""
        for word in self.code.range(0, words):
            keys = [self.picks.indices[word * 4 + place] for place in range(4)]
            # A load that is off by a few bytes brings a key's byte to its new place in every word.
            rows = [
                (page.values.at(key // 4).view(I8) + (key % 4 - place)).view(I32)
                for place, key in enumerate(keys)
            ]
            for column in range(0, self.format.dim, self.code.lanes):
                parts = (
                    row.load(column, self.code.lanes) & (0xFF << 8 * place) for place, row in enumerate(rows)
                )
                self.picked_values[word, column] = functools.reduce(operator.or_, parts)

    def score(
        self, queries: Matrix, page: Page, units: list[Value], maxima: list[Variable], distance: Value
    ) -> None:
        """`distance` is from the page's first key to the tile's first query."""
        code, words, length = self.code, self.format.dim // self.format.packing, self.span.length
        biases = code.pointer(self.span.biases, F32) + (
            self.head * (2 * (length + BIAS_MARGIN)) + BIAS_MARGIN
        )

        def finish(key: Index, column: int, dots: Value) -> None:
            score = dots * page.key_scales[key] if self.format.is_int8 else dots
            if self.scores_have_units:
                score = score * units[column // code.lanes]
            if self.shape.is_capped:
                score = self.arguments.capped(score)
            if self.shape.has_biases:
                score = biases.load(length + distance + column - key, code.lanes).fma(LOG2_E, score)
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
        self, a: Matrix, b: Matrix, rows: int, words: Index, finish: Finish, start: Start | None
    ) -> None:
        """With starts, `b` is the signed side."""
        code, height = self.code, self.code.target.tile_rows
        for top in code.range(0, rows, height):
            operands = code, a.offset(top), b, height, len(self.columns)
            if isinstance(words, int):
                tile = byte_microkernel(*operands, words, a_is_signed=start is None, start=start)
            else:
                tile = word_microkernel(*operands, words, a_is_signed=True)
            for row, line in enumerate(tile):
                for column, dots in zip(self.columns, line, strict=True):
                    finish(top + row, column, dots.convert("sitofp", F32))

    def mask(self, tile: Value, position: Value, first_key: Value, maxima: list[Variable]) -> None:
        code = self.code
        for row in code.range(0, PAGE):
            key = first_key + row
            # A key that is not real is put out of every query's reach.
            hidden = -self.width if self.shape.is_causal else FAR + 1
            distances = code.lane_numbers((self.sequence.mask[key] > 0).select(position - key, hidden))
            for maximum, column in zip(maxima, self.columns, strict=True):
                reach = (key < self.sinks_end).select(
                    FAR, self.behinds.load(tile * self.width + column, code.lanes)
                )
                distance = distances + column if self.shape.is_causal else abs(distances + column)
                score = distance.within(reach).select(self.scores[row, column], -math.inf)
                self.scores[row, column] = score
                maximum.set(score.max(maximum))

    def exponentiate(
        self, column: int, lanes: _Lanes, page: Page, picked: Index | None
    ) -> tuple[Value, Value]:
        """Turn a vector's scores, or `picked` of them, into weights. Returns their sum and their scale."""
        code, is_int8, scores = self.code, self.format.is_int8, self.scores.offset(0, column)
        total, largest, peak = (Variable(code.vector(start)) for start in (0.0, TINY, 0.0))

        def weigh(key: Value) -> Value:
            weight = exp2((scores[key, 0] - lanes.maximum) * lanes.unit, coarse=is_int8)
            if lanes.floor is not None:
                weight = (scores[key, 0] < lanes.floor).select(0.0, weight)
            total.set(total + weight)
            if is_int8:
                weight = weight * page.value_scales[key]
                peak.set(peak.max(weight))
            return weight

        if picked is None:
            for first in code.range(0, PAGE, 4 * RUN):
                groups = [code.vector(-0.0)] * 2
                for index in range(4 * RUN):
                    scores[first + index, 0] = weight = weigh(first + index)
                    groups[index // 2 % 2] += weight
                largest.set(groups[0].max(groups[1]).max(largest))
        elif is_int8:
            fill(code, self.groups, _GROUPS, code.lanes, 0.0)
            for number in code.range(0, picked):
                key = self.picks.indices[number]
                scores[number, 0] = weight = weigh(key)
                group = key // (4 * RUN) * 2 + key // 2 % 2
                self.groups[group, 0] = self.groups[group, 0] + weight
            for place in range(3):  # The last word is filled up with weights of zero.
                scores[picked + place, 0], self.picks.indices[picked + place] = code.vector(0.0), 0
            for row in range(_GROUPS):
                largest.set(self.groups[row, 0].max(largest))
        else:
            for number in code.range(0, picked):
                scores[self.picks.indices[number], 0] = weigh(self.picks.indices[number])
        if not is_int8:
            return total.get(), code.vector(1.0)

        limit = weight_limit(code.target)
        if self.shape.is_sparse:  # Any two picked keys may become a pair, so each gets half of the range.
            largest.set(largest.max(peak * (self.cutoff > -math.inf).select(code.real(limit / 127), 0.0)))
        inverse = limit / largest.get()
        for word in code.range(0, PAGE // 4 if picked is None else (picked + 3) // 4):
            rounded = [scores[word * 4 + i, 0].fma(inverse, ROUNDER).bits_as(I32) for i in range(4)]
            excess = ROUNDER_BITS * 0x01010101 % 2**32  # What the rounder's bits add up to; below 2^32.
            packed = rounded[0] + (rounded[1] << 8) + (rounded[2] << 16) + (rounded[3] << 24)
            self.weights[word, column] = packed + (2**32 - excess)
        return total.get(), largest * (1 / limit)
