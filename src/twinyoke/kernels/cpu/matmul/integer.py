"""Products with quantized weights, by integer dot instructions.

Activations are quantized to bytes in blocks of 32, as ggml does. The sum over a block starts from the bits
of the float 1.5 * 2^23, so it ends as that float plus the sum, and needs no conversion: one fused
multiply-add scales it and takes the constant off, exactly. Where the instruction wants the weights
unsigned, the start also takes off zero * (the sum of the activations).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..codegen import jit
from ..codegen.code import Code, Matrix, Word
from ..codegen.values import F32, I8, I16, I32, Pointer, Value, Variable
from ..codegen.vector import reduce
from ..target import Target, host_byte_target
from ..threads import Job
from .dots import add_dots, keep_order, short_dots
from .formats import BLOCK_FORMATS, BlockFormat
from .panels import Product, Shape, Stack, emit_product

BLOCK = 32
_BIAS, _BIAS_BITS = 1.5 * 2**23, 0x4B400000
_CHUNK = 768
_EVEN_THEN_ODD = [first + lane for first in range(0, 16, 4) for lane in (0, 2, 1, 3)]
"""The order in which shifts widen the bytes of a word."""

# The words of one token's block. A tile's tokens lie together, block by block.
_SCALE, _START, _EXTRA, _VALUES = range(4)
"""`_EXTRA` is the start for the block's second group, or, if there are minima, its sum as a float."""


@dataclass(frozen=True)
class _BlockKernel:
    type: str

    @property
    def format(self) -> BlockFormat:
        return BLOCK_FORMATS[self.type]

    def is_wide(self, target: Target) -> bool:
        """vpmaddubsw would saturate on weights of 8 bits, so both sides are then held in 16."""
        return target.byte_dot == "vpmaddubsw" and self.format.bits == 8

    def is_signed(self, target: Target) -> bool:
        return target.byte_dot == "sdot" or self.is_wide(target)

    def block_words(self, target: Target) -> int:
        return _VALUES + BLOCK // (2 if self.is_wide(target) else 4)


class _QuantizeArguments(NamedTuple):
    x: Stack
    into: Word
    inner: Word
    tokens: Word
    depth: Word


@dataclass(frozen=True)
class Quantize(_BlockKernel):
    """A task is a tile of tokens. Those past the end repeat the last."""

    def emit(self, code: Code) -> None:
        arguments, height = code.arguments(_QuantizeArguments), code.target.tile_rows
        tiles, blocks = (arguments.tokens + height - 1) // height, arguments.depth // BLOCK
        words = self.block_words(code.target)
        for task in code.tasks():
            outer = task // tiles // arguments.inner
            matrix = arguments.x.matrix(code, outer, task // tiles % arguments.inner)
            into = code.pointer(arguments.into, I32) + task * blocks * (height * words)
            tokens = [(task % tiles * height + row).min(arguments.tokens - 1) for row in range(height)]
            rows = [(matrix + token * arguments.x.row_stride).view(F32) for token in tokens]
            for block in code.range(0, blocks):
                for number, row in enumerate(rows):
                    self._block(code, row + block * BLOCK, into + (block * height + number) * words)

    def _block(self, code: Code, x: Pointer, into: Pointer) -> None:
        halves = [x.load(0, 16), x.load(16, 16)]
        # Compared as integers, a NaN is the largest, and so reaches the result.
        low, high = (abs(half).bits_as(I32) for half in halves)
        largest = reduce(low.max(high), Value.max).bits_as(F32)
        inverse = (largest > 1e-30).select(127.0 / largest, 0.0)
        rounded = [half.fma(inverse, _BIAS).bits_as(I32) - _BIAS_BITS for half in halves]
        for first, half in zip((0, 16), rounded, strict=True):
            if self.is_wide(code.target):
                (into + _VALUES).view(I16)[first] = half.shuffle(half, _EVEN_THEN_ODD).to(I16)
            else:
                (into + _VALUES).view(I8)[first] = half.to(I8)
        into.view(F32)[_SCALE] = scale = largest * (1 / 127)
        zero = 0 if self.is_signed(code.target) else self.format.zero
        groups = rounded if self.format.group == 16 else [rounded[0] + rounded[1]]
        sums = [reduce(group, Value.__add__) for group in groups]
        for place, total in enumerate(sums, _START):
            into[place] = _BIAS_BITS - total * zero
        if self.format.has_minimum:
            into.view(F32)[_EXTRA] = -scale * sums[0].convert("sitofp", F32)


@dataclass(frozen=True)
class IntegerProduct(_BlockKernel):
    """Its `x` is what `Quantize` wrote, with the stride from tile to tile as the row stride."""

    @property
    def block(self) -> tuple[int, int, int]:
        return self.format.interleaved, self.format.block, self.format.block_bytes

    def best_target(self) -> Target | None:
        target = host_byte_target()
        return target if target and target.lanes >= self.format.interleaved else None

    def tile(self, target: Target) -> tuple[int, int]:
        return target.tile_rows, target.tile_vectors

    def prepare(
        self, x: Stack, shape: Shape, target: Target, workspace: Callable[[int], int]
    ) -> tuple[list[Job], Stack]:
        outer, inner, tokens, depth = shape
        tiles = -(-tokens // target.tile_rows)
        size = depth // BLOCK * target.tile_rows * self.block_words(target) * 4
        quantized = Stack(workspace(outer * inner * tiles * size), inner * tiles * size, tiles * size, size)
        arguments = _QuantizeArguments(x, quantized.address, inner, tokens, depth)
        return [Job(jit.load(Quantize(self.type), target), outer * inner * tiles, arguments)], quantized

    def emit(self, code: Code) -> None:
        product = code.arguments(Product)
        emit_product(code, product, _Multiplier(code, product, self))


class _Multiplier:
    def __init__(self, code: Code, product: Product, source: IntegerProduct) -> None:
        self.code, self.product = code, product
        self.format = source.format
        self.signed, self.wide = source.is_signed(code.target), source.is_wide(code.target)
        self.block_words = source.block_words(code.target)
        self.tile = source.tile(code.target)
        self.chunk, self.granule = _CHUNK, self.format.block
        self.group_words = self.format.group // (2 if self.wide else 4)
        # A group's rows in the panel: its words, scale, -bias * scale and minimum.
        self.group_rows = self.group_words + 2 + self.format.has_minimum
        self.panel = code.matrix(_CHUNK // self.format.group * self.group_rows, code.target.tile_columns, I32)

    def pack(self, weights: Pointer, top: Value, first: Value, count: Value) -> None:
        code, stored, product = self.code, self.format, self.product
        block_stride = stored.block_bytes * stored.interleaved
        for column in code.range(0, code.target.tile_columns, code.lanes):
            numbers = [top + column + lane for lane in range(0, code.lanes, stored.interleaved)]
            rows = [
                weights + number.min(product.rows - stored.interleaved) * product.weights.row_stride
                for number in numbers
            ]
            for block in code.range(0, count // stored.block):
                offset = (first // stored.block + block) * block_stride
                into = self.panel.offset(block * (stored.block // stored.group * self.group_rows), column)
                for number, group in enumerate(stored.read([row + offset for row in rows])):
                    words = group.words
                    if self.signed:
                        words = [(word.regrouped(I8) + -stored.zero).regrouped(I32) for word in words]
                    if self.wide:
                        halves = [word.regrouped(I16) << shift for word in words for shift in (8, 0)]
                        words = [half.apply("ashr", 8).regrouped(I32) for half in halves]
                    extras = [group.scale, group.scale * -_BIAS, group.minimum]
                    for row, vector in enumerate([*words, *extras][: self.group_rows]):
                        assert vector is not None
                        into[number * self.group_rows + row, 0] = vector

    def multiply(self, x: Pointer, token: Value, first: Value, count: Value) -> list[list[Value]]:
        code, (height, vectors), words = self.code, self.tile, self.block_words
        groups = BLOCK // self.format.group
        columns = range(0, vectors * code.lanes, code.lanes)
        tile = (x + token // height * self.product.x.row_stride).view(I32) + first // BLOCK * (height * words)
        totals = [[Variable(code.vector(0.0)) for _ in columns] for _ in range(height)]
        for block in code.range(0, count // BLOCK):
            tokens = [tile + block * (height * words) + row * words for row in range(height)]
            for group in range(groups):
                panel = self.panel.offset((block * groups + group) * self.group_rows)
                sums = self._sums(tokens, panel, group)
                for vector, column in enumerate(columns):
                    scale, offset = (panel[self.group_words + i, column].bits_as(F32) for i in range(2))
                    for activations, line, kept in zip(tokens, sums, totals, strict=True):
                        scaled = line[vector].bits_as(F32).fma(scale, offset)
                        total = scaled.fma(activations.view(F32)[_SCALE], kept[vector])
                        if self.format.has_minimum:
                            minimum = panel[self.group_words + 2, column].bits_as(F32)
                            total = minimum.fma(activations.view(F32)[_EXTRA], total)
                        kept[vector].set(keep_order(total))
        return [[total.get() for total in line] for line in totals]

    def _sums(self, tokens: list[Pointer], panel: Matrix, group: int) -> list[list[Value]]:
        lanes, vectors = self.code.lanes, self.tile[1]

        def summed(sums: list[list[Value]], steps: range) -> list[list[Value]]:
            for step in steps:
                weights = [panel[step, vector * lanes] for vector in range(vectors)]
                for activations, line in zip(tokens, sums, strict=True):
                    factor = activations[_VALUES + group * self.group_words + step].splat(lanes)
                    for vector, part in enumerate(weights):
                        line[vector] = keep_order(self._dot(line[vector], part, factor))
            return sums

        sums = [[activations[_START + group].splat(lanes)] * vectors for activations in tokens]
        if self.code.target.byte_dot != "vpmaddubsw" or self.wide:
            return summed(sums, range(self.group_words))
        # The sums of `run` words cannot overflow 16 bits, so they are widened only that often.
        run, zero = 1 << 7 - self.format.bits, self.code.vector(0.0).bits_as(I32).regrouped(I16)
        for start in range(0, self.group_words, run):
            narrow = summed([[zero] * vectors for _ in tokens], range(start, start + run))
            for line, parts in zip(sums, narrow, strict=True):
                for vector, part in enumerate(parts):
                    line[vector] = keep_order(line[vector] + short_dots(part, part.like(1)))
        return sums

    def _dot(self, total: Value, weights: Value, factors: Value) -> Value:
        if self.wide:
            return total + short_dots(weights.regrouped(I16), factors.regrouped(I16))
        return add_dots(self.code.target, total, weights, factors)
