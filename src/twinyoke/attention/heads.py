"""The kinds of attention head."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

MAX_FEATURES = 1024
MAX_LEARNED_FEATURES = 256


def _require_integer(head: object, field: str, low: int, high: int | None = None) -> None:
    value, name = getattr(head, field), f"{type(head).__name__}'s {field}"
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < low or (high is not None and value > high):
        bounds = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {bounds}, not {value}")
    if not isinstance(value, int):
        object.__setattr__(head, field, operator.index(value))


@dataclass(frozen=True)
class Full:
    """Exact softmax attention over every key; if causal, every key up to the query's own."""


@dataclass(frozen=True)
class Window:
    """Softmax attention over nearby keys, and over the first `sinks` unmasked tokens.

    Query i sees key j where i - size < j <= i if causal, and where |i - j| <= size // 2 if not.

    A causal window may have a `tail` of that many learned features. The other earlier keys then get the
    weights phi(q_i) . phi(k_j), and share one denominator with the window's.
    """

    size: int
    sinks: int = 0
    tail: int = 0

    def __post_init__(self) -> None:
        _require_integer(self, "size", 1)
        _require_integer(self, "sinks", 0)
        _require_integer(self, "tail", 0, MAX_LEARNED_FEATURES)


@dataclass(frozen=True)
class Linear:
    """out_i = sum_j w_ij v_j / sum_j w_ij with w_ij = phi(q_i) . phi(k_j), in time linear in the length.

    "favor" estimates softmax's weights with `features` positive orthogonal random features (by default
    as many as the head size), drawn from `seed`. "elu" is phi(x) = elu(x) + 1 on unscaled q and k.
    "learned" takes its `features` from a `FeatureMap`.
    """

    feature_map: Literal["favor", "elu", "learned"] = "favor"
    features: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.feature_map not in ("favor", "elu", "learned"):
            raise ValueError(
                f"Linear's feature_map must be 'favor', 'elu' or 'learned', not {self.feature_map!r}"
            )
        _require_integer(self, "seed", 0, 2**32 - 1)
        if self.feature_map == "learned":
            _require_integer(self, "features", 1, MAX_LEARNED_FEATURES)
        elif self.features is not None:
            if self.feature_map == "elu":
                raise ValueError(
                    "the 'elu' feature map has one feature for each dimension: leave features unset"
                )
            _require_integer(self, "features", 1, MAX_FEATURES)


Head: TypeAlias = Full | Window | Linear


def learned_features(kind: Head) -> int:
    if isinstance(kind, Linear) and kind.feature_map == "learned":
        return kind.features or 0
    return kind.tail if isinstance(kind, Window) else 0


class Route(NamedTuple):
    """A query head, the key/value head that it reads, and how."""

    head: int
    kv_head: int
    kind: Head


def per_head(heads: Head | Sequence[Head], count: int) -> tuple[Head, ...]:
    """One kind for each of `count` query heads."""
    if isinstance(heads, (Full, Window, Linear)):
        return (heads,) * count
    if not isinstance(heads, Sequence) or not all(isinstance(h, (Full, Window, Linear)) for h in heads):
        raise TypeError(
            f"heads must be Full(), Window(...), Linear(...) or a sequence of those, not {heads!r}"
        )
    if len(heads) != count:
        raise ValueError(f"heads lists {len(heads)} kinds, but there are {count} query heads")
    return tuple(heads)


def routes_of(heads: Sequence[Head], kv_heads: int) -> tuple[Route, ...]:
    """Consecutive query heads share a key/value head, as in SDPA."""
    return tuple(Route(head, head * kv_heads // len(heads), kind) for head, kind in enumerate(heads))


def by_kind(routes: Sequence[Route]) -> dict[Head, tuple[Route, ...]]:
    kinds: dict[Head, tuple[Route, ...]] = {}
    for route in routes:
        kinds[route.kind] = (*kinds.get(route.kind, ()), route)
    return kinds


def reach(kind: Full | Window, causal: bool, limit: int) -> tuple[int, int, int]:
    """(behind, ahead, sinks): query i sees keys i - behind to i + ahead. None exceeds `limit`."""
    if isinstance(kind, Full):
        return limit, 0 if causal else limit, 0
    behind, ahead = (kind.size - 1, 0) if causal else (kind.size // 2, kind.size // 2)
    return min(behind, limit), min(ahead, limit), min(kind.sinks, limit)
