"""The definition of `attend`: dense, float64 and slow. Every other path is tested against it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .features import directions, feature_count, input_scales
from .heads import Head, Linear, Window, learned_features, per_head, routes_of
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
    real = (torch.ones(batch, keys, dtype=torch.bool, device=q.device) if key_mask is None else key_mask)[
        :, None
    ]
    j = torch.arange(keys, device=q.device)
    i = torch.arange(keys - q.shape[2], keys, device=q.device)[:, None]

    outputs = []
    for head, kv_head, kind in routes_of(per_head(heads, q.shape[1]), k.shape[1]):
        visible = real & ((j <= i) | (not causal))
        scores = q[:, head] @ k[:, kv_head].mT * scale
        scores = exact = softcap * (scores / softcap).tanh() if softcap else scores
        if learned_features(kind):
            assert feature_map
            weight, bias = feature_map.weight[:, head].double(), feature_map.bias[:, head].double()
            scores = _log_dots(q[:, head] @ weight[0] + bias[0], k[:, kv_head] @ weight[1] + bias[1])
        elif isinstance(kind, Linear):
            q_scale, k_scale = input_scales(scale)
            scores = _log_dots(_log_phi(q[:, head], kind, q_scale), _log_phi(k[:, kv_head], kind, k_scale))
        if isinstance(kind, Window):
            near = i - j < kind.size if causal else (i - j).abs() <= kind.size // 2
            near = near | (real.cumsum(-1) <= kind.sinks)
            visible, scores = visible if kind.tail else visible & near, exact.where(near, scores)
        blind = ~visible.any(-1, keepdim=True)
        weights = scores.masked_fill(~(visible | blind), -math.inf).softmax(-1) * ~blind
        outputs.append(weights @ v[:, kv_head])
    return torch.stack(outputs, 1)


def _log_dots(log_q: Tensor, log_k: Tensor) -> Tensor:
    return (log_q[:, :, None] + log_k[:, None]).logsumexp(-1)


def _log_phi(x: Tensor, kind: Linear, scale: float) -> Tensor:
    if kind.feature_map == "elu":
        return torch.where(x > 0, x.clamp(min=0).log1p(), x)
    omega = torch.from_numpy(directions(feature_count(kind, x.shape[-1]), x.shape[-1], kind.seed)).to(x)
    x = x * scale
    return x @ omega.T - x.square().sum(-1, keepdim=True) / 2
