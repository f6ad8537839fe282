"""Products with float weights, which are widened to float32 as they are packed."""

from collections.abc import Callable
from dataclasses import dataclass

from ..codegen.code import Code, Matrix
from ..codegen.rows import STORED_AS, DType, widened
from ..codegen.values import F32, Index, Pointer, Value, byte_size
from ..target import Target, host_target
from ..threads import Job
from .microkernel import microkernel
from .packing import pack
from .panels import Product, Shape, Stack, emit_product


@dataclass(frozen=True)
class FloatProduct:
    dtype: DType
    transposed: bool = False
    """Whether the weight is stored as [depth, row], as GPT-2's are. Its row stride is then the depth's."""

    @property
    def block(self) -> tuple[int, int, int]:
        return 1, 1, byte_size(STORED_AS[self.dtype])

    def best_target(self) -> Target | None:
        return host_target()

    def tile(self, target: Target) -> tuple[int, int]:
        return target.long_tile

    def prepare(
        self, x: Stack, shape: Shape, target: Target, workspace: Callable[[int], int]
    ) -> tuple[list[Job], Stack]:
        return [], x

    def emit(self, code: Code) -> None:
        product = code.arguments(Product)
        emit_product(code, product, _Multiplier(code, product, self))


@dataclass(frozen=True)
class _Clamped(Matrix):
    """Rows past the last repeat it."""

    last: Index = 0

    def at(self, row: Index, column: Index = 0) -> Pointer:
        assert isinstance(self.last, Value)
        return super().at(self.last.min(row), column)


class _Multiplier:
    chunk, granule = 512, 16

    def __init__(self, code: Code, product: Product, source: FloatProduct) -> None:
        self.code, self.product, self.dtype, self.transposed = code, product, source.dtype, source.transposed
        self.tile = code.target.long_tile
        self.panel = code.matrix(self.chunk, self.tile[1] * code.lanes)

    def pack(self, weights: Pointer, top: Value, first: Value, count: Value) -> None:
        code, product, element = self.code, self.product, STORED_AS[self.dtype]
        stride = product.weights.row_stride // byte_size(element)
        stored = Matrix(weights.view(element), stride, code.lanes)
        source = (stored.T if self.transposed else stored).offset(top, first)
        rows = (product.rows - top).min(self.panel.row_stride)
        pack(code, source, self.panel, rows, count, lambda stored: widened(stored, self.dtype))

    def multiply(self, x: Pointer, token: Value, first: Value, count: Value) -> list[list[Value]]:
        stride = self.product.x.row_stride
        start = (x + token * stride).view(F32) + first
        tokens = _Clamped(start, stride // 4, self.code.lanes, last=self.product.tokens - 1 - token)
        return microkernel(self.code, tokens, self.panel, *self.tile, count, lambda _: None)
