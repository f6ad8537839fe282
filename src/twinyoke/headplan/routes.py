"""A layer's heads: the kind of each, the key/value head that it reads, and the kernel that runs it."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from .kinds import KINDS, Head, Linear


class Route(NamedTuple):
    """A query head, the key/value head that it reads, and how."""

    head: int
    kv_head: int
    kind: Head


class ByKernel(NamedTuple):
    softmax: tuple[Route, ...]
    linear: list[tuple[Linear, tuple[Route, ...]]]
    """By kind, since each has features and a state of its own."""


def per_head(heads: Head | Sequence[Head], count: int) -> tuple[Head, ...]:
    """One kind for each of `count` query heads."""
    listed = list(KINDS.values())
    if isinstance(heads, Sequence) and all(type(kind) in listed for kind in heads):
        if len(heads) != count:
            raise ValueError(f"heads lists {len(heads)} kinds, but there are {count} query heads")
        return tuple(heads)
    if isinstance(heads, Head) and type(heads) in listed:
        return (heads,) * count
    names = ", ".join(f"{kind.__name__}(...)" for kind in listed)
    raise TypeError(f"heads must be {names} or a sequence of those, not {heads!r}")


def routes_of(heads: Sequence[Head], kv_heads: int) -> tuple[Route, ...]:
    """Consecutive query heads share a key/value head, as in SDPA."""
    return tuple(Route(head, head * kv_heads // len(heads), kind) for head, kind in enumerate(heads))


def by_kind(routes: Sequence[Route]) -> list[tuple[Head, tuple[Route, ...]]]:
    kinds: list[Head] = []  # Not a dict, because torch.compile cannot hash a kind.
    for route in routes:
        if route.kind not in kinds:
            kinds.append(route.kind)
    return [(kind, tuple(route for route in routes if route.kind == kind)) for kind in kinds]


def by_kernel(routes: Sequence[Route]) -> ByKernel:
    """Every path sorts its heads here, so none can take a kind that it has no kernel for."""
    for head, _, kind in routes:
        if kind.kernel not in ByKernel._fields:
            raise NotImplementedError(f"head {head} is {kind}, and there is no {kind.kernel!r} kernel for it")
    linear = by_kind([route for route in routes if route.kind.kernel == "linear"])
    return ByKernel(
        tuple(route for route in routes if route.kind.kernel == "softmax"),
        [(cast(Linear, kind), of_kind) for kind, of_kind in linear],
    )
