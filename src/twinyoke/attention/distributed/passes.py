"""Sort heads by what they exchange, and run them as one node of autograd's graph.

With one node, every rank sends and receives in the same order in the backward pass too.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from twinyoke.headplan.routes import Route, by_kernel

from ..portable import without_autocast
from ..problem import empty_output
from .agreement import agree
from .chain import Chain
from .halo import Halo
from .local import Block, HeadGroup
from .ranks import Ranks
from .ring import Ring

Exchange: TypeAlias = Ring | Halo | Chain
"""`forward` returns tensors for `backward` to get again. The first starts with the heads' output."""


def exchanges_of(routes: Sequence[Route], causal: bool, scale: float, ranks: Ranks) -> list[Exchange]:
    """The windows that share a key/value head share one halo, which is wide enough for each."""
    softmax_routes, linear_routes = by_kernel(routes)
    windows = [route for route in softmax_routes if not route.kind.is_exact]
    needs: dict[int, tuple[int, ...]] = {}
    for _, kv_head, kind in windows:
        reach = kind.reach(causal, ranks.shards[-1].stop)
        needs[kv_head] = tuple(map(max, reach, needs.get(kv_head, reach)))
    by_need: dict[tuple[int, ...], list[Route]] = {}
    for route in windows:
        by_need.setdefault(needs[route.kv_head], []).append(route)

    exchanges: list[Exchange] = [
        Halo(HeadGroup.of(sharing, causal, scale), ranks, *need) for need, sharing in by_need.items()
    ]
    exchanges += [Chain(HeadGroup.of(sharing, causal, scale), ranks, kind) for kind, sharing in linear_routes]
    # Last, since a causal ring leaves the ranks out of step, and whatever followed would wait for it.
    if exact := [route for route in softmax_routes if route.kind.is_exact]:
        exchanges.append(Ring(HeadGroup.of(exact, causal, scale), ranks))
    return exchanges


@dataclass(frozen=True)
class Call:
    ranks: Ranks
    exchanges: list[Exchange]
    name: int
    """The same on every rank, and unlike that of any other call."""


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, call: Call) -> Tensor:
        out, kept = empty_output(q, v), []
        with without_autocast(q.device.type):
            for exchange in call.exchanges:
                kept.append(exchange.forward(*_inputs(exchange.heads, q, k, v, mask)))
                out[:, exchange.heads.heads] = kept[-1][0][:, :, : q.shape[2]].to(out.dtype)
        ctx.call, ctx.counts = call, [len(tensors) for tensors in kept]
        ctx.save_for_backward(q, k, v, mask, *itertools.chain(*kept))
        return out.detach()  # A view made here could not be changed in place by the caller.

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        call: Call = ctx.call
        terms: dict[str, str] | Exception = {
            "the pass to run": "a backward pass",
            "which call to differentiate": f"call {call.name:x}",
        }
        try:
            if torch.is_grad_enabled():
                raise NotImplementedError("attend_distributed has no gradients of gradients (create_graph)")
            q, k, v, mask, *saved = ctx.saved_tensors  # It raises if one was changed in place.
        except RuntimeError as error:
            terms = error
        agree(call.ranks.group, terms, [0, 0, 0])

        precision, rest = torch.promote_types(q.dtype, torch.float32), iter(saved)
        dq, dk, dv = (empty_output(x, x, dtype=precision).zero_() for x in (q, k, v))
        with without_autocast(q.device.type):
            for exchange, count in zip(call.exchanges, ctx.counts, strict=True):
                heads, kept = exchange.heads, itertools.islice(rest, count)
                found = exchange.backward(*_inputs(heads, q, k, v, mask), _pick(grad_out, heads.heads), *kept)
                dq[:, heads.heads] = found[0].to(precision)
                dk[:, heads.kv_heads] += found[1]
                dv[:, heads.kv_heads] += found[2]
        return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype), None, None


def _inputs(heads: HeadGroup, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Block]:
    return _pick(q, heads.heads), Block(_pick(k, heads.kv_heads), _pick(v, heads.kv_heads), mask)


def _pick(x: Tensor, heads: list[int]) -> Tensor:
    """Heads that follow each other need no copy."""
    return x.narrow(1, heads[0], len(heads)) if heads[-1] - heads[0] < len(heads) else x[:, heads]
