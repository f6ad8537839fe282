"""GPT-Neo computes attention itself. This subclass hands it to the AttentionInterface instead."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface
from transformers.models.gpt_neo.modeling_gpt_neo import GPTNeoSelfAttention


class RoutedGPTNeoAttention(GPTNeoSelfAttention):
    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        layer_past: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        q, k, v = (
            projection(hidden_states).unflatten(-1, (self.num_heads, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if layer_past is not None:
            k, v = layer_past.update(k, v, self.layer_id)
        attention = AttentionInterface()[self.config._attn_implementation]
        dropout = self.attn_dropout.p if self.training else 0.0
        # GPT-Neo does not scale its scores.
        out, _ = attention(self, q, k, v, attention_mask, scaling=1.0, dropout=dropout, **kwargs)
        return self.resid_dropout(self.out_proj(out.flatten(2))), None
