"""`attend_distributed`: check the arguments on every rank, then run them."""

from __future__ import annotations  # Builds of torch without `distributed` lack the types.

import itertools
import secrets
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from twinyoke.headplan.kinds import Head
from twinyoke.headplan.kinds.head import MAX_TOKENS
from twinyoke.headplan.routes import per_head, routes_of

from ..api import check_scale, check_tensors
from ..dispatch import is_transformed, needs_gradients
from .agreement import agree, check_group, device_types
from .passes import Attention, Call, exchanges_of
from .ranks import Ranks


def attend_distributed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: Head | Sequence[Head],
    *,
    causal: bool = True,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """`attend` on a sequence of which each rank holds one shard, in rank order.

    Every rank of the group must call it, and if one then runs the backward pass, all must. Shards may
    differ in length, and be empty. If the ranks disagree on anything else, or one has bad input, all raise.

    Args:
        q: this rank's [batch, heads, tokens, dim].
        k: this rank's [batch, kv_heads, tokens, dim], where kv_heads divides heads.
        v: this rank's [batch, kv_heads, tokens, value_dim].
        heads: one kind for all query heads, or one for each; none with learned features.
        causal: whether a query is kept from seeing later keys.
        scale: the factor on q . k, by default 1 / sqrt(dim).
        key_mask: this rank's boolean [batch, tokens], True for real tokens; or None if all its own are real.
        group: the ranks that share the sequence; by default all.

    Returns:
        This rank's shard of the output, [batch, heads, tokens, value_dim].
    """
    run = torch.compiler.disable(_run) if torch.compiler.is_compiling() else _run
    return run(q, k, v, heads, causal, scale, key_mask, group)


def _run(
    q: Tensor, k: Tensor, v: Tensor, heads: Head | Sequence[Head],
    causal: bool, scale: float | None, key_mask: Tensor | None, group: dist.ProcessGroup | None,
) -> Tensor:  # fmt: skip
    group = check_group(group)
    terms: dict[str, str] | Exception
    try:
        causal = bool(causal)
        check_tensors(q, k, v, key_mask, False)
        kinds, scale = per_head(heads, q.shape[1]), check_scale(scale, q.shape[3])
        _check_shard(q, k, kinds, group)
        terms = _terms(q, k, v, kinds, causal, scale)
        notes = [q.shape[2], key_mask is not None, secrets.randbits(63)]
    except Exception as error:  # Whatever it is, the other ranks must hear of it, or they would wait.
        terms, notes = error, [0, 0, 0]
    lengths, masked, names = zip(*agree(group, terms, notes), strict=True)

    if sum(lengths) > MAX_TOKENS:
        raise ValueError(f"the ranks have {sum(lengths)} tokens together, which is more than {MAX_TOKENS}")
    if any(masked) and key_mask is None:
        key_mask = q.new_ones(len(q), q.shape[2], dtype=torch.bool)
    bounds = itertools.pairwise([0, *itertools.accumulate(lengths)])
    ranks = Ranks(group, group.rank(), tuple(itertools.starmap(range, bounds)))
    routes = (
        routes_of([kind.without_skipping() for kind in kinds], k.shape[1]) if len(q) and v.shape[3] else ()
    )
    assert scale is not None
    call = Call(ranks, exchanges_of(routes, causal, scale, ranks), names[0])
    out: Tensor = Attention.apply(q, k, v, key_mask, call)  # type: ignore[no-untyped-call]
    return out


def _check_shard(q: Tensor, k: Tensor, kinds: Sequence[Head], group: dist.ProcessGroup) -> None:
    if q.shape[2] != k.shape[2]:
        raise ValueError(f"a rank needs as many queries as keys: q is {list(q.shape)}, k is {list(k.shape)}")
    if learned := next((kind for kind in kinds if kind.learned_features), None):
        raise ValueError(f"attend_distributed takes no heads with learned features, such as {learned}")
    if q.device.type not in (types := device_types(group)):
        raise ValueError(f"q is on {q.device}, but the group sends only tensors on {' or '.join(types)}")
    if is_transformed():
        raise NotImplementedError("attend_distributed does not serve torch.func or forward mode")


def _terms(
    q: Tensor, k: Tensor, v: Tensor, kinds: Sequence[Head], causal: bool, scale: float
) -> dict[str, str]:
    terms = {
        "the pass to run": "a forward pass",
        "the batch size": len(q),
        "the number of query heads": q.shape[1],
        "the number of key/value heads": k.shape[1],
        "the head size": q.shape[3],
        "the value size": v.shape[3],
        "the dtype": q.dtype,
        "the type of device": q.device.type,
        "causal": causal,
        "scale": scale,
        "whether gradients are needed": needs_gradients(q, k, v),
        **{f"head {head}": kind for head, kind in enumerate(kinds)},
    }
    return {name: str(value) for name, value in terms.items()}
