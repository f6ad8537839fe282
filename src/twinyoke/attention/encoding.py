"""Heads as three integers each, since an operator's arguments cannot be objects."""

import functools
from collections.abc import Sequence

from torch import Tensor

from .heads import Full, Head, Linear, Route, Window, routes_of
from .problem import MAX_TOKENS, Problem, empty_output

SCHEMA = (
    "Tensor q, Tensor k, Tensor v, SymInt[] heads, bool causal, float scale, Tensor? key_mask, float? softcap"
)
"""The arguments of `problem_of`."""

_FULL, _WINDOW, _FAVOR, _ELU = range(4)


def encode(heads: Sequence[Head]) -> list[int]:
    numbers = []
    for kind in heads:
        if isinstance(kind, Window):
            numbers += [_WINDOW, min(kind.size, 4 * MAX_TOKENS), min(kind.sinks, MAX_TOKENS)]
        elif isinstance(kind, Linear):
            numbers += [_FAVOR if kind.feature_map == "favor" else _ELU, kind.features or 0, kind.seed]
        else:
            numbers += [_FULL, 0, 0]
    return numbers


def _decode(code: int, first: int, second: int) -> Head:
    if code == _FULL:
        return Full()
    if code == _WINDOW:
        return Window(first, second)
    return Linear("favor" if code == _FAVOR else "elu", first or None, second)


@functools.lru_cache(maxsize=4096)
def _routes(heads: tuple[int, ...], kv_heads: int) -> tuple[Route, ...]:
    return routes_of([_decode(*heads[first : first + 3]) for first in range(0, len(heads), 3)], kv_heads)


def problem_of(
    q: Tensor, k: Tensor, v: Tensor, heads: list[int],
    causal: bool, scale: float, key_mask: Tensor | None, softcap: float | None,
) -> Problem:  # fmt: skip
    routes = _routes(tuple(heads), int(k.shape[1]))
    return Problem(q, k, v, empty_output(q, v), routes, causal, scale, key_mask, softcap)
