"""Attention of single queries over a paged cache, where memory sets the pace. The numbers are `prefill.py`'s.

Lanes hold keys here. A task reads a share of one key/value head's pages once, for all the query heads that
use it. The last task of a head to finish merges the shares.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..attention.decode import merge
from ..attention.operands import FLOOR
from ..attention.skipping import Picks, cutoff_of, floor_of
from ..codegen.code import CACHE_LINE, Code, Matrix, Word
from ..codegen.rows import Rows
from ..codegen.values import F32, I8, I32, I64, Index, Pointer, Value, Variable
from ..codegen.vector import LOG2_E, exp2, fill, reduce
from ..matmul.dots import RUN, Start, byte_microkernel, word_microkernel
from ..matmul.microkernel import microkernel
from ..matmul.quantize import ROUNDER, RUN_BYTES, TINY, group_sums
from .pages import PAGE, Page
from .spans import Arguments, LayerShape, Sequence, Span, sees_page, weight_limit

_VECTORS = 4
"""In a tile, which has one row."""


class Shares(NamedTuple):
    """These follow the `Arguments`."""

    number: Word
    """Of shares for each key/value head."""
    partials: Word
    """The address of `partial_floats` for each task."""
    finished: Word
    """The address of an int64 zero for each span and key/value head. The kernel leaves them zero."""


class _Sight(NamedTuple):
    """A page, a query and what it sees: the arguments of `sees_page`."""

    first_key: Value
    position: Value
    behind: Value
    sinks_end: Value


def _largest(old: Value, scores: list[Value]) -> Value:
    return reduce(functools.reduce(Value.max, scores, scores[0].like(old)), Value.max)


def partial_floats(shape: LayerShape) -> int:
    """For each query head: its weighted sums, and on a cache line of their own its maximum and total."""
    return shape.group * (shape.format.dim + 16)


@dataclass(frozen=True)
class PagedDecode:
    shape: LayerShape

    def emit(self, code: Code) -> None:
        emitter = _Emitter(code, self.shape)
        for task in code.tasks():
            emitter.task(task)


class _Emitter:
    def __init__(self, code: Code, shape: LayerShape) -> None:
        self.code, self.shape, self.format, self.dim = code, shape, shape.format, shape.format.dim
        self.arguments, self.shares = code.arguments(Arguments), code.arguments(Shares)
        self.reaches = code.scratch(2 * shape.group, I64)
        self.scores = code.matrix(1, PAGE)
        self.weights = code.matrix(1, PAGE // 4, I32)
        self.result, self.picks = code.matrix(1, self.dim), Picks(code, PAGE)
        self.half = 4 * PAGE * self.dim // self.format.packing
        """The bytes of a page's keys, and of its values."""

    def partials(self, task: Value) -> Matrix:
        start = self.code.pointer(self.shares.partials, F32) + task * partial_floats(self.shape)
        return Matrix(start, self.dim + 16, self.code.lanes)

    def task(self, task: Value) -> None:
        code, arguments, group, shares = self.code, self.arguments, self.shape.group, self.shares.number
        unit = task // shares
        span, kv_head = (
            code.entry(Span, arguments.spans, unit // self.shape.kv_heads),
            unit % self.shape.kv_heads,
        )
        self.sequence = sequence = Sequence(code, arguments, span, kv_head)
        partials, words = self.partials(task), self.format.query_words(code.target)
        row = (
            code.pointer(arguments.queries, I32 if self.format.is_int8 else F32)
            + span.row * arguments.query_stride
        )
        queries = Matrix(row + kv_head * (group * words), words, code.lanes)
        most_behind, last_sink = Variable(code.integer(0)), Variable(code.integer(0))
        for head in code.range(0, group):
            self.reaches[2 * head] = behind = sequence.behind(kv_head * group + head, span.position)
            self.reaches[2 * head + 1] = sinks_end = sequence.sinks_end(kv_head * group + head)
            most_behind.set(most_behind.max(behind))
            last_sink.set(last_sink.max(sinks_end))
            fill(code, partials.offset(head), 1, self.dim + 16, 0.0)
            partials.at(head, self.dim)[0] = FLOOR

        def heads_that_see(first_key: Value) -> Iterator[tuple[Value, _Sight]]:
            for head in code.range(0, group):
                sight = _Sight(first_key, span.position, self.reaches[2 * head], self.reaches[2 * head + 1])
                with code.when(sees_page(*sight)):
                    yield head, sight

        # Every share starts from the first page's maximum, which is often the true one.
        if self.shape.is_sparse:
            with code.when(sequence.first_page <= sequence.last_page):
                self.look_ahead(address := sequence.address(sequence.first_page))
                for head, sight in heads_that_see(sequence.first_page * PAGE):
                    scores = self.score(queries.offset(head), self.format.at(code, address), sight)
                    partials.at(head, self.dim)[0] = _largest(code.real(FLOOR), scores)

        # Shares take turns at the pages, so that a window at the end is divided as evenly as a full head. The
        # nearest come first, since they have the next largest weights.
        for back in code.range(task % shares, sequence.last_page + 1 - sequence.first_page, shares):
            number = sequence.last_page - back
            with code.when(sees_page(number * PAGE, span.position, most_behind, last_sink)):
                page = self.format.at(code, sequence.address(number))
                self.look_ahead(sequence.address(number - shares))
                for head, sight in heads_that_see(number * PAGE):
                    cutoff = cutoff_of(sequence.window(kv_head * group + head).cutoff)
                    self.visit(queries.offset(head), partials.offset(head), page, sight, cutoff)
                self.finish_looking_ahead()

        finished = code.pointer(self.shares.finished, I64) + unit
        with code.when(finished.take_next().equals(shares - 1)):
            finished[0] = 0
            for head in code.range(0, group):
                tasks = unit * shares, (unit + 1) * shares
                top, total = merge(
                    code, tasks, lambda x: self.partials(x).offset(head), self.result, self.dim
                )
                if self.shape.has_sink_logits:
                    share = total / (total + arguments.sink_weight(code, kv_head * group + head, top))
                    for column in range(0, self.dim, code.lanes):
                        self.result[0, column] = self.result[0, column] * share
                out = Rows.of(code, arguments.out, "float32", self.dim, 0, kv_head * group + head)
                out.write(span.row, self.result.start)

    def look_ahead(self, address: Value) -> None:
        """Name the next page. Reading a part of this page prefetches the same part of that."""
        self.upcoming = address
        self.next_keys, self.next_values = Variable(address), Variable(address + self.half)

    def finish_looking_ahead(self) -> None:
        """If every head picked single values of this page, the next one's are left until they are wanted."""
        values, scales = self.upcoming + self.half, self.upcoming + 2 * self.half
        first_value = self.next_values.equals(values).select(scales, self.next_values.min(scales))
        for start, stop in ((self.next_keys.get(), values), (first_value, self.upcoming + self.format.size)):
            for address in self.code.range(start, stop, CACHE_LINE):
                self.code.pointer(address, I8).prefetch()

    def multiply(
        self, a: Matrix, b: Matrix, columns: int, depth: Index, start: Start | None, ahead: Variable | None
    ) -> list[Value]:
        """One row times a matrix of the page, prefetching from `ahead`. With None, `depth` counts picks."""
        code, results = self.code, []
        for left in range(0, columns, _VECTORS * code.lanes):
            vectors = min(_VECTORS, (columns - left) // code.lanes)
            operands = code, a, b.offset(0, left), 1, vectors
            prefetch = None if ahead is None else self.prefetcher(ahead, RUN * 4 * vectors * code.lanes)
            picked = self.picks.indices if ahead is None else None
            if not self.format.is_int8:
                results += microkernel(*operands, depth, prefetch, picked)[0]
                continue
            if isinstance(depth, int):
                is_signed = start is not None
                (sums,) = byte_microkernel(
                    *operands, depth, a_is_signed=is_signed, start=start, meanwhile=prefetch
                )
            else:
                (sums,) = word_microkernel(*operands, depth, a_is_signed=False, picked=picked)
            results += [total.convert("sitofp", F32) for total in sums]
        return results

    def prefetcher(self, ahead: Variable, bytes_read: int) -> Callable[[Value], None]:
        size = -(-bytes_read // self.shape.group)

        def prefetch(_: Value) -> None:
            for offset in range(0, size, CACHE_LINE):
                self.code.pointer(ahead + offset, I8).prefetch()
            ahead.set(ahead + size)

        return prefetch

    def score(self, query: Matrix, page: Page, sight: _Sight) -> list[Value]:
        """In units of log 2, with -inf for hidden keys."""
        code, is_int8, lanes = self.code, self.format.is_int8, self.code.lanes
        words, unit = self.dim // self.format.packing, code.real(self.arguments.scale * LOG2_E)
        if is_int8:
            unit = unit * query.scalar(0, self.format.query_words(code.target) - 1).bits_as(F32)

        def start(_: int, __: int, run: Index) -> Value:
            return query.scalar(0, words + run).splat(lanes)

        products, scores = self.multiply(query, page.keys, PAGE, words, start, self.next_keys), []
        for key, dots in zip(range(0, PAGE, lanes), products, strict=True):
            score = (dots * page.key_scales.load(key, lanes) if is_int8 else dots) * unit
            score = self.arguments.capped(score) if self.shape.is_capped else score
            at = code.lane_numbers(sight.first_key + key)
            is_near = (at >= (sight.position - sight.behind).to(I32)) | (at < sight.sinks_end.to(I32))
            is_real = self.sequence.mask.load(sight.first_key + key, lanes).to(I32) > 0
            scores.append((is_near & is_real & (at <= sight.position.to(I32))).select(score, -math.inf))
        return scores

    def visit(self, query: Matrix, partial: Matrix, page: Page, sight: _Sight, cutoff: Value) -> None:
        """Fold a page into one query's partial result."""
        scores = self.score(query, page, sight)
        # Places past the last token may hold anything.
        keys = (sight.position + 1 - sight.first_key).min(PAGE)
        if not self.shape.is_sparse:
            self.fold(partial, page, scores, keys, None)
            return
        floor = floor_of(partial.scalar(0, self.dim), cutoff)
        with self.code.when(functools.reduce(operator.or_, (~(x < floor) for x in scores)).any()):
            self.fold(partial, page, scores, keys, cutoff)

    def fold(
        self, partial: Matrix, page: Page, scores: list[Value], keys: Value, cutoff: Value | None
    ) -> None:
        code, is_int8, lanes = self.code, self.format.is_int8, self.code.lanes
        statistics = partial.at(0, self.dim)
        old = statistics[0]
        statistics[0] = new = _largest(old, scores)
        decay, total = exp2(old - new), code.vector(-0.0)
        for key, score in zip(range(0, PAGE, lanes), scores, strict=True):
            weights = exp2(score - new, coarse=is_int8)
            if cutoff is not None:
                weights = (score < floor_of(new, cutoff)).select(0.0, weights)
            total = total + weights
            self.scores[0, key] = weights * page.value_scales.load(key, lanes) if is_int8 else weights
        statistics[1] = statistics[1].fma(decay, reduce(total, Value.__add__))
        step = self.round_weights(self.scores.start) if is_int8 else None
        factors, words = (self.weights, PAGE // 4) if is_int8 else (self.scores, keys)

        def add(depth: Index, ahead: Variable | None) -> None:
            sums = self.multiply(factors, page.values, self.dim, depth, None, ahead)
            for column, part in zip(range(0, self.dim, lanes), sums, strict=True):
                partial[0, column] = partial[0, column].fma(decay, part if step is None else part * step)

        if cutoff is None:
            add(words, self.next_values)
            return
        size = PAGE // self.format.packing
        with code.either(factors.start.load(0, size).equals(0).count() * 2 < size) as (many, few):
            with many:
                add(words, self.next_values)
            with few:
                add(self.picks.find(words, lambda word: ~factors.scalar(0, word).equals(0)), None)

    def round_weights(self, weights: Pointer) -> Value:
        """Returns their scale."""
        runs = [weights.load(first, RUN_BYTES) for first in range(0, PAGE, RUN_BYTES)]
        groups = self.code.real(TINY).splat(4)
        for run in runs:
            groups = groups.max(group_sums(run))
        largest, limit = reduce(groups, Value.max), weight_limit(self.code.target)
        for number, run in enumerate(runs):
            self.weights.start.view(I8)[number * RUN_BYTES] = (
                run.fma(limit / largest, ROUNDER).bits_as(I32).to(I8)
            )
        return largest * (1 / limit)
