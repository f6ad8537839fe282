"""The matrix engine: one register-tiled microkernel, and the loops that cover a product with it."""

from collections.abc import Callable

from llvmlite import ir

from ..codegen.code import Code, Matrix
from ..codegen.values import F32, F64, I32, Index, Pointer, Value, Variable, call

Finish = Callable[[Index, int, Value], None]
"""Receives (row, column, vector) for each vector of a product, while it is still in a register."""
_UNROLL = 4


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat, which llvmlite does not name."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def _multiply_add(code: Code, a: Value, b: Value, total: Value) -> Value:
    if a.element != I32:
        return a.fma(b, total)
    assert code.target.bf16_dot
    halves = ir.VectorType(_BFloat(), 2 * code.lanes)
    operands = [code.builder.bitcast(pairs.raw, halves) for pairs in (b, a)]
    return call(code.builder, code.target.bf16_dot, total.type, [total.raw, *operands])


def microkernel(
    code: Code,
    a: Matrix,
    b: Matrix,
    rows: int,
    vectors: int,
    depth: Index,
    meanwhile: Callable[[Value], None] | None = None,
    picked: Pointer | None = None,
) -> list[list[Value]]:
    """a[:rows, :depth] @ b[:depth, :vectors * lanes], summed in registers.

    Elements of `a` are broadcast one by one, so it may have any strides; rows of `b` are contiguous.
    Both hold float32, float64, or int32 that are pairs of bf16, consecutive along the depth.
    `meanwhile` is for long products: it gets every fourth index along the depth, and can prefetch.
    With `picked`, the sum is over the first `depth` indices that it lists.
    """
    zeros = Value(code.builder, (F64 if b.start.element == F64 else F32)(0.0)).splat(b.lanes)
    sums = [[Variable(zeros) for _ in range(vectors)] for _ in range(rows)]
    starts = [a.at(row).opaque() if meanwhile else a.at(row) for row in range(rows)]

    def add(first: Value, steps: int) -> None:
        right = b.offset(first)
        for step in range(steps):
            index = picked[first + step] if picked else first + step
            source = b.offset(index) if picked else right.offset(step)
            line = [source[0, vector * b.lanes] for vector in range(vectors)]
            for row in range(rows):
                factor = starts[row][index * a.column_stride].splat(b.lanes)
                for total, part in zip(sums[row], line, strict=True):
                    total.set(_multiply_add(code, factor, part, total))

    is_whole = isinstance(depth, int) and depth % _UNROLL == 0
    unrolled: Index = 0
    if is_whole or meanwhile:
        unrolled = depth // _UNROLL * _UNROLL
        for first in code.range(0, unrolled, _UNROLL):
            if meanwhile:
                meanwhile(first)
            add(first, _UNROLL)
    if not is_whole:
        for first in code.range(unrolled, depth):
            add(first, 1)
    return [[total.get() for total in row] for row in sums]


def storing_in(result: Matrix) -> Finish:
    return lambda row, column, product: result.__setitem__((row, column), product)


def adding_to(sums: Matrix) -> Finish:
    def finish(row: Index, column: int, product: Value) -> None:
        sums[row, column] = sums[row, column] + product

    return finish


def multiply(
    code: Code,
    a: Matrix,
    b: Matrix,
    shape: tuple[Index, int, Index],
    finish: Finish,
    each_tile: Callable[[], None] | None = None,
    *,
    unroll: bool = False,
    picked: Pointer | None = None,
) -> None:
    """Hand a @ b to `finish`, tile by tile. `shape` is (rows, columns, depth); columns are whole vectors.

    A row count that is known only at run time is rounded up to whole tiles: pad `a` and the result.
    `each_tile` emits work to overlap with the arithmetic, such as prefetches. `unroll` suits a long
    depth that is known only at run time. `picked` is as in `microkernel`.
    """
    rows, columns, depth = shape
    height, width = code.target.tile_rows, code.target.tile_columns

    def strip(top: Index, count: int) -> None:
        for left in range(0, columns, width):
            if each_tile:
                each_tile()
            vectors = min(width, columns - left) // code.lanes
            meanwhile = (lambda _: None) if unroll else None
            tile = microkernel(
                code, a.offset(top), b.offset(0, left), count, vectors, depth, meanwhile, picked
            )
            for row, sums in enumerate(tile):
                for vector, total in enumerate(sums):
                    finish(top + row, left + vector * code.lanes, total)

    remainder = rows % height if isinstance(rows, int) else 0
    for top in code.range(0, rows - remainder, height):
        strip(top, height)
    if remainder:
        strip(rows - remainder, remainder)
