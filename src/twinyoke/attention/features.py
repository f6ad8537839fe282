"""The random directions of FAVOR+ (Choromanski et al., "Rethinking Attention with Performers")."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from .heads import Linear


def feature_count(kind: Linear, dim: int) -> int:
    return kind.features or dim


@functools.lru_cache(maxsize=256)
def directions(features: int, dim: int, seed: int) -> NDArray[np.float64]:
    """[features, dim]. Each row is standard normal, and the rows of each block of `dim` are orthogonal.

    Saved plans hold only the seed, so this function must never change. NumPy keeps RandomState's
    stream fixed, and QR is unique once the signs are.
    """
    random = np.random.RandomState(seed)
    blocks = []
    for _ in range(-(-features // dim)):
        rotation, triangle = np.linalg.qr(random.standard_normal((dim, dim)))
        lengths = np.linalg.norm(random.standard_normal((dim, dim)), axis=1, keepdims=True)
        blocks.append((rotation * np.sign(np.diag(triangle))).T * lengths)
    return np.concatenate(blocks)[:features]


def input_scales(scale: float) -> tuple[float, float]:
    """Factors for q and for k whose product is `scale`, and whose sizes are equal."""
    root = math.sqrt(abs(scale))
    return math.copysign(root, scale), root
