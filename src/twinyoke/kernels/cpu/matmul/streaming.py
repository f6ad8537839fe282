"""Products of a few tokens with float weights, which are read in place, once, at the speed of memory.

`panels.py` copies each weight to scratch first, which costs as much as ten tokens.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ..codegen import jit
from ..codegen.code import CACHE_LINE, Code, Matrix, Word
from ..codegen.rows import STORED_AS, DType, widened
from ..codegen.values import F32, Index, Value, Variable, byte_size
from ..codegen.vector import padded, reduce
from ..target import Target
from ..threads import Job
from .blocking import row_tiles
from .floating import FloatProduct
from .panels import Stack
from .weight import Weight, matmul_jobs

MAX_TOKENS = 16
_ROWS = 4
"""Weight rows in a tile; or if the weight is transposed, vectors of them."""


class _Arguments(NamedTuple):
    weights: Word
    weight_stride: Word
    rows: Word
    x: Word
    x_stride: Word
    tokens: Word
    out: Word
    out_stride: Word
    rows_per_task: Word


@dataclass(frozen=True)
class StreamingProduct:
    """Strides count elements. The last tile overlaps the one before, so the rows must fill one."""

    dtype: DType
    transposed: bool
    depth: int

    def tile_rows(self, target: Target) -> int:
        return _ROWS * (target.lanes if self.transposed else 1)

    def x_words(self, target: Target) -> int:
        return self.depth

    def emit(self, code: Code) -> None:
        arguments = code.arguments(_Arguments)
        x = Matrix(code.pointer(arguments.x, F32), arguments.x_stride, code.lanes)
        out = Matrix(code.pointer(arguments.out, F32), arguments.out_stride, code.lanes)
        for task in code.tasks():
            first = task * arguments.rows_per_task
            part = first, arguments.rows.min(first + arguments.rows_per_task)
            self.block(
                code,
                arguments.weights,
                arguments.rows,
                part,
                x,
                arguments.tokens,
                out,
                arguments.weight_stride,
            )

    def block(
        self, code: Code, address: Value, rows: Value, part: tuple[Value, Value], x: Matrix,
        tokens: Value, out: Matrix,
        stride: Value | None = None,
    ) -> None:  # fmt: skip
        """As `Int8Product.block`. Without a `stride` the weight is contiguous."""
        dense = rows if self.transposed else self.depth
        weights = Matrix(
            code.pointer(address, STORED_AS[self.dtype]), dense if stride is None else stride, code.lanes
        )
        for row in code.range(*part, self.tile_rows(code.target)):
            top = row.min(rows - self.tile_rows(code.target))
            for token, count in row_tiles(code, 0, tokens, 4 if code.lanes == 16 else 2):
                if self.transposed:
                    self._sum_of_rows(
                        code, weights.offset(0, top), x.offset(token), out.offset(token, top), count
                    )
                else:
                    self._dots(code, weights.offset(top), x.offset(token), out.offset(token, top), count)

    def _dots(self, code: Code, weights: Matrix, x: Matrix, out: Matrix, tokens: int) -> None:
        lanes, line = code.lanes, CACHE_LINE // byte_size(weights.start.element)
        sums = {(token, row): Variable(code.vector(0.0)) for token in range(tokens) for row in range(_ROWS)}

        def add(first: Index, count: int) -> None:
            for row in range(_ROWS):
                weight = widened(weights.at(row, first).load(0, count), self.dtype)
                for token in range(tokens):
                    factor, total = x.at(token, first).load(0, count), sums[token, row]
                    total.set(
                        weight.fma(factor, total)
                        if count == lanes
                        else total + padded(weight * factor, lanes)
                    )

        whole = self.depth // line * line
        for first in code.range(0, whole, line):
            for row in range(_ROWS):
                weights.at(_ROWS + row, first).prefetch()
            for offset in range(0, line, lanes):
                add(first + offset, lanes)
        for offset in range(whole, self.depth, lanes):
            add(offset, min(lanes, self.depth - offset))
        for place, total in sums.items():
            out[place] = reduce(total.get(), Value.__add__)

    def _sum_of_rows(self, code: Code, weights: Matrix, x: Matrix, out: Matrix, tokens: int) -> None:
        columns = range(0, _ROWS * code.lanes, code.lanes)
        sums = {(token, column): Variable(code.vector(0.0)) for token in range(tokens) for column in columns}
        for k in code.range(0, self.depth):
            for column in range(0, _ROWS * code.lanes, CACHE_LINE // byte_size(weights.start.element)):
                weights.at(k + 16, column).prefetch()
            for (token, column), total in sums.items():
                total.set(widened(weights[k, column], self.dtype).fma(x.scalar(token, k), total))
        for place, total in sums.items():
            out[place] = total


def float_job(weight: Weight, x: Stack, tokens: int, out: Stack, threads: int) -> Job:
    """out = x @ weight^T for one matrix, by this kernel for few tokens, and by `panels.py` for more."""
    stored, (_, _, rows, depth) = weight.format, weight.shape
    assert isinstance(stored, FloatProduct)
    source = StreamingProduct(stored.dtype, stored.transposed, depth)
    tile = source.tile_rows(weight.target)
    if tokens > MAX_TOKENS or rows < tile:
        (job,) = matmul_jobs(x, (1, 1, tokens, depth), weight, out, threads, int)
        return job
    per_task = -(-rows // (tile * threads * max(1, rows * depth // threads >> 20))) * tile
    arguments = _Arguments(
        weight.data.address, weight.data.row_stride // stored.block[2], rows,
        x.address, x.row_stride // 4, tokens, out.address, out.row_stride // 4, per_task,
    )  # fmt: skip
    return Job(jit.load(source, weight.target), -(-rows // per_task), arguments, weight)
