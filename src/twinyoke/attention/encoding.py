"""Heads as three integers each, since an operator's arguments cannot be objects."""

import functools
from collections.abc import Sequence

from torch import Tensor

from twinyoke.headplan.kinds import KINDS, Head
from twinyoke.headplan.routes import Route, routes_of

from .problem import Problem, empty_output

SCHEMA = (
    "Tensor q, Tensor k, Tensor v, SymInt[] heads, bool causal, float scale, Tensor? key_mask, float? softcap"
)
"""The arguments of `problem_of`."""


def encode(heads: Sequence[Head]) -> list[int]:
    return [number for kind in heads for number in kind.encode()]


@functools.lru_cache(maxsize=4096)
def _routes(numbers: tuple[int, ...], kv_heads: int) -> tuple[Route, ...]:
    by_code = {code: kind for kind in KINDS.values() for code in kind.codes}
    triples = (numbers[first : first + 3] for first in range(0, len(numbers), 3))
    return routes_of([by_code[triple[0]].decode(*triple) for triple in triples], kv_heads)


def problem_of(
    q: Tensor, k: Tensor, v: Tensor, heads: list[int],
    causal: bool, scale: float, key_mask: Tensor | None, softcap: float | None,
) -> Problem:  # fmt: skip
    routes = _routes(tuple(heads), int(k.shape[1]))
    return Problem(q, k, v, empty_output(q, v), routes, causal, scale, key_mask, softcap)
