"""Linear attention, with the features of FAVOR+, of elu, or learned ones."""

import functools
import math
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from .head import MAX_LEARNED_FEATURES, CacheNeed, DenseInputs, Head, Tensor, log_dots

MAX_FEATURES = 1024

FeatureMapName: TypeAlias = Literal["favor", "elu", "learned"]
_FEATURE_MAPS: tuple[FeatureMapName, ...] = get_args(FeatureMapName)


@dataclass(frozen=True)
class Linear(Head):
    """out_i = sum_j w_ij v_j / sum_j w_ij with w_ij = phi(q_i) . phi(k_j), in time linear in the length.

    "favor" estimates softmax's weights with `features` positive orthogonal random features (by default
    as many as the head size), drawn from `seed`: see Choromanski et al., "Rethinking Attention with
    Performers". "elu" is phi(x) = elu(x) + 1 on unscaled q and k. "learned" takes its `features` from a
    `FeatureMap`.
    """

    feature_map: FeatureMapName = "favor"
    features: int | None = None
    seed: int = 0

    kernel = "linear"
    codes = (2, 3, 4)  # One for each feature map.

    def __post_init__(self) -> None:
        if self.feature_map not in _FEATURE_MAPS:
            raise ValueError(
                f"Linear's feature_map must be 'favor', 'elu' or 'learned', not {self.feature_map!r}"
            )
        self._require_integer("seed", 0, 2**32 - 1)
        if self.feature_map == "learned":
            self._require_integer("features", 1, MAX_LEARNED_FEATURES)
        elif self.features is not None:
            if self.feature_map == "elu":
                raise ValueError(
                    "the 'elu' feature map has one feature for each dimension: leave features unset"
                )
            self._require_integer("features", 1, MAX_FEATURES)

    def feature_count(self, dim: int) -> int:
        return self.features or dim

    def reference(self, inputs: DenseInputs) -> Tensor:
        if self.feature_map == "learned":
            return inputs.learned_log_weights()
        q_scale, k_scale = input_scales(inputs.scale)
        return log_dots(self._log_phi(inputs.q, q_scale), self._log_phi(inputs.k, k_scale))

    def _log_phi(self, x: Tensor, scale: float) -> Tensor:
        if self.feature_map == "elu":
            return x.clamp(min=0).log1p().where(x > 0, x)
        x, dim = x * scale, x.shape[-1]
        omega = x.new_tensor(directions(self.feature_count(dim), dim, self.seed))
        return x @ omega.T - x.square().sum(-1, keepdim=True) / 2

    def cost(self, dim: int, context: int) -> list[int]:
        """A feature takes the arithmetic of two keys."""
        return [2 * self.feature_count(dim)]

    def encode(self) -> tuple[int, int, int]:
        return self.codes[_FEATURE_MAPS.index(self.feature_map)], self.features or 0, self.seed

    @classmethod
    def decode(cls, code: int, first: int, second: int) -> Head:
        return cls(_FEATURE_MAPS[cls.codes.index(code)], first or None, second)

    def cache_need(self) -> CacheNeed | None:
        """The kernel for learned features reads each new token from the cache."""
        return CacheNeed(0, 0) if self.learned_features else None

    @property
    def learned_features(self) -> int:
        return (self.features or 0) if self.feature_map == "learned" else 0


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
