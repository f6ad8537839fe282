"""Products with float weights, which are widened to float32 as they are packed."""

from dataclasses import dataclass

from ..codegen.code import Code, Matrix
from ..codegen.rows import STORED_AS, DType, widened
from ..codegen.values import F32, Index, Pointer, Value
from ..codegen.vector import store_rows, transposed
from .microkernel import microkernel
from .panels import Product, emit_product


@dataclass(frozen=True)
class FloatProduct:
    dtype: DType

    def __str__(self) -> str:
        return f"matmul with {self.dtype} weights"

    def emit(self, code: Code) -> None:
        product = code.arguments(Product)
        emit_product(code, product, _Multiplier(code, product, self.dtype))


@dataclass(frozen=True)
class _Clamped(Matrix):
    """Rows past the last repeat it."""

    last: Index = 0

    def at(self, row: Index, column: Index = 0) -> Pointer:
        assert isinstance(self.last, Value)
        return super().at(self.last.min(row), column)


class _Multiplier:
    chunk, granule = 512, 16

    def __init__(self, code: Code, product: Product, dtype: DType) -> None:
        self.code, self.product, self.dtype = code, product, dtype
        self.tile = code.target.long_tile
        self.width = self.tile[1] * code.lanes
        self.panel = code.matrix(self.chunk, self.width)

    def pack(self, weights: Pointer, top: Value, first: Value, count: Value) -> None:
        code, product = self.code, self.product
        whole = count // code.lanes * code.lanes

        def row(number: Value) -> Pointer:
            start: Pointer = weights + (top + number).min(product.rows - 1) * product.weights.row_stride
            return start.view(STORED_AS[self.dtype]) + first

        for column in code.range(0, self.width, code.lanes):
            rows = [row(column + lane) for lane in range(code.lanes)]
            for step in code.range(0, whole, code.lanes):
                square = [widened(own.load(step, code.lanes), self.dtype) for own in rows]
                store_rows(self.panel)(step, column, transposed(square))
        for step in code.range(whole, count):
            for column in code.range(0, self.width):
                self.panel[step, column] = widened(row(column)[step], self.dtype)

    def multiply(self, x: Pointer, token: Value, first: Value, count: Value) -> list[list[Value]]:
        step = self.product.x.row_stride
        start = (x + token * step).view(F32) + first
        tokens = _Clamped(start, step // 4, self.code.lanes, last=self.product.tokens - 1 - token)
        return microkernel(self.code, tokens, self.panel, *self.tile, count, lambda _: None)
