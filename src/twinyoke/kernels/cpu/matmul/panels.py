"""The loops around a product with weights: out[token, row] = sum over k of x[token, k] * w[row, k].

A task takes a panel of weight rows and a span of tokens. It repacks the panel into scratch, a chunk of the
depth at a time, and shows each chunk to all its tokens. Repacking costs about as much as ten tokens do, so
no second copy of the model is kept.

It reads the activations in place, which `update.Update` does not. For 512 tokens and a float32 weight of
1536 x 576 it is 1.2 times as fast (measured on one core of a 2.0 GHz Skylake Xeon).
"""

from typing import NamedTuple, Protocol

from ..codegen.code import Code, Matrix, Word
from ..codegen.values import F32, I8, Pointer, Value
from .blocking import by_place, chunk_size, prefetch_tile

MAX_SPAN = 528
"""Tokens in a task: whole tiles on every target."""
Shape = tuple[int, ...]
"""Of a stack: outer, inner, rows (or tokens) and depth."""


class Stack(NamedTuple):
    """Matrices along two outer dimensions. Strides count bytes."""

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
    """Tokens in a task."""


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
    chunk = chunk_size(product.depth, multiplier.chunk, multiplier.granule)

    for task in code.tasks():
        # Neighbouring panels share cache lines of the result, so they are not taken at the same time.
        panel = task % panels
        top = (panel // 2 + panel % 2 * ((panels + 1) // 2)) * width
        start, matrix = task // panels % spans * product.span, task // panels // spans
        outer, inner = matrix // product.inner, matrix % product.inner
        weights = product.weights.matrix(code, outer // product.outer_sharing, inner // product.inner_sharing)
        x = product.x.matrix(code, outer, inner)
        result = product.out.matrix(code, outer, inner).view(F32) + top
        out = Matrix(result, product.out.row_stride // 4, code.lanes)
        columns = (product.rows - top).min(width)
        stop = (start + product.span).min(product.tokens)
        for first in code.range(0, product.depth, chunk):
            count = (product.depth - first).min(chunk)
            is_last = first + count >= product.depth
            multiplier.pack(weights, top, first, count)
            for token in code.range(start, stop, height):
                corner, kept = out.offset(token), partial.offset(token - start)
                with code.when(is_last):
                    prefetch_tile(corner, height, width)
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
        place: is_later.select(total + partial[place], total)
        for place, total in by_place(sums, code.lanes).items()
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
