"""The product of a mixture of experts: out[token, j] = x[token, j] @ weight[choices[token, j]]^T.

A task is some rows of one expert's weight. It lists the (token, j) pairs that chose that expert, copies their
inputs together, and multiplies them as a dense product would. So each chosen expert is read once for the
whole chunk, the others are not read at all, and no sort has to come first.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ..attention.skipping import Picks
from ..codegen import jit
from ..codegen.code import Code, Matrix, Word, round_up
from ..codegen.values import F32, I64, Index, Pointer, Value, Variable
from ..matmul.blocking import chunk_size
from ..matmul.int8 import Int8Product
from ..matmul.panels import Stack
from ..matmul.streaming import StreamingProduct
from ..target import Target
from ..threads import Job
from .rows import vectors

MAX_TOKENS = 256
"""In a launch."""
_GROUP = 96
"""Pairs that are multiplied together: whole tiles on every target."""
_TASKS_PER_THREAD = 8


class _Arguments(NamedTuple):
    weights: Word
    expert_bytes: Word
    tokens: Word
    x: Word
    x_stride: Word
    choices: Word
    choices_stride: Word
    out: Word
    out_stride: Word
    """Strides count words from token to token."""
    rows_per_task: Word
    is_by_pair: Word
    """Whether tasks are numbered by pair, not by expert. Only an expert's first pair then does its work."""


@dataclass(frozen=True)
class ExpertProduct:
    dense: Int8Product | StreamingProduct
    rows: int
    """Of each expert's weight."""
    chosen: int
    """Experts for each token."""
    shares_input: bool
    """Whether a token has one input for all its experts."""

    def emit(self, code: Code) -> None:
        arguments, words, chosen = code.arguments(_Arguments), self.dense.x_words(code.target), self.chosen
        x, choices, out = (
            Matrix(code.pointer(address, F32), stride, code.lanes)
            for address, stride in zip(arguments[3:9:2], arguments[4:9:2], strict=True)
        )
        inputs, results = code.matrix(_GROUP, words), code.matrix(_GROUP, round_up(self.rows, 16), skew=True)
        pairs, parts = (
            Picks(code, MAX_TOKENS * chosen),
            (arguments.rows_per_task + self.rows - 1) // arguments.rows_per_task,
        )

        def expert_of(pair: Value) -> Value:
            return choices.scalar(pair // chosen, pair % chosen).convert("fptosi", I64)

        for task in code.tasks():
            unit, first = task // parts, task % parts * arguments.rows_per_task
            expert, stop = Variable(unit), (first + arguments.rows_per_task).min(self.rows)
            with code.when(arguments.is_by_pair > 0):
                expert.set(expert_of(unit))
            count = pairs.find(arguments.tokens * chosen, lambda pair: expert_of(pair).equals(expert))
            with code.when((count > 0) & (arguments.is_by_pair.equals(0) | pairs.indices[0].equals(unit))):
                weights, group = (
                    arguments.weights + expert * arguments.expert_bytes,
                    chunk_size(count, _GROUP, 12),
                )
                for start in code.range(0, count, group):
                    size = (count - start).min(group)
                    for place in code.range(0, size):
                        pair = pairs.indices[start + place]
                        column = 0 if self.shares_input else pair % chosen * words
                        _copy(code, x.at(pair // chosen, column), inputs.at(place), words)
                    self.dense.block(
                        code, weights, code.integer(self.rows), (first, stop), inputs, size, results
                    )
                    for place in code.range(0, size):
                        pair = pairs.indices[start + place]
                        into = out.at(pair // chosen, pair % chosen * self.rows + first)
                        _copy(code, results.at(place, first), into, stop - first)

    def job(
        self, weights: int, expert_bytes: int, experts: int, x: Stack, choices: Stack, tokens: int,
        out: Stack,
        threads: int, target: Target,
    ) -> Job:  # fmt: skip
        """`choices` are floats below `experts`, and distinct for each token."""
        assert tokens <= MAX_TOKENS
        units, tile = min(experts, tokens * self.chosen), self.dense.tile_rows(target)
        wanted = (
            threads if tokens == 1 else _TASKS_PER_THREAD * threads
        )  # A single token's tasks are all alike.
        parts = 1 if tokens == 1 and units % threads == 0 else max(threads, -(-wanted // units))
        per_task = round_up(-(-self.rows // parts), tile)
        operands = [word for stack in (x, choices, out) for word in (stack.address, stack.row_stride // 4)]
        arguments = weights, expert_bytes, tokens, *operands, per_task, int(units < experts)
        return Job(jit.load(self, target), units * -(-self.rows // per_task), arguments)


def _copy(code: Code, source: Pointer, into: Pointer, count: Index) -> None:
    if isinstance(count, int):
        vectors(code, count, lambda first, lanes: into.__setitem__(first, source.load(first, lanes)))
        return
    whole = count - count % code.lanes
    for first in code.range(0, whole, code.lanes):
        into[first] = source.load(first, code.lanes)
    for first in code.range(whole, count):
        into[first] = source[first]
