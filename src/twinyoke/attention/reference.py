"""The definition of `attend`: dense, float64 and slow. Every other path is tested against it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from twinyoke.headplan.kinds import Head
from twinyoke.headplan.kinds.head import DenseInputs
from twinyoke.headplan.routes import per_head, routes_of

from .learned import FeatureMap


def attend_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: Head | Sequence[Head],
    *,
    causal: bool = True,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    softcap: float | None = None,
    feature_map: FeatureMap | None = None,
) -> Tensor:
    q, k, v = q.double(), k.double(), v.double()
    batch, _, keys, dim = k.shape
    scale = dim**-0.5 if scale is None else scale
    real = q.new_ones(batch, 1, keys, dtype=torch.bool) if key_mask is None else key_mask[:, None]
    j = torch.arange(keys, device=q.device)
    i = torch.arange(keys - q.shape[2], keys, device=q.device)[:, None]
    visible = real & ((j <= i) | (not causal))

    outputs = []
    for head, kv_head, kind in routes_of(per_head(heads, q.shape[1]), k.shape[1]):
        scores = q[:, head] @ k[:, kv_head].mT * scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        affine = None
        if kind.learned_features:
            assert feature_map
            affine = feature_map.weight[:, head].double(), feature_map.bias[:, head].double()
        inputs = DenseInputs(q[:, head], k[:, kv_head], scores, i - j, real.cumsum(-1), causal, scale, affine)
        log_weights = kind.reference(inputs).masked_fill(~visible, -math.inf)
        blind = log_weights.isneginf().all(-1, keepdim=True)  # A query that sees no key gives zeros.
        outputs.append((log_weights.masked_fill(blind, 0).softmax(-1) * ~blind) @ v[:, kv_head])
    return torch.stack(outputs, 1)
