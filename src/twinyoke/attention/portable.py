"""Attention in plain torch ops: any device, float64 and gradients, in memory linear in the length.

No branch depends on a tensor's values, so nothing here waits for a device.
"""

import functools
import logging
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from twinyoke.headplan.kinds import Head, Linear
from twinyoke.headplan.routes import Route, by_kernel, by_kind
from twinyoke.kernels.cpu.attention.operands import FLOOR
from twinyoke.kernels.cpu.codegen.vector import LOG2_E

from .problem import Problem
from .sums import Sums, absorb, log2_features, read, relative

QUERY_BLOCK = 256
CHUNK = 1024

log = logging.getLogger("twinyoke")

_Result: TypeAlias = tuple[Tensor, Tensor]
"""The output, and the lse."""


@functools.cache
def announce(reason: str) -> None:
    log.warning("twinyoke: attention takes the slower portable path, because %s", reason)


def without_autocast(device: str) -> AbstractContextManager[object]:
    """A device may have no autocast, and torch then refuses even to switch it off."""
    # torch 2.11 cannot trace the question.
    may_be_on = device in ("cpu", "cuda") or (
        torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    )
    return torch.autocast(device, enabled=False) if may_be_on else nullcontext()


def run(problem: Problem) -> None:
    softmax_routes, linear_routes = by_kernel(problem.routes)
    with without_autocast(problem.q.device.type):
        for kind, routes in by_kind(softmax_routes):
            q, k, v, source = _inputs(problem, routes)
            _store(problem, routes, _softmax(problem, kind, q, k[:, source], v[:, source]))
        for kind, routes in linear_routes:
            _store(problem, routes, _linear(problem, kind, *_inputs(problem, routes)))


def _inputs(problem: Problem, routes: Sequence[Route]) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    """q, k and v of these heads alone, in at least float32; and for each head of q, its head of k and v."""
    precision = torch.promote_types(problem.q.dtype, torch.float32)
    kv_heads = sorted({route.kv_head for route in routes})
    q = problem.q[:, [route.head for route in routes]].to(precision)
    k, v = (x[:, kv_heads].to(precision) for x in (problem.k, problem.v))
    if problem.key_mask is not None:  # Padding may hold anything, NaN included.
        k, v = (x.masked_fill(~problem.key_mask[:, None, :, None], 0) for x in (k, v))
    return q, k, v, [kv_heads.index(route.kv_head) for route in routes]


def _store(problem: Problem, routes: Sequence[Route], result: _Result) -> None:
    heads, (out, lse) = [route.head for route in routes], result
    problem.out[:, heads] = out.to(problem.out.dtype)
    if problem.lse is not None:
        problem.lse[:, heads] = lse


def _softmax(problem: Problem, kind: Head, q: Tensor, k: Tensor, v: Tensor) -> _Result:
    """One block of queries at a time, against the sinks and the keys in its reach."""
    batch, _, keys, _ = k.shape
    queries = q.shape[2]
    behind, ahead, sinks = kind.reach(problem.causal, keys + queries)
    real = problem.key_mask
    if real is None:
        real = torch.ones(batch, keys, dtype=torch.bool, device=q.device)
    # The sinks are gathered once, and taken out of the window so that no key counts twice.
    sink_positions = (~real).to(torch.int32).argsort(dim=1, stable=True)[:, :sinks]
    sink_real = real.gather(1, sink_positions)
    sink_k, sink_v = (x.take_along_dim(sink_positions[:, None, :, None], 2) for x in (k, v))
    real = real & (real.cumsum(1) > sinks)

    def block(q: Tensor, k: Tensor, v: Tensor, position: int, low: int) -> _Result:
        i = torch.arange(position, position + q.shape[2], device=q.device)[:, None]
        j = torch.arange(low, low + k.shape[2], device=q.device)
        visible = real[:, None, low : low + k.shape[2]] & (j >= i - behind) & (j <= i + ahead)
        if sinks:
            past = sink_positions[:, None] <= (i if problem.causal else torch.full_like(i, keys))
            visible = torch.cat([sink_real[:, None] & past, visible], 2)
            k, v = torch.cat([sink_k, k], 2), torch.cat([sink_v, v], 2)
        scores = (q * problem.scale) @ k.mT
        if problem.softcap:
            scores = problem.softcap * (scores / problem.softcap).tanh()
        blind = ~visible.any(2, keepdim=True)
        scores = scores.masked_fill(~(visible | blind)[:, None], -math.inf)
        lse = scores[..., :0] if problem.lse is None else scores.logsumexp(3, True) * LOG2_E
        out = (scores.softmax(3) @ v).masked_fill(blind[:, None], 0)
        return out, lse.masked_fill(blind[:, None], math.inf)

    # Autograd would keep every block's weights, tokens x tokens in all: compute them again instead.
    # torch.func's transforms cannot do that.
    recompute = queries > QUERY_BLOCK and (q.requires_grad or k.requires_grad or v.requires_grad)
    recompute = recompute and not torch._C._are_functorch_transforms_active()
    outputs = []
    for number, part in enumerate(q.split(QUERY_BLOCK, 2)):
        position = number * QUERY_BLOCK + keys - queries
        low, high = max(0, position - behind), max(1, min(keys, position + part.shape[2] + ahead))
        arguments = (part, k[:, :, low:high], v[:, :, low:high], position, low)
        if recompute:
            outputs.append(checkpoint(block, *arguments, use_reentrant=False, preserve_rng_state=False))
        else:
            outputs.append(block(*arguments))
    return _joined(outputs)


def _joined(parts: list[_Result]) -> _Result:
    return torch.cat([out for out, _ in parts], 2), torch.cat([lse for _, lse in parts], 2).squeeze(3)


def _within_chunk(log_q: Tensor, log_k: Tensor, v: Tensor) -> Sums:
    """Causal attention as a sum of rectangles: each token with itself, then for blocks of 2, 4, 8, ...
    tokens, the second half's queries with the first half's keys.

    A rectangle holds only keys that all its queries see, so its maxima leak nothing from the future.
    """
    tokens = log_q.shape[2]
    padded = 1 << (tokens - 1).bit_length()
    log_q, log_k, v = (F.pad(x, (0, 0, 0, padded - tokens)) for x in (log_q, log_k, v))
    weights, exponent = relative(log_q + log_k, -1)
    total = Sums(weights.sum(-1, keepdim=True) * v, exponent)

    def half(x: Tensor, which: int, size: int) -> Tensor:
        return torch.unflatten(x, 2, (-1, 2, size))[:, :, :, which]

    for level in range(padded.bit_length() - 1):
        size = 1 << level
        b, offsets = relative(half(log_k, 0, size), -2)
        a, exponent = relative(half(log_q, 1, size) + offsets, -1)
        values = half(v, 0, size)
        sums = (a @ b.mT) @ values if size <= a.shape[-1] else a @ (b.mT @ values)
        late = Sums(half(total.sums, 1, size), half(total.exponent, 1, size)).plus(Sums(sums, exponent))
        total = Sums(
            torch.stack([half(total.sums, 0, size), late.sums], 3).flatten(2, 4),
            torch.stack([half(total.exponent, 0, size), late.exponent], 3).flatten(2, 4),
        )
    return Sums(total.sums[:, :, :tokens], total.exponent[:, :, :tokens])


def _linear(problem: Problem, kind: Linear, q: Tensor, k: Tensor, v: Tensor, source: list[int]) -> _Result:
    log_q, log_k = log2_features(kind, q, k, problem.scale)
    if problem.key_mask is not None:
        log_k = log_k.masked_fill(~problem.key_mask[:, None, :, None], -math.inf)
    v = F.pad(v, (0, 1), value=1.0)

    batch, groups, keys, features = log_k.shape
    no_keys = v.new_full((batch, groups, 1, features), FLOOR)
    state = Sums(v.new_zeros(batch, groups, v.shape[3], features), no_keys)
    if problem.states and kind in problem.states:
        stored = problem.states[kind]
        state = Sums(stored[:, :, :-1], stored[:, :, -1:].detach())
    prefix = keys - q.shape[2] if problem.causal else keys
    if prefix:
        state = state.plus(absorb(log_k[:, :, :prefix], v[:, :, :prefix]))

    outputs = []
    for first in range(0, q.shape[2], CHUNK):
        chunk_q = log_q[:, :, first : first + CHUNK]
        total = read(chunk_q, Sums(state.sums[:, source], state.exponent[:, source]))
        if problem.causal:
            chunk_k, chunk_v = (x[:, :, prefix + first : prefix + first + CHUNK] for x in (log_k, v))
            total = total.plus(_within_chunk(chunk_q, chunk_k[:, source], chunk_v[:, source]))
            state = state.plus(absorb(chunk_k, chunk_v))
        outputs.append(total.normalised())
    if problem.states is not None:
        problem.states[kind] = torch.cat([state.sums, state.exponent], 2)
    return _joined(outputs)
