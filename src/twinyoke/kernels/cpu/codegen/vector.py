"""The vector engine: exponentials, reductions, transposes and 16-bit conversions."""

import math
from collections.abc import Callable, Sequence

from .code import Code, Matrix
from .values import F32, I16, I32, Index, Operand, Value

LOG2_E = math.log2(math.e)

# 2^f on [-1/2, 1/2], highest power first. The constant term is 1, so that 2^0 is exact.
_EXP2_FINE = (1.3264727e-3, 9.6715127e-3, 5.5507337e-2, 2.4022242e-1, 6.9314698e-1, 1.0)  # error 2e-7
_EXP2_COARSE = (5.5008931e-2, 2.4221096e-1, 6.9328293e-1, 1.0)  # error 1e-4


def exp2(x: Value, *, coarse: bool = False) -> Value:
    """2^x for x < 127; exactly 0 from -127 down; NaN for NaN. `coarse` is enough for a bf16 result."""
    x = x.max(-127.0)
    # Adding 1.5 * 2^23 rounds to an integer and leaves it, with the exponent bias, in the lowest bits.
    shift = 1.5 * 2**23 + 127
    shifted = x + shift
    fraction = x - (shifted - shift)
    first, *others = _EXP2_COARSE if coarse else _EXP2_FINE
    power = x.like(first)
    for coefficient in others:
        power = power.fma(fraction, coefficient)
    return power * (shifted.bits_as(I32) << 23).bits_as(F32)


def tanh(x: Value) -> Value:
    """To an absolute error of 2e-7."""
    return 1.0 - 2.0 / (exp2((x * (2 * LOG2_E)).min(100.0)) + 1.0)


def reciprocal_or_zero(x: Value) -> Value:
    return x.equals(0.0).select(0.0, 1.0 / x)


def reduce(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the lanes of a vector into a scalar."""
    assert x.lanes
    lanes, distance = x.lanes, x.lanes
    while distance := distance // 2:
        x = combine(x, x.shuffle(x, [lane ^ distance for lane in range(lanes)]))
    return x.lane(0)


def _swap_blocks(a: Value, b: Value, size: int) -> tuple[Value, Value]:
    """Exchange the odd blocks of `size` lanes in `a` with the even ones in `b`."""
    assert a.lanes
    low = [a.lanes + lane - size if lane & size else lane for lane in range(a.lanes)]
    return a.shuffle(b, low), a.shuffle(b, [lane + size for lane in low])


def pair_sums(a: Value, b: Value, size: int) -> Value:
    """One step of `lane_sums`: `a` is folded into the even blocks of `size` lanes, and `b` into the odd."""
    low, high = _swap_blocks(a, b, size)
    return low + high


def lane_sums(vectors: Sequence[Value]) -> Value:
    """Lane i of the result is the sum of the lanes of vectors[i].

    It also takes half as many vectors, each of which is the `pair_sums` of two.
    """
    while len(vectors) > 1:
        size = (vectors[0].lanes or 1) // len(vectors)
        vectors = [pair_sums(a, b, size) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def padded(x: Value, lanes: int) -> Value:
    """With zeros, to so many lanes."""
    assert x.lanes
    return x.shuffle(x.like(0.0), [min(lane, x.lanes) for lane in range(lanes)])


def row_dots(code: Code, rows: Matrix, x: Matrix, columns: int) -> Value:
    """The dot products of the first row of `x` with as many rows of `rows` as a vector has lanes."""
    sums = [code.vector(0.0)] * code.lanes
    for column in range(0, columns, code.lanes):
        part = x[0, column]
        sums = [rows[row, column].fma(part, total) for row, total in enumerate(sums)]
    return lane_sums(sums)


def transposed(square: Sequence[Value]) -> list[Value]:
    block, size = list(square), len(square)
    while size := size // 2:
        for i in range(len(block)):
            if not i & size:
                block[i], block[i + size] = _swap_blocks(block[i], block[i + size], size)
    return block


def transpose(
    code: Code,
    source: Matrix,
    rows: Index,
    columns: Index,
    store: Callable[[Index, Index, list[Value]], None],
) -> None:
    """Call `store(row, column, vectors)` with each square block of the transpose of `source`."""
    lanes = source.lanes
    for row in code.range(0, rows, lanes):
        for column in code.range(0, columns, lanes):
            corner = source.offset(row, column)
            store(column, row, transposed([corner[i, 0] for i in range(lanes)]))


def store_rows(destination: Matrix) -> Callable[[Index, Index, list[Value]], None]:
    """A `store` for `transpose` that writes to a matrix."""

    def store(row: Index, column: Index, block: list[Value]) -> None:
        corner = destination.offset(row, column)
        for i, vector in enumerate(block):
            corner[i, 0] = vector

    return store


def fill(code: Code, matrix: Matrix, rows: Index, columns: int, number: Operand) -> None:
    for row in code.range(0, rows):
        for column in range(0, columns, code.lanes):
            matrix[row, column] = code.vector(number)


def from_bf16(bits: Value) -> Value:
    return (bits.to(I32) << 16).bits_as(F32)


def to_bf16(x: Value) -> Value:
    """Round to nearest, ties to even."""
    bits = x.bits_as(I32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return x.equals(x).select(rounded, 0x7FC0).to(I16)


def bf16_pairs(first: Value, second: Value) -> Value:
    """Two float vectors as one of 32-bit pairs of bf16, for the dot instruction. Truncates."""
    return (first.bits_as(I32) >> 16) | (second.bits_as(I32) & -0x10000)
