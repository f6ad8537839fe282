"""The tuning table, and the sizes that the kernels take. It needs no Triton.

Tiles were chosen from what the compiler reports: few register spills, and shared memory that every
supported GPU has. `benchmarks/gpu_tiles.py` times their neighbours. Sizes are padded to a power of two.
"""

from typing import Literal, NamedTuple, TypeAlias

import torch

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MAX_DIM = 256
NARROW = 512
"""A window up to this size takes small tiles, which score fewer keys outside it."""
DECODE_QUERIES = 16

SMALL_LINEAR = 64
"""A linear head's state stays in registers. A small one has at most this head size and this many features."""
LARGE_LINEAR = {
    torch.bfloat16: [(128, 128), (64, 256)],
    torch.float16: [(128, 128)],
    torch.float32: [(128, 128)],
}
"""The largest pairs of head size and features."""
LARGE_LINEAR_SHARED_BYTES = 163 << 10

SoftmaxKernel: TypeAlias = Literal["narrow", "wide", "decode", "queries", "keys"]

# (queries, keys, warps, pipeline stages), by bytes in an element and by head size.
SOFTMAX: dict[SoftmaxKernel, dict[int, dict[int, tuple[int, int, int, int]]]] = {
    "narrow": {
        2: {64: (64, 64, 4, 2), 128: (64, 32, 4, 2), 256: (64, 32, 4, 1)},
        4: {64: (64, 32, 4, 2), 128: (32, 32, 4, 1), 256: (16, 16, 4, 1)},
    },
    "wide": {
        2: {64: (128, 64, 4, 3), 128: (128, 64, 8, 2), 256: (64, 32, 4, 2)},
        4: {64: (64, 32, 4, 2), 128: (32, 32, 4, 1), 256: (16, 16, 4, 1)},
    },
    "decode": {
        2: {64: (16, 64, 4, 3), 128: (16, 64, 4, 2), 256: (16, 32, 4, 2)},
        4: {64: (16, 64, 4, 2), 128: (16, 32, 4, 2), 256: (16, 16, 4, 1)},
    },
    "queries": {
        2: {64: (64, 64, 4, 2), 128: (64, 32, 4, 2), 256: (32, 16, 4, 1)},
        4: {64: (64, 32, 4, 2), 128: (32, 16, 4, 1), 256: (16, 16, 4, 1)},
    },
    "keys": {
        2: {64: (64, 64, 4, 2), 128: (32, 64, 4, 2), 256: (16, 32, 4, 1)},
        4: {64: (32, 64, 4, 2), 128: (16, 32, 4, 1), 256: (16, 16, 4, 1)},
    },
}

LinearKernel: TypeAlias = Literal["summarise", "forward", "backward", "decode"]

# (tokens in a chunk, warps, pipeline stages) of a small head. Every large one takes LARGE_TILE.
LINEAR: dict[LinearKernel, dict[torch.dtype, tuple[int, int, int]]] = {
    "summarise": {torch.bfloat16: (64, 4, 3), torch.float16: (64, 4, 2), torch.float32: (32, 4, 1)},
    "forward": {torch.bfloat16: (64, 4, 2), torch.float16: (32, 4, 1), torch.float32: (16, 4, 1)},
    "backward": {torch.bfloat16: (32, 4, 2), torch.float16: (32, 4, 1), torch.float32: (16, 4, 1)},
    "decode": dict.fromkeys(DTYPES, (16, 4, 1)),
}
LARGE_TILE = (16, 8, 1)


class SoftmaxTile(NamedTuple):
    dim: int
    value_dim: int
    queries: int
    keys: int
    warps: int
    stages: int


class LinearTile(NamedTuple):
    dim: int
    value_dim: int
    features: int
    padded_features: bool
    tokens: int
    warps: int
    stages: int


def _padded(size: int) -> int:
    return max(32, 1 << (size - 1).bit_length())


def softmax_tile(name: SoftmaxKernel, dtype: torch.dtype, dim: int, value_dim: int) -> SoftmaxTile:
    dim, value_dim = _padded(dim), _padded(value_dim)
    return SoftmaxTile(dim, value_dim, *SOFTMAX[name][dtype.itemsize][max(64, dim, value_dim)])


def linear_tile(
    name: LinearKernel, dtype: torch.dtype, dim: int, value_dim: int, features: int
) -> LinearTile:
    sizes = _padded(dim), _padded(value_dim), _padded(features)
    tile = LINEAR[name][dtype] if max(sizes) <= SMALL_LINEAR else LARGE_TILE
    return LinearTile(*sizes, features < sizes[2], *tile)


def why_no_linear_tile(dtype: torch.dtype, dim: int, features: int, shared_bytes: int) -> str | None:
    """`dim` is the larger of the two head sizes."""
    pairs = (
        LARGE_LINEAR[dtype] if shared_bytes >= LARGE_LINEAR_SHARED_BYTES else [(SMALL_LINEAR, SMALL_LINEAR)]
    )
    if any(dim <= most_dim and features <= most_features for most_dim, most_features in pairs):
        return None
    limits = ", or ".join(f"a head size of {pair[0]} with {pair[1]} features" for pair in pairs)
    return f"on this GPU and in {dtype}, the kernels take Linear heads up to {limits}"
