"""The attention function and the mask function that a converted model's own code calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function
from transformers import AttentionInterface, AttentionMaskInterface

from twinyoke.attention.api import attend_checked, check_scale, check_tensors
from twinyoke.attention.gaps import attend_without_gaps, has_gaps, pick_heads
from twinyoke.attention.learned import FeatureMap
from twinyoke.attention.runs import attend_runs
from twinyoke.fused.tracing import current_trace
from twinyoke.headplan.kinds import Full, Head
from twinyoke.headplan.plan import ModelPlan
from twinyoke.kernels.gpu.target import is_capturing

from . import learned
from .cache import LayerHeads, PlannedLayer
from .engine.intercepting import Scoring, current_interceptor

IMPLEMENTATION = "twinyoke"
_DROPOUTS = ("attention_probs_dropout_prob", "attention_dropout", "attn_pdrop")
_UNDERSTOOD = {"is_causal", "sliding_window", "position_ids", "cache_position", "use_cache", "return_dict"}
"""Keywords of the attention function that are checked elsewhere, or mean nothing to it."""
_NOT_COMPUTED = {"sinks", "position_bias", "indices", "block_indices", "head_mask"}
"""Keywords that change the result of transformers' own attention functions."""
_IS_UNBROKEN = "twinyoke_is_unbroken"
"""An attribute of a padding mask: it is known to have no padding between real tokens."""


class Extras(NamedTuple):
    """What only some families' attention has."""

    sink_logits: Tensor | None = None
    biases: Tensor | None = None
    """[batch, heads, queries, keys], which are added to an encoder's scores. Its heads must be exact."""
    is_local: bool = False
    """Whether the layer has a window by design. In an encoder, no token is then global."""


def attend_layer(
    q: Tensor, k: Tensor, v: Tensor, heads: Sequence[Head],
    causal: bool, scale: float, mask: Tensor | None, softcap: float | None,
    feature_map: FeatureMap | None = None, extras: Extras = Extras(),  # noqa: B008
) -> Tensor:  # fmt: skip
    """In an encoder the class token stays global: every window has it as a sink, and it attends exactly."""
    if (biases := extras.biases) is not None:
        biases = biases if mask is None else biases.masked_fill(~mask[:, None, None], -torch.inf)
        return F.scaled_dot_product_attention(q, k, v, biases.to(q.dtype), scale=scale)
    if causal or extras.is_local or all(kind.is_exact for kind in heads):
        return attend_checked(q, k, v, heads, causal, scale, mask, softcap, feature_map, extras.sink_logits)
    heads = [kind.with_first_key() for kind in heads]
    out = attend_checked(q, k, v, heads, False, scale, mask, softcap, feature_map)
    out = out.clone() if out.requires_grad else out  # The backward pass needs it unmodified.
    out[:, :, :1] = attend_checked(q[:, :, :1], k, v, [Full()] * len(heads), False, scale, mask, softcap)
    return out


@dataclass
class LayerPlan:
    """Kept on each attention module as `twinyoke`."""

    index: int
    """Among the layers that have attention."""
    place: int
    """Among all the blocks."""
    whole: ModelPlan
    heads: LayerHeads
    """As they run, after `confine`."""
    stock_implementation: str
    causal: bool
    is_strict: bool = False
    """Whether every keyword must be understood, as in the proof. Tools pass some that stock ignores."""
    attend: Callable[..., Tensor] = attend_layer
    """Serves calls without a cache. Scoring and distilling replace it, to see the inputs.

    Past `growth.after` tokens a decoder calls it for each run of queries, with fewer queries than keys.
    """


def _key_mask(
    attention_mask: Tensor | None = None, allow_is_causal_skip: bool = True, **kwargs: Any
) -> Tensor | None:
    """Returns the padding mask unchanged. The kernels apply causality and windows."""
    refusal = (
        "a converted model takes only a [batch, tokens] padding mask and the default DynamicCache: "
        "packed sequences, custom mask functions, as for Gemma's images, and static caches are not supported"
    )
    tracing = torch.compiler.is_compiling() or is_capturing()
    is_plain = allow_is_causal_skip or kwargs.get("allow_is_bidirectional_skip")
    if kwargs.get("local_size") not in (None, getattr(kwargs.get("config"), "sliding_window", None)):
        raise ValueError("attention in chunks is not supported")
    if kwargs.get("use_vmap") or not (is_plain or tracing):
        raise ValueError(refusal)
    if not is_plain:
        # While tracing, transformers must assume packing. There is none if each token sees the one before.
        rows = torch.arange(kwargs["batch_size"], device=kwargs["device"])[:, None]
        later = torch.arange(1, kwargs["q_length"], device=kwargs["device"])[None]
        torch._assert_async(kwargs["mask_function"](rows, 0, later, later - 1).all(), refusal)
    if attention_mask is None or (not tracing and attention_mask.all()):
        return None
    if not tracing:  # Once for all layers, since it makes a GPU wait.
        attention_mask = attention_mask.view_as(attention_mask)
        vars(attention_mask)[_IS_UNBROKEN] = not has_gaps(attention_mask)
    return attention_mask


def _attend_uncached(
    plan: LayerPlan, q: Tensor, k: Tensor, v: Tensor,
    scale: float, mask: Tensor | None, softcap: float | None, feature_map: FeatureMap | None, extras: Extras,
) -> Tensor:  # fmt: skip
    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        kinds, growth, tokens = [route.kind for route in plan.heads.routes], plan.heads.growth, k.shape[2]
        if growth is not None and tokens > growth.after:
            if plan.causal:
                runs = growth.runs(kinds, 0, tokens)
                return attend_runs(plan.attend, q, k, v, runs, scale, mask, softcap, feature_map, extras)
            # `tokens` includes padding, because counting the real tokens would wait for the device.
            kinds = [growth.bidirectional(kind, tokens) for kind in kinds]
        return plan.attend(q, k, v, kinds, plan.causal, scale, mask, softcap, feature_map, extras)

    if mask is None or getattr(mask, _IS_UNBROKEN, False) or not plan.heads.counts_real_tokens:
        return attend(q, k, v, mask)
    out = attend_without_gaps(attend, q, k, v, mask)
    by_position = plan.heads.by_position
    return pick_heads(by_position, attend(q, k, v, mask), out) if any(by_position) else out


def _attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Any,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    twinyoke_biases: Tensor | None = None,
    twinyoke_cache: PlannedLayer | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if not torch.compiler.is_compiling() and current_trace():  # To a fused block, all of this is one op.
        kwargs.update(scaling=scaling, dropout=dropout, softcap=softcap, s_aux=s_aux)
        kwargs.update(twinyoke_biases=twinyoke_biases, twinyoke_cache=twinyoke_cache)
        return handle_torch_function(_attention, (q, k, v), module, q, k, v, attention_mask, **kwargs)
    if not hasattr(module, "twinyoke"):
        raise ValueError(
            "this model was built from a converted model's config, but has no plan: call apply on it, "
            "or build it with another attn_implementation"
        )
    if dropout:
        config = getattr(module, "config", None)
        settings = [name for name in _DROPOUTS if hasattr(config, name)] or _DROPOUTS
        setting = max(settings, key=lambda name: getattr(config, name, 0) or 0)
        raise ValueError(
            f"attention dropout is not supported: to train, load the model with {setting}=0.0; "
            "otherwise call model.eval()"
        )
    plan: LayerPlan = module.twinyoke
    if plan.causal and kwargs.get("is_causal") is False:
        raise ValueError("a decoder with bidirectional attention is not supported")
    for name, value in kwargs.items():
        is_unknown = name not in _UNDERSTOOD if plan.is_strict else name in _NOT_COMPUTED
        if is_unknown and value is not None and value is not False:
            raise ValueError(
                f"attention was given the keyword {name}, which a converted model does not understand"
            )
    if (q.shape[1], k.shape[1]) != (len(plan.heads.routes), plan.heads.routes[-1].kv_head + 1):
        raise ValueError(
            f"attention has {q.shape[1]} heads on {k.shape[1]} key/value heads, unlike its config"
        )
    past = twinyoke_cache.get_seq_length() if twinyoke_cache else 0
    expected = (q.shape[0], past + q.shape[2])
    if attention_mask is not None and tuple(attention_mask.shape) != expected:
        raise ValueError(
            f"an attention mask of shape {list(attention_mask.shape)} is not supported: a converted model "
            f"takes a padding mask of [batch, cached + new tokens] = {list(expected)}"
        )
    if q.dtype != v.dtype:  # Under autocast, rotary embeddings return float32.
        q, k = q.to(v.dtype), k.to(v.dtype)
    check_tensors(q, k, v, None if attention_mask is None else attention_mask[:, past:], plan.causal)
    scale, feature_map = check_scale(scaling, q.shape[3]), learned.feature_map_of(module)
    extras = Extras(s_aux, twinyoke_biases, bool(plan.heads.local_window))
    if interceptor := current_interceptor():
        out = interceptor.attend(plan.index, q, k, v, Scoring(scale, softcap, s_aux, twinyoke_biases))
    elif twinyoke_cache:
        out = twinyoke_cache.attend(q, k, v, attention_mask, scale, softcap, feature_map, s_aux)
    else:
        out = _attend_uncached(plan, q, k, v, scale, attention_mask, softcap, feature_map, extras)
    return out.transpose(1, 2), None


# At import, so that a converted model also works in a process that it is sent to.
AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _key_mask)
