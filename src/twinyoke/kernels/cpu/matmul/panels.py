"""The loops around a product with weights: out[token, row] = sum over k of x[token, k] * w[row, k].

A task takes a panel of weight rows and a span of tokens. It repacks the panel into scratch, a chunk of the
depth at a time, and shows each chunk to all its tokens. Repacking costs about as much as ten tokens do, so
no second copy of the model is kept.
"""

from typing import NamedTuple, Protocol

from ..codegen.code import CACHE_LINE, Code, Matrix, Word
from ..codegen.values import F32, I8, Pointer, Value

MAX_SPAN = 528
"""Tokens in a task: whole tiles on every target."""


class Stack(NamedTuple):
    """Matrices along two outer dimensions. Steps count bytes."""

    address: Word
    outer_stride: Word
    inner_stride: Word
    row_stride: Word

    def matrix(self, code: Code, outer: Value, inner: Value) -> Pointer:
        return code.pointer(self.address + outer * self.outer_stride + inner * self.inner_stride, I8)


class Product(NamedTuple):
    weights: Stack
    x: Stack
    out: Stack
    inner: Word
    """The extent of the inner dimension of `x` and `out`."""
    outer_sharing: Word
    inner_sharing: Word
    """How many consecutive matrices of `x` meet one of the weights."""
    rows: Word
    tokens: Word
    depth: Word
    span: Word


class Multiplier(Protocol):
    tile: tuple[int, int]
    """Tokens, and vectors of weight rows."""
    chunk: int
    granule: int
    """A chunk is a multiple of this, and at most `chunk`."""

    def pack(self, weights: Pointer, top: Value, first: Value, count: Value) -> None:
        """Copy to scratch `count` columns of the panel that starts at row `top`."""

    def multiply(self, x: Pointer, token: Value, first: Value, count: Value) -> list[list[Value]]:
        """One tile of the product with what was packed last."""


def emit_product(code: Code, product: Product, multiplier: Multiplier) -> None:
    height, vectors = multiplier.tile
    width = vectors * code.lanes
    partial = code.matrix(MAX_SPAN, width)
    panels = (product.rows + width - 1) // width
    spans = (product.tokens + product.span - 1) // product.span
    chunks = (product.depth + multiplier.chunk - 1) // multiplier.chunk
    chunk = ((product.depth + chunks - 1) // chunks + multiplier.granule - 1) // multiplier.granule
    chunk = chunk * multiplier.granule

    for task in code.tasks():
        # Neighbouring panels share cache lines of the result, so they are not taken at the same time.
        panel = task % panels
        top = (panel // 2 + panel % 2 * ((panels + 1) // 2)) * width
        start, matrix = task // panels % spans * product.span, task // panels // spans
        outer, inner = matrix // product.inner, matrix % product.inner
        weights = product.weights.matrix(code, outer // product.outer_sharing, inner // product.inner_sharing)
        x = product.x.matrix(code, outer, inner)
        out = Matrix(
            product.out.matrix(code, outer, inner).view(F32) + top, product.out.row_stride // 4, code.lanes
        )
        columns = (product.rows - top).min(width)
        stop = (start + product.span).min(product.tokens)
        for first in code.range(0, product.depth, chunk):
            count = (product.depth - first).min(chunk)
            is_last = first + count >= product.depth
            multiplier.pack(weights, top, first, count)
            for token in code.range(start, stop, height):
                corner, kept = out.offset(token), partial.offset(token - start)
                with code.when(is_last):
                    for row in range(height):
                        for column in range(0, width + 1, CACHE_LINE // 4):
                            corner.at(row, min(column, width - 1)).prefetch()
                sums = multiplier.multiply(x, token, first, count)
                _keep(code, sums, corner, kept, first > 0, is_last, (stop - token).min(height), columns)


def _keep(
    code: Code,
    sums: list[list[Value]],
    out: Matrix,
    partial: Matrix,
    is_later: Value,
    is_last: Value,
    rows: Value,
    columns: Value,
) -> None:
    """Add what earlier chunks gave. A whole, finished tile goes straight out; others go through scratch."""
    is_whole = rows.equals(len(sums)) & columns.equals(len(sums[0]) * code.lanes)
    totals = {
        (row, vector * code.lanes): is_later.select(total + partial[row, vector * code.lanes], total)
        for row, line in enumerate(sums)
        for vector, total in enumerate(line)
    }
    with code.either(is_last & is_whole) as (direct, indirect):
        with direct:
            for place, total in totals.items():
                out[place] = total
        with indirect:
            for place, total in totals.items():
                partial[place] = total
            for row in code.range(0, is_last.select(rows, 0)):
                for column in code.range(0, columns):
                    out[row, column] = partial.scalar(row, column)
