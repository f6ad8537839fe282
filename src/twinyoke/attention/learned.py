"""Heads with learned features: linear heads, and the tails of windows.

A tail is a causal linear head whose keys arrive late, as they leave the window. It and the window are solved
apart, and joined by their denominators. A learned linear head is a tail with no window before it. On the CPU
one kernel does all that follows the window, unless gradients are needed.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from twinyoke.headplan.kinds import Head, Linear, Window
from twinyoke.headplan.kinds.head import MAX_LEARNED_FEATURES
from twinyoke.headplan.routes import Route, routes_of
from twinyoke.kernels.cpu.target import host_target

from .cpu import tails as cpu_tails
from .dispatch import has_tail_kernel, needs_gradients, solve
from .portable import without_autocast
from .problem import Problem, empty_lse, empty_output


class FeatureMap(nn.Module):
    """phi(x) = exp(x W + b), with a W and b for each query head's queries, and another for its keys."""

    def __init__(self, heads: int, dim: int, features: int) -> None:
        super().__init__()
        if min(heads, dim, features) < 1 or features > MAX_LEARNED_FEATURES:
            raise ValueError(
                f"a FeatureMap needs a head, a dimension and 1 to {MAX_LEARNED_FEATURES} features, "
                f"not {heads}, {dim} and {features}"
            )
        self.shape = heads, dim, features
        # With one W for both, like vectors attract each other from the start, as they do under softmax.
        self.weight = nn.Parameter(torch.randn(heads, dim, features).repeat(2, 1, 1, 1) / (4 * dim**0.5))
        self.bias = nn.Parameter(torch.zeros(2, heads, 1, features))

    def affine(self, routes: Sequence[Route]) -> tuple[Tensor, Tensor]:
        """W and b of these heads; the queries' come first."""
        heads = [route.head for route in routes]
        return self.weight[:, heads], self.bias[:, heads]

    def extra_repr(self) -> str:
        return "{} heads of {}, {} features".format(*self.shape)


class Solved(NamedTuple):
    out: Tensor
    lse: Tensor
    """As in `Problem`."""


class Leaving(NamedTuple):
    """For each learned head and each step, the token that joins its sums then."""

    k: Tensor
    v: Tensor
    is_absent: Tensor


def check_feature_map(feature_map: object, heads: Sequence[Head], q: Tensor, causal: bool) -> FeatureMap:
    if not isinstance(feature_map, FeatureMap):
        raise TypeError(f"tails and 'learned' heads need feature_map=FeatureMap(...), not {feature_map!r}")
    for kind in (kind for kind in heads if kind.learned_features):
        if (wanted := (q.shape[1], q.shape[3], kind.learned_features)) != feature_map.shape:
            raise ValueError(f"{kind} needs a FeatureMap{wanted}, not a FeatureMap{feature_map.shape}")
        if kind.kernel == "softmax" and not causal:
            raise ValueError("only a causal window can have a tail")
    if feature_map.weight.device != q.device:
        raise ValueError(f"feature_map is on {feature_map.weight.device}, but q is on {q.device}")
    return feature_map


def learned_routes(routes: Sequence[Route]) -> tuple[Route, ...]:
    return tuple(route for route in routes if route.kind.learned_features)


def windowed(route: Route) -> Route:
    """Run a learned linear head as `Window(1)` at first, so that one launch serves all of a layer's heads."""
    is_linear = route.kind.kernel == "linear" and route.kind.learned_features
    return route._replace(kind=Window(1)) if is_linear else route


def solved(problem: Problem) -> Solved:
    problem.lse = empty_lse(problem.q)
    solve(problem)
    return Solved(problem.out, problem.lse)


def leaving(routes: Sequence[Route], k: Tensor, v: Tensor, mask: Tensor | None, steps: int) -> Leaving:
    """The tokens that leave the windows during the last `steps` tokens."""
    table = [(route.kv_head, *route.kind.tail_delay()) for route in routes]
    kv_heads, lags, sinks = torch.tensor(table, device=k.device).T[..., None]
    positions = torch.arange(k.shape[2] - steps, k.shape[2], device=k.device) - lags
    is_absent, positions = (positions < sinks)[None, ..., None], positions.clamp(min=0)
    k, v = k[:, kv_heads, positions], v[:, kv_heads, positions]
    if mask is not None:  # Padding may hold anything, NaN included.
        is_absent = is_absent | ((mask.cumsum(1) * mask)[:, positions] <= sinks)[..., None]
        k, v = k.masked_fill(is_absent, 0), v.masked_fill(is_absent, 0)
    return Leaving(k, v, is_absent.expand(len(k), -1, -1, -1))


def solve_tails(
    q: Tensor,
    routes: Sequence[Route],
    tokens: Leaving,
    affine: tuple[Tensor, Tensor],
    causal: bool,
    states: dict[Linear, Tensor] | None = None,
) -> Solved:
    """The tails' attention alone, with one head for each of `routes`."""
    precision = torch.promote_types(q.dtype, torch.float32)
    heads = [route.head for route in routes]
    q, k, v, weight, bias = (x.to(precision) for x in (q[:, heads], *tokens[:2], *affine))
    with without_autocast(q.device.type):
        log_q = q @ weight[0] + bias[0]
        log_k = (k @ weight[1] + bias[1]).masked_fill_(tokens.is_absent, -math.inf)
    linear = routes_of([Linear("learned", weight.shape[3])] * len(routes), len(routes))
    return solved(Problem(log_q, log_k, v, empty_output(log_q, v), linear, causal, 1.0, states=states))


def tail_odds(window_lse: Tensor, tail_lse: Tensor) -> Tensor:
    """The natural log of the tail's weight over the window's."""
    window, tail = (lse.masked_fill(lse.isinf(), -1e30) for lse in (window_lse, tail_lse))
    return (tail - window) * math.log(2)


def _join(windows: Solved, tails: Solved, routes: Sequence[Route]) -> Tensor:
    """It may write into the windows' output."""
    out, heads = windows.out, [route.head for route in routes]
    shares = tail_odds(windows.lse[:, heads], tails.lse).sigmoid()[..., None]
    if linear := [number for number, route in enumerate(routes) if route.kind.kernel == "linear"]:
        shares = shares.index_fill(1, torch.tensor(linear, device=out.device), 1.0)
    joined = out[:, heads].to(shares.dtype).lerp(tails.out, shares).to(out.dtype)
    out = out.clone() if needs_gradients(out, joined) else out
    out[:, heads] = joined
    return out


def add_tails(problem: Problem, feature_map: FeatureMap, steps: int) -> Tensor:
    """`problem` has learned routes alone, and its `out` and `lse` hold what their windows give. It may be
    written into. Its states lack the keys that leave in the last `steps` tokens."""
    routes, affine = problem.routes, feature_map.affine(problem.routes)
    assert problem.lse is not None
    if problem.out.numel() and has_tail_kernel(problem, *affine) and (target := host_target()):
        cpu_tails.run(problem, *affine, steps, target)
        return problem.out
    tokens = leaving(routes, problem.k, problem.v, problem.key_mask, steps)
    tails = solve_tails(problem.q, routes, tokens, affine, problem.causal, problem.states)
    return _join(Solved(problem.out, problem.lse), tails, routes)


def attend_learned(
    q: Tensor, k: Tensor, v: Tensor, heads: Sequence[Head], causal: bool, scale: float,
    mask: Tensor | None, softcap: float | None, feature_map: FeatureMap,
) -> Tensor:  # fmt: skip
    routes = routes_of(heads, k.shape[1])
    windows = Problem(q, k, v, empty_output(q, v), tuple(map(windowed, routes)), causal, scale, mask, softcap)
    solved(windows)
    return add_tails(replace(windows, routes=learned_routes(routes)), feature_map, k.shape[2])
