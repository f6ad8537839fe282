"""GPT-Neo computes attention itself. A subclass hands it to the AttentionInterface instead."""

import functools
import importlib
from typing import Any
from unittest.mock import patch

from torch import Tensor
from transformers import AttentionInterface


@functools.cache
def import_offline() -> None:
    """Importing its code asks the Hub for flash-attention kernels, and may load them.

    The answer only decides whether a Python function is imported, so it is given here.
    """
    with patch("transformers.modeling_flash_attention_utils.is_flash_attn_available", return_value=True):
        importlib.import_module("transformers.models.gpt_neo.modeling_gpt_neo")


def members(stock: Any) -> dict[str, Any]:
    return {"forward": _forward}


def _forward(
    self: Any,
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
