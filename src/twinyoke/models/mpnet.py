"""MPNet computes attention itself, with a bias for each distance. A subclass hands it to us instead."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface


def biases(base_model: Any, distances: Tensor) -> Tensor:
    encoder = base_model.encoder
    by_distance: Tensor = encoder.relative_attention_bias(encoder.relative_position_bucket(-distances))
    return by_distance.T


def members(stock: Any) -> dict[str, Any]:
    return {"forward": _forward}


def _forward(
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor]:
    q, k, v = (
        projection(hidden_states).unflatten(-1, (self.num_attention_heads, -1)).transpose(1, 2)
        for projection in (self.q, self.k, self.v)
    )
    attention, dropout = AttentionInterface()["twinyoke"], self.dropout.p if self.training else 0.0
    out, _ = attention(self, q, k, v, attention_mask, dropout=dropout, twinyoke_biases=position_bias)
    return (self.o(out.flatten(2)),)
