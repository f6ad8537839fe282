"""Products by the bfloat16 dot instruction. Both sides are rounded to bfloat16, and sums are in float32.

Weights are read where they lie, in any float type, and `panels.py` has the loops. A word is two bfloat16 that
are consecutive along the depth, which must be a multiple of RUN.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..codegen import jit
from ..codegen.code import Code, Matrix, Word
from ..codegen.rows import STORED_AS, DType, widened
from ..codegen.values import F32, I16, I32, Pointer, Value, byte_size
from ..codegen.vector import store_rows, to_bf16, transposed
from ..target import Target, host_target
from ..threads import Job
from .microkernel import microkernel
from .panels import Product, Shape, Stack, emit_product

RUN = 32


class _Arguments(NamedTuple):
    x: Stack
    into: Word
    tokens: Word
    depth: Word


@dataclass(frozen=True)
class RoundActivations:
    """A task is a token. Those past the end repeat the last, so that every tile is whole."""

    def emit(self, code: Code) -> None:
        arguments = code.arguments(_Arguments)
        for task in code.tasks():
            row = code.pointer(
                arguments.x.address + task.min(arguments.tokens - 1) * arguments.x.row_stride, F32
            )
            into = code.pointer(arguments.into, I16) + task * arguments.depth
            for first in code.range(0, arguments.depth, code.lanes):
                into[first] = to_bf16(row.load(first, code.lanes))


@dataclass(frozen=True)
class BFloatProduct:
    """A `weight.Format` for one matrix of activations."""

    dtype: DType

    @property
    def block(self) -> tuple[int, int, int]:
        return 1, RUN, RUN * byte_size(STORED_AS[self.dtype])

    def best_target(self) -> Target | None:
        target = host_target()
        return target if target and target.bf16_dot else None

    def tile(self, target: Target) -> tuple[int, int]:
        return target.long_tile

    def prepare(
        self, x: Stack, shape: Shape, target: Target, workspace: Callable[[int], int]
    ) -> tuple[list[Job], Stack]:
        tokens, depth = shape[2:]
        rows = tokens + target.long_tile[0]
        rounded = Stack(workspace(2 * rows * depth), 0, 0, 2 * depth)
        return [
            Job(jit.load(RoundActivations(), target), rows, _Arguments(x, rounded.address, tokens, depth))
        ], rounded

    def emit(self, code: Code) -> None:
        product = code.arguments(Product)
        emit_product(code, product, _Multiplier(code, product, self.dtype))


class _Multiplier:
    chunk, granule = 1024, RUN

    def __init__(self, code: Code, product: Product, dtype: DType) -> None:
        self.code, self.product, self.dtype = code, product, dtype
        self.tile = code.target.long_tile
        self.panel = code.matrix(self.chunk // 2, self.tile[1] * code.lanes, I32)

    def pack(self, weights: Pointer, top: Value, first: Value, count: Value) -> None:
        code, product, lanes = self.code, self.product, self.code.lanes

        def words(row: Pointer, word: Value) -> Value:
            stored = row.view(STORED_AS[self.dtype]).load(first + word * 2, 2 * lanes)
            return (stored if self.dtype == "bfloat16" else to_bf16(widened(stored, self.dtype))).regrouped(
                I32
            )

        for left in code.range(0, self.panel.row_stride, lanes):
            numbers = [(top + left + lane).min(product.rows - 1) for lane in range(lanes)]
            rows = [weights + number * product.weights.row_stride for number in numbers]
            for word in code.range(0, count // 2, lanes):
                store_rows(self.panel)(word, left, transposed([words(row, word) for row in rows]))

    def multiply(self, x: Pointer, token: Value, first: Value, count: Value) -> list[list[Value]]:
        stride = self.product.x.row_stride
        tokens = Matrix((x + token * stride).view(I32) + first // 2, stride // 4, self.code.lanes)
        return microkernel(self.code, tokens, self.panel, *self.tile, count // 2, lambda _: None)
