"""Attention of single queries over a paged cache, where memory sets the pace. The numbers are `prefill.py`'s.

Lanes hold keys here. A task reads a share of one key/value head's pages once, for all the query heads that
use it. The last task of a head to finish merges the shares.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..attention.operands import FLOOR
from ..codegen.code import CACHE_LINE, Code, Matrix, Word
from ..codegen.rows import Rows
from ..codegen.values import F32, I8, I32, I64, Index, Pointer, Value, Variable
from ..codegen.vector import LOG2_E, exp2, fill, reciprocal_or_zero, reduce
from ..matmul.dots import RUN, Start, byte_microkernel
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
        self.result = code.matrix(1, self.dim)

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
            self.reaches[2 * head], self.reaches[2 * head + 1] = behind, sinks_end = sequence.reach(
                kv_head * group + head
            )
            most_behind.set(most_behind.max(behind))
            last_sink.set(last_sink.max(sinks_end))
            fill(code, partials.offset(head), 1, self.dim + 16, 0.0)
            partials.at(head, self.dim)[0] = FLOOR

        # Shares take turns at the pages, so that a window at the end is divided as evenly as a full head.
        for number in code.range(sequence.first_page + task % shares, sequence.last_page + 1, shares):
            first_key = number * PAGE
            with code.when(sees_page(first_key, span.position, most_behind, last_sink)):
                page = self.format.at(code, sequence.address(number))
                self.upcoming = Variable(sequence.address(number + shares))
                self.upcoming_end = self.upcoming + self.format.size
                for head in code.range(0, group):
                    reach = self.reaches[2 * head], self.reaches[2 * head + 1]
                    with code.when(sees_page(first_key, span.position, *reach)):
                        self.visit(
                            queries.offset(head),
                            partials.offset(head),
                            page,
                            first_key,
                            span.position,
                            *reach,
                        )
                for address in code.range(self.upcoming.get(), self.upcoming_end, CACHE_LINE):
                    code.pointer(address, I8).prefetch()

        finished = code.pointer(self.shares.finished, I64) + unit
        with code.when(finished.take_next().equals(shares - 1)):
            finished[0] = 0
            for head in code.range(0, group):
                self.merge(unit * shares, head)
                out = Rows.of(code, arguments.out, "float32", self.dim, 0, kv_head * group + head)
                out.write(span.row, self.result.start)

    def multiply(self, a: Matrix, b: Matrix, columns: int, depth: Index, start: Start | None) -> list[Value]:
        """One row times a matrix of the page. Meanwhile it prefetches this head's part of the next page."""
        code, results = self.code, []
        for left in range(0, columns, _VECTORS * code.lanes):
            vectors, right = min(_VECTORS, (columns - left) // code.lanes), b.offset(0, left)
            prefetch = self.prefetcher(RUN * 4 * vectors * code.lanes)
            if self.format.is_int8:
                assert isinstance(depth, int)
                (sums,) = byte_microkernel(
                    code,
                    a,
                    right,
                    1,
                    vectors,
                    depth,
                    a_is_signed=start is not None,
                    start=start,
                    meanwhile=prefetch,
                )
                results += [total.convert("sitofp", F32) for total in sums]
            else:
                results += microkernel(code, a, right, 1, vectors, depth, prefetch)[0]
        return results

    def prefetcher(self, bytes_read: int) -> Callable[[Value], None]:
        size = -(-bytes_read // self.shape.group)

        def prefetch(_: Value) -> None:
            for offset in range(0, size, CACHE_LINE):
                self.code.pointer(self.upcoming + offset, I8).prefetch()
            self.upcoming.set(self.upcoming + size)

        return prefetch

    def visit(
        self, query: Matrix, partial: Matrix, page: Page,
        first_key: Value, position: Value, behind: Value, sinks_end: Value,
    ) -> None:  # fmt: skip
        """Fold a page into one query's partial result."""
        code, is_int8, lanes = self.code, self.format.is_int8, self.code.lanes
        words, unit = self.dim // self.format.packing, code.real(self.arguments.scale * LOG2_E)
        if is_int8:
            unit = unit * query.scalar(0, self.format.query_words(code.target) - 1).bits_as(F32)

        def start(_: int, __: int, run: Index) -> Value:
            return query.scalar(0, words + run).splat(lanes)

        statistics = partial.at(0, self.dim)
        old = statistics[0]
        maximum, scores = old.splat(lanes), []
        for key, dots in zip(
            range(0, PAGE, lanes), self.multiply(query, page.keys, PAGE, words, start), strict=True
        ):
            score = (dots * page.key_scales.load(key, lanes) if is_int8 else dots) * unit
            score = self.arguments.capped(score) if self.shape.is_capped else score
            at = code.lane_numbers(first_key + key)
            is_near = (at >= (position - behind).to(I32)) | (at < sinks_end.to(I32))
            is_real = self.sequence.mask.load(first_key + key, lanes).to(I32) > 0
            scores.append((is_near & is_real & (at <= position.to(I32))).select(score, -math.inf))
            maximum = maximum.max(scores[-1])
        statistics[0] = new = reduce(maximum, Value.max)
        decay, total = exp2(old - new), code.vector(-0.0)
        for key, score in zip(range(0, PAGE, lanes), scores, strict=True):
            weights = exp2(score - new, coarse=is_int8)
            total = total + weights
            self.scores[0, key] = weights * page.value_scales.load(key, lanes) if is_int8 else weights
        statistics[1] = statistics[1].fma(decay, reduce(total, Value.__add__))

        if is_int8:
            step = self.round_weights(self.scores.start)
            sums = [x * step for x in self.multiply(self.weights, page.values, self.dim, PAGE // 4, None)]
        else:  # Places past the last token may hold anything.
            sums = self.multiply(
                self.scores, page.values, self.dim, (position + 1 - first_key).min(PAGE), None
            )
        for column, part in zip(range(0, self.dim, lanes), sums, strict=True):
            partial[0, column] = partial[0, column].fma(decay, part)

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

    def merge(self, first_task: Value, head: Value) -> None:
        code, dim = self.code, self.dim
        tasks, columns = (first_task, first_task + self.shares.number), range(0, dim, code.lanes)
        maximum, total = Variable(code.real(FLOOR)), Variable(code.real(0.0))
        for task in code.range(*tasks):
            maximum.set(maximum.max(self.partials(task).scalar(head, dim)))
        fill(code, self.result, 1, dim, 0.0)
        for task in code.range(*tasks):
            partial = self.partials(task).offset(head)
            weight = exp2(partial.scalar(0, dim) - maximum)
            total.set(partial.scalar(0, dim + 1).fma(weight, total))
            for column in columns:
                self.result[0, column] = partial[0, column].fma(weight, self.result[0, column])
        for column in columns:
            self.result[0, column] = self.result[0, column] * reciprocal_or_zero(total)
