"""What a kind of head tells the rest of the program. No other code asks which kind a head is."""

import dataclasses
import operator
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, TypeAlias

MAX_TOKENS = 2**28
"""Kernels compare positions in 32-bit lanes."""
MAX_LEARNED_FEATURES = 256

Tensor: TypeAlias = Any
"""A torch tensor. References call only its methods, so that this package need not import torch."""


class Reach(NamedTuple):
    """Query i sees the keys from i - behind to i + ahead, and the first `sinks` unmasked ones."""

    behind: int
    ahead: int
    sinks: int


class CacheNeed(NamedTuple):
    """The keys and values that a KV cache keeps: `behind` before the next query, and the first `sinks`."""

    behind: int
    sinks: int


class DenseInputs(NamedTuple):
    """One head's inputs to its reference, in float64."""

    q: Tensor
    """[batch, queries, dim]"""
    k: Tensor
    """[batch, keys, dim]"""
    scores: Tensor
    """[batch, queries, keys]: q . k, scaled and capped."""
    distance: Tensor
    """[queries, keys]: the query's position less the key's."""
    rank: Tensor
    """[batch, 1, keys]: 1 at the first unmasked key, 2 at the second, and so on."""
    causal: bool
    scale: float
    affine: tuple[Tensor, Tensor] | None
    """W and b of the head's learned features exp(x W + b). Index 0 of each is for q, and 1 for k."""

    def learned_log_weights(self) -> Tensor:
        assert self.affine
        weight, bias = self.affine
        return log_dots(self.q @ weight[0] + bias[0], self.k @ weight[1] + bias[1])


def log_dots(log_q: Tensor, log_k: Tensor) -> Tensor:
    """log(phi(q_i) . phi(k_j)) as [batch, queries, keys], from the logs of the features."""
    return (log_q[:, :, None] + log_k[:, None]).logsumexp(-1)


@dataclasses.dataclass(frozen=True)
class Head(ABC):
    """The fields of a kind are its stored form. The defaults here suit a head that may see every key."""

    kernel: ClassVar[str]
    """Either "softmax", over the keys in `reach`, or "linear". See `routes.by_kernel`."""
    codes: ClassVar[tuple[int, ...]]
    """The first numbers that `encode` may give. No two kinds share one."""
    is_exact: ClassVar[bool] = False
    """Whether it is the attention that the original model has."""

    @abstractmethod
    def reference(self, inputs: DenseInputs) -> Tensor:
        """The definition: the log of each key's weight, [batch, queries, keys], and -inf for a key left out.

        The caller hides masked and future keys, and normalises.
        """

    @abstractmethod
    def cost(self, dim: int, context: int) -> list[int]:
        """The sizes of windows that together take as much arithmetic as this head."""

    @abstractmethod
    def encode(self) -> tuple[int, int, int]:
        """As integers, since the arguments of a torch operator cannot be objects."""

    @classmethod
    @abstractmethod
    def decode(cls, code: int, first: int, second: int) -> "Head": ...

    def stored_fields(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def reach(self, causal: bool, limit: int) -> Reach:
        """No number in it exceeds `limit`."""
        return Reach(limit, 0 if causal else limit, 0)

    def cache_need(self) -> CacheNeed | None:
        """None if it reads no earlier key again."""
        behind, _, sinks = self.reach(True, MAX_TOKENS)
        return CacheNeed(behind, sinks)

    @property
    def has_state(self) -> bool:
        """Whether it sums earlier tokens into a state, out of which they cannot be taken again."""
        return self.kernel == "linear" or self.learned_features > 0

    @property
    def learned_features(self) -> int:
        """How many features it takes from a `FeatureMap`."""
        return 0

    def tail_delay(self) -> tuple[int, int]:
        """How many tokens late a key joins the learned state, and how many first keys never join it."""
        return 0, 0

    def without_tail(self) -> "Head":
        return self

    @property
    def skips_below(self) -> float:
        """The share of a query's largest weight below which a kernel may leave a key out."""
        return 0.0

    def without_skipping(self) -> "Head":
        """What it runs as where no kernel skips keys."""
        return self

    def widened(self, keys: int, checked: int) -> "Head | None":
        """For `keys` more keys than the `checked` ones; None if it must turn exact instead. See `growth`."""
        return None

    def with_first_key(self) -> "Head":
        """With the first key, an encoder's class token, in every query's reach."""
        return self

    def _require_integer(self, field: str, low: int, high: int | None = None) -> None:
        value, name = getattr(self, field), f"{type(self).__name__}'s {field}"
        if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
            raise TypeError(f"{name} must be an integer, not {value!r}")
        if value < low or (high is not None and value > high):
            bounds = f"at least {low}" if high is None else f"from {low} to {high}"
            raise ValueError(f"{name} must be {bounds}, not {value}")
        if not isinstance(value, int):
            object.__setattr__(self, field, operator.index(value))
