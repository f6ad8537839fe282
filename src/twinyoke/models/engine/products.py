"""The weights of a captured model's products: float ones where they lie, int8 ones packed once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from numpy.typing import NDArray

from twinyoke.attention.cpu.forward import DTYPES
from twinyoke.headplan.formats import BF16, PASSES, Format
from twinyoke.kernels.cpu.codegen.code import CACHE_LINE, round_up
from twinyoke.kernels.cpu.codegen.rows import Strided
from twinyoke.kernels.cpu.huge_pages import aligned_zeros
from twinyoke.kernels.cpu.matmul import bfloat, rotation
from twinyoke.kernels.cpu.matmul.floating import FloatProduct
from twinyoke.kernels.cpu.matmul.int8 import FEW_TOKENS, Int8Product, Int8Weight
from twinyoke.kernels.cpu.matmul.panels import Stack
from twinyoke.kernels.cpu.matmul.streaming import MAX_TOKENS, StreamingProduct, float_job
from twinyoke.kernels.cpu.matmul.weight import Weight, matmul_jobs
from twinyoke.kernels.cpu.step import experts
from twinyoke.kernels.cpu.target import Target
from twinyoke.kernels.cpu.threads import Job

from ..mapped import release, stored
from .graph import CannotCapture, ExpertProduct, Product, Projection


@dataclass(frozen=True)
class FloatWeights:
    weights: list[Weight]
    in_bf16: list[Weight]
    """The same for the bfloat16 kernel, or none. For few tokens that kernel would be no faster."""

    @property
    def nbytes(self) -> int:
        return sum(cast(torch.Tensor, weight.keep).nbytes for weight in self.weights)

    def jobs(
        self, x: Stack, tokens: int, out: Stack, threads: int, workspace: Callable[[int], int]
    ) -> list[Job]:
        jobs = []
        for number, weight in enumerate(self.weights):
            if self.in_bf16 and tokens > MAX_TOKENS:
                shape = 1, 1, tokens, weight.shape[3]
                *rounding, product = matmul_jobs(x, shape, self.in_bf16[number], out, threads, workspace)
                jobs += [product] if number else [*rounding, product]
            else:
                jobs.append(float_job(weight, x, tokens, out, threads))
            # An `OutputOffset` must stay one.
            out = out._replace(address=type(out.address)(out.address + 4 * weight.shape[2]))
        return jobs


@dataclass(frozen=True)
class Int8Weights:
    weight: Int8Weight
    """For experts, its memory has one such matrix after another."""
    passes: int
    factors: NDArray[np.float32]
    """What the input is multiplied by."""

    @property
    def nbytes(self) -> int:
        return self.weight.memory.nbytes

    def jobs(
        self, x: Stack, tokens: int, out: Stack, threads: int, workspace: Callable[[int], int]
    ) -> list[Job]:
        return [self.weight.job(x.address, tokens, self.passes, out.address, out.row_stride // 4, threads)]


@dataclass(frozen=True)
class FloatExperts:
    tensor: torch.Tensor
    kernel: StreamingProduct

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes


def expert_job(
    node: ExpertProduct, weights: "AnyWeights", x: Stack, choices: Stack, tokens: int, out: Stack,
    threads: int, target: Target
) -> Job:  # fmt: skip
    (projection,), chosen = node.projections, node.choices.size
    count = len(projection.weight)
    dense: Int8Product | StreamingProduct
    if isinstance(weights, Int8Weights):
        is_streaming = tokens * chosen <= FEW_TOKENS * count
        dense = Int8Product(rotation.rotated_width(node.depth), weights.passes, is_streaming)
        address = weights.weight.memory.ctypes.data
    else:
        assert isinstance(weights, FloatExperts)
        dense, address = weights.kernel, weights.tensor.data_ptr()
    kernel = experts.ExpertProduct(dense, projection.outputs, chosen, node.x.shape[0] == 1)
    return kernel.job(address, weights.nbytes // count, count, x, choices, tokens, out, threads, target)


AnyWeights: TypeAlias = FloatWeights | FloatExperts | Int8Weights
Weights: TypeAlias = Mapping[Product, AnyWeights]
Packed = dict[tuple[str, ...], Int8Weights]
"""By the names of a product's projections."""


def _key(product: Product) -> tuple[str, ...]:
    return tuple(projection.name for projection in product.projections)


def _rows(product: Product) -> int:
    return sum(projection.outputs for projection in product.projections)


def _matrices(product: Product) -> int:
    return product.projections[0].weight.shape[:-2].numel()


def weights_of(
    products: list[Product],
    formats: Mapping[str, Format],
    smoothing: Mapping[str, Any],
    target: Target,
    packed: Packed,
) -> Weights:
    """What `packed` lacks is added to it, in one allocation and in order of use, which suits huge pages."""
    sizes = {
        product: _matrices(product)
        * round_up(Int8Weight.size(_rows(product), product.depth, target), CACHE_LINE)
        for product in products
        if formats.get(product.name) in PASSES and _key(product) not in packed
    }
    memory, start = aligned_zeros(sum(sizes.values())), 0
    weights: dict[Product, AnyWeights] = {}
    for product in products:
        if product in sizes:
            weight = Int8Weight(_rows(product), product.depth, target, memory[start : start + sizes[product]])
            constants = smoothing.get(product.name, np.ones(weight.depth))
            packed[_key(product)] = _packed(product, weight, constants, PASSES[formats[product.name]])
            start += sizes[product]
        if formats.get(product.name) in PASSES:
            weights[product] = packed[_key(product)]
        elif isinstance(product, ExpertProduct):
            weights[product] = _experts_in_place(product.projections[0], product.depth, target)
        else:
            exact = [_in_place(projection, target) for projection in product.projections]
            is_rounded = formats.get(product.name) == BF16 and takes_bf16(product, target)
            weights[product] = FloatWeights(exact, [_for_bf16(weight) for weight in exact if is_rounded])
    return weights


def takes_bf16(product: Product, target: Target) -> bool:
    is_plain = product.x.size % bfloat.RUN == 0 and not any(x.transposed for x in product.projections)
    return is_plain and not isinstance(product, ExpertProduct) and target.bf16_dot is not None


def _for_bf16(weight: Weight) -> Weight:
    return replace(weight, format=bfloat.BFloatProduct(cast(FloatProduct, weight.format).dtype))


def _in_place(projection: Projection, target: Target) -> Weight:
    tensor = stored(projection.weight)
    if tensor.stride(1) != 1:
        raise CannotCapture(f"the weight of {projection.name} is not contiguous")
    shape = 1, 1, projection.outputs, tensor.shape[not projection.transposed]
    data = Stack(tensor.data_ptr(), 0, 0, tensor.stride(0) * tensor.itemsize)
    return Weight(FloatProduct(DTYPES[tensor.dtype], projection.transposed), target, shape, data, tensor)


def _experts_in_place(projection: Projection, depth: int, target: Target) -> FloatExperts:
    tensor = stored(projection.weight)
    kernel = StreamingProduct(DTYPES[tensor.dtype], projection.transposed, depth)
    if not tensor.is_contiguous() or projection.outputs < kernel.tile_rows(target):
        raise CannotCapture(f"{projection.name} is not contiguous, or has fewer outputs than a tile")
    return FloatExperts(tensor, kernel)


def _packed(product: Product, weight: Int8Weight, smoothing: Any, passes: int) -> Int8Weights:
    for_input, for_weights = rotation.factors(smoothing)
    first_row = 0
    for projection in product.projections:
        tensor = stored(projection.weight)
        matrices = tensor if tensor.ndim == 3 else tensor[None]
        for matrix, memory in zip(matrices, np.split(weight.memory, len(matrices)), strict=True):
            rows = matrix.T if projection.transposed else matrix
            source = Strided(rows.data_ptr(), 0, 0, rows.stride(0), rows.stride(1), weight.depth)
            settings = DTYPES[rows.dtype], for_weights, torch.get_num_threads()
            replace(weight, memory=memory).pack(first_row, len(rows), source, *settings)
        release(projection.weight)
        first_row += projection.outputs
    return Int8Weights(weight, passes, for_input)
