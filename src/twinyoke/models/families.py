"""Where each supported architecture keeps its attention."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from operator import attrgetter
from typing import Any, Literal, cast

from torch import nn
from transformers import PreTrainedModel

from . import gpt_neo
from .subclassing import Members


def _sliding_window(attention: Any) -> int | None:
    window: int | None = getattr(attention, "sliding_window", None)
    return window


@dataclass(frozen=True)
class Family:
    blocks: str = "layers"
    """The list of blocks, from the base model."""
    attention: str = "self_attn"
    """The attention module, from a block."""
    local_window: Callable[[Any], int | None] = _sliding_window
    """How many tokens an attention module sees by design; None for all."""
    attention_members: Members | None = None
    """Other methods for attention modules that bypass transformers' AttentionInterface."""
    import_offline: Callable[[], None] = lambda: None
    """Imports the family's code, if transformers would use the network to do so."""
    causal: bool = True
    """An encoder's first token is its class token."""
    takes: Literal["text", "images"] = "text"


_BERT = Family("encoder.layer", "attention.self", causal=False)

FAMILIES = {
    "bert": _BERT,
    "distilbert": Family("transformer.layer", "attention", causal=False),
    "electra": _BERT,
    "gemma": Family(),
    "gemma2": Family(),
    "gemma3_text": Family(),
    "gpt2": Family("h", "attn"),
    "gpt_neo": Family(
        "h",
        "attn.attention",
        lambda attention: attention.config.window_size if attention.attention_type == "local" else None,
        gpt_neo.members,
        gpt_neo.import_offline,
    ),
    "llama": Family(),
    "mistral": Family(local_window=lambda attention: attention.config.sliding_window),
    "qwen2": Family(),
    "qwen3": Family(),
    "roberta": _BERT,
    "vit": Family(attention="attention", causal=False, takes="images"),
    "xlm-roberta": _BERT,
}


@dataclass(frozen=True)
class Layer:
    block: nn.Module
    attention: Any
    local_window: int | None


def family_of(config: Any) -> Family:
    if config.model_type not in FAMILIES:
        raise ValueError(
            f"models of type {config.model_type!r} are not supported; these are: {', '.join(FAMILIES)}"
        )
    if getattr(config, "add_cross_attention", False):
        raise ValueError("models with cross-attention are not supported")
    family = FAMILIES[config.model_type]
    if not family.causal:
        if getattr(config, "is_decoder", False):
            raise ValueError(f"a {config.model_type} model that is set up as a decoder is not supported")
    elif getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        raise ValueError("decoders with bidirectional attention are not supported")
    return family


def token_limit(config: Any) -> int:
    """RoBERTa numbers its positions from after the padding token's."""
    skipped = config.pad_token_id + 1 if config.model_type.endswith("roberta") else 0
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [settings for settings in rope.values() if isinstance(settings, dict)] or [rope]
    return min(_extended(config.max_position_embeddings, settings) for settings in by_layer_type) - int(
        skipped
    )


def _extended(positions: int, rope: dict[str, Any]) -> int:
    """Scaled RoPE reaches `factor` times as far as the model was trained, often past the config's limit."""
    if rope.get("rope_type") not in ("yarn", "linear", "dynamic"):
        return positions
    trained = rope.get("original_max_position_embeddings") or positions
    return max(positions, int(trained * (rope.get("factor") or 1)))


def check_context(config: Any, context: Any) -> int:
    if not isinstance(context, Integral) or context < 2:
        raise ValueError(f"the context must be a whole number of at least 2 tokens, not {context!r}")
    if int(context) > (limit := token_limit(config)):
        raise ValueError(f"a context of {context} tokens is past this model's limit of {limit}")
    return int(context)


def check_vocabulary(config: Any, tokenizer: Any) -> None:
    """Added tokens are left out: some published tokenizers have a few that their model lacks."""
    if tokenizer.vocab_size > config.vocab_size:
        raise ValueError(
            f"the tokenizer is another model's: it has {tokenizer.vocab_size} tokens, "
            f"and the model has {config.vocab_size}"
        )


def layers_of(model: PreTrainedModel) -> list[Layer]:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"{type(model).__name__} is not supported: pass a loaded transformers model")
    family = family_of(model.config)
    attention = attrgetter(family.attention)
    return [
        Layer(b, attention(b), family.local_window(attention(b)))
        for b in attrgetter(family.blocks)(model.base_model)
    ]


def check_predicts_tokens(model: PreTrainedModel) -> None:
    """Refuse a decoder that has no language-model head."""
    layers_of(model)
    if family_of(model.config).causal and cast(Any, model).get_output_embeddings() is None:
        raise ValueError(
            f"{type(model).__name__} predicts no tokens: load the model with AutoModelForCausalLM"
        )


def head_counts(config: Any) -> tuple[int, int]:
    """Query heads, and key/value heads."""
    heads = config.num_attention_heads
    return heads, getattr(config, "num_key_value_heads", None) or heads


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
