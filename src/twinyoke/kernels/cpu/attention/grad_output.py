"""What the backward kernels share: the gradient at the output, and the tensors for their results."""

from dataclasses import dataclass
from typing import NamedTuple

from ..codegen.code import Code, Word
from ..codegen.rows import Rows, Strided
from ..codegen.values import F32, Index, Pointer, Value
from ..codegen.vector import reduce
from .operands import Operands, Sizes, per_query

ROWS_PER_TASK = 512


class GradOutput(NamedTuple):
    g: Strided
    """The gradient at the output."""
    dots: Strided
    """float32 [batch, head, query]: g . out, which is what normalising takes from each weight's gradient."""


class Gradients(NamedTuple):
    """All float32, and all with a matrix for each query head."""

    q: Strided
    k: Strided
    v: Strided


class Queries:
    """One head's side of a backward pass."""

    def __init__(
        self, code: Code, operands: Operands, grad_output: GradOutput, sizes: Sizes, batch: Value, head: Value
    ) -> None:
        self.q = Rows.of(code, operands.q, sizes.dtype, sizes.dim, batch, head)
        self.g = Rows.of(code, grad_output.g, sizes.dtype, sizes.value_dim, batch, head)
        self.lse: Pointer = per_query(code, operands.lse, batch, head)
        self.dots: Pointer = per_query(code, grad_output.dots, batch, head)


def gradient_rows(code: Code, into: Gradients, sizes: Sizes, batch: Index, head: Index) -> list[Rows]:
    widths = sizes.dim, sizes.dim, sizes.value_dim
    return [
        Rows.of(code, gradient, "float32", width, batch, head)
        for gradient, width in zip(into, widths, strict=True)
    ]


class DotsArguments(NamedTuple):
    operands: Operands
    grad_output: GradOutput
    heads: Word


@dataclass(frozen=True)
class Dots:
    """Fills `GradOutput.dots`."""

    sizes: Sizes

    def emit(self, code: Code) -> None:
        (operands, grad_output, heads), width = code.arguments(DotsArguments), self.sizes.value_dim
        pair = code.matrix(2, width, F32)
        spans = (operands.queries + ROWS_PER_TASK - 1) // ROWS_PER_TASK
        for task in code.tasks():
            batch, head, first = task // spans // heads, task // spans % heads, task % spans * ROWS_PER_TASK
            side = Queries(code, operands, grad_output, self.sizes, batch, head)
            out = Rows.of(code, operands.out, self.sizes.dtype, width, batch, head)
            for row in code.range(first, operands.queries.min(first + ROWS_PER_TASK)):
                side.g.read(row, pair.at(0))
                out.read(row, pair.at(1))
                total = code.vector(0.0)
                for column in range(0, width, code.lanes):
                    total = pair[0, column].fma(pair[1, column], total)
                side.dots[row] = reduce(total, Value.__add__)
