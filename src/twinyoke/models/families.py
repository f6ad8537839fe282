"""Where a model keeps its attention.

A decoder needs no entry in `FAMILIES`. Its blocks and attention are found by what they do, and `proof.py`
then shows that exact heads give its own results. The listed decoders are proven by the tests instead.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from operator import attrgetter
from typing import Any, Literal

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from . import gpt_neo, mpnet
from .subclassing import Members
from .wrappers import is_multimodal, text_config, text_model, unwrapped

STATE_LAYER_TYPES = ("linear_attention", "conv")
"""A hybrid's layers that have a state of a fixed size, and no attention heads to plan."""
_LAYER_TYPES = ("full_attention", "sliding_attention", *STATE_LAYER_TYPES)
_COUNTS_FROM_PADDING = ("roberta", "xlm-roberta", "mpnet")
"""These number their real tokens from after the padding token's id."""


def _sliding_window(config: Any, index: int) -> int | None:
    """Without a list of layer types, a window serves every layer."""
    types = getattr(config, "layer_types", None)
    is_local = not types or types[index] == "sliding_attention"
    return (getattr(config, "sliding_window", None) or None) if is_local else None


def _window_each_way(config: Any, index: int) -> int | None:
    behind = _sliding_window(config, index)
    return behind and 2 * behind + 1


def _no_window(config: Any, index: int) -> None:
    return None


@dataclass(frozen=True)
class Family:
    paths: tuple[str, str] | None = None
    """Of the list of blocks from the base model, and of a block's attention; or None to find them."""
    local_window: Callable[[Any, int], int | None] = _sliding_window
    """From the config and a layer's number: how many tokens the layer sees by design, or None for all."""
    attention_members: Members | None = None
    """Other methods for attention modules that bypass transformers' AttentionInterface."""
    import_offline: Callable[[], None] = lambda: None
    """Imports the family's code, if transformers would use the network to do so."""
    causal: bool = True
    """An encoder's first token is its class token."""
    takes: Literal["text", "images"] = "text"
    distance_biases: Callable[[Any, Tensor], Tensor] | None = None
    """From the base model and distances, query minus key: what each head adds to a score, [head,
    distance]."""


_FOUND = Family()
_BERT = Family(("encoder.layer", "attention.self"), _no_window, causal=False)

FAMILIES = {
    "bert": _BERT,
    "distilbert": Family(("transformer.layer", "attention"), _no_window, causal=False),
    "electra": _BERT,
    "gemma": Family(local_window=_no_window),
    "gemma2": Family(),
    "gemma3_text": Family(),
    "gpt2": Family(local_window=_no_window),
    "gpt_neo": Family(
        ("h", "attn.attention"),
        lambda config, index: config.window_size if config.attention_layers[index] == "local" else None,
        gpt_neo.members,
        gpt_neo.import_offline,
    ),
    "llama": Family(local_window=_no_window),
    "mistral": Family(local_window=lambda config, _: config.sliding_window),
    "modernbert": Family(("layers", "attn"), _window_each_way, causal=False),
    "mpnet": Family(
        ("encoder.layer", "attention.attn"),
        _no_window,
        mpnet.members,
        causal=False,
        distance_biases=mpnet.biases,
    ),
    "qwen2": Family(),
    "qwen3": Family(),
    "roberta": _BERT,
    "vit": Family(("layers", "attention"), _no_window, causal=False, takes="images"),
    "xlm-roberta": _BERT,
}


@dataclass(frozen=True)
class Layer:
    """A block that has attention heads."""

    block: nn.Module
    attention: Any
    local_window: int | None
    place: int
    """Among all the blocks, and so among a cache's layers."""
    kv_heads: int
    head_size: int


def _why_no_plain_decoder(config: Any) -> str | None:
    """What the config alone shows."""
    encoders = ", ".join(name for name, family in FAMILIES.items() if not family.causal)
    has_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES or getattr(
        config, "is_encoder_decoder", False
    )
    # The text model of "qwen3_vl", for one, is "qwen3_vl_text", and has no language model of its own.
    whole = config.model_type if is_multimodal(config) else config.model_type.removesuffix("_text")
    is_with_images = whole in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and (
        is_multimodal(config) or whole != config.model_type
    )
    generates = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or is_with_images
    if has_encoder or not generates:
        return f"they are neither decoders nor one of these encoders: {encoders}"
    if config.get_text_config() is not (config := text_config(config)):
        return "their text model is one of several parts"
    if (types := getattr(config, "layer_types", None)) and set(types) <= set(STATE_LAYER_TYPES):
        return "none of their layers has attention"
    if others := sorted(set(types or ()) - set(_LAYER_TYPES)):
        return f"they have layers of the type {others[0]!r}"
    for name in ("hidden_size", "num_attention_heads", "num_hidden_layers", "max_position_embeddings"):
        if not isinstance(getattr(config, name, None), int):
            return f"their config has no single {name}"
    return None


def _is_bidirectional(config: Any) -> bool:
    """Gemma 4's setting may also be "vision", which concerns images alone."""
    return getattr(config, "use_bidirectional_attention", False) in (True, "all") or not getattr(
        config, "is_causal", True
    )


def family_of(config: Any) -> Family:
    if config.model_type not in FAMILIES and (reason := _why_no_plain_decoder(config)):
        raise ValueError(f"models of type {config.model_type!r} are not supported, because {reason}")
    config = text_config(config)
    if getattr(config, "add_cross_attention", False):
        raise ValueError("models with cross-attention are not supported")
    family = FAMILIES.get(config.model_type, _FOUND)
    if not family.causal:
        if getattr(config, "is_decoder", False):
            raise ValueError(f"a {config.model_type} model that is set up as a decoder is not supported")
    elif _is_bidirectional(config):
        raise ValueError("decoders with bidirectional attention are not supported")
    return family


def first_position(config: Any) -> int:
    """Of a real token. If it is above 0, padding has the position before, and is not counted."""
    if config.model_type not in _COUNTS_FROM_PADDING:
        return 0
    return 2 if config.model_type == "mpnet" else int(config.pad_token_id) + 1


def token_limit(config: Any) -> int:
    config = text_config(config)
    rope = getattr(config, "rope_parameters", None) or {}
    # Sliding layers never see far, so their RoPE sets no limit.
    by_layer_type = [x for name, x in rope.items() if isinstance(x, dict) and name != "sliding_attention"]
    limit = min(_extended(config.max_position_embeddings, settings) for settings in by_layer_type or [rope])
    return limit - first_position(config)


def _extended(positions: int, rope: dict[str, Any]) -> int:
    """Scaled RoPE reaches `factor` times as far as the model was trained, often past the config's limit."""
    if rope.get("rope_type") not in ("yarn", "linear", "dynamic"):
        return positions
    trained = rope.get("original_max_position_embeddings") or positions
    return max(positions, int(trained * (rope.get("factor") or 1)))


def names_a_causal_lm(config: Any) -> bool:
    """Whether its class is a language model, or is not given. Letter case varies, as in LLaMAForCausalLM."""
    classes = (
        *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    )
    names = {name.lower() for name in classes if isinstance(name, str)}
    saved = vars(config).get("twinyoke", {}).get("architectures") or config.architectures
    return not saved or saved[0].lower() in names


def check_context(config: Any, context: Any) -> int:
    if not isinstance(context, Integral) or context < 2:
        raise ValueError(f"the context must be a whole number of at least 2 tokens, not {context!r}")
    if int(context) > (limit := token_limit(config)):
        raise ValueError(f"a context of {context} tokens is past this model's limit of {limit}")
    return int(context)


def check_vocabulary(config: Any, tokenizer: Any) -> None:
    """Added tokens are left out: some published tokenizers have a few that their model lacks."""
    if tokenizer.vocab_size > (size := text_config(config).vocab_size):
        raise ValueError(
            f"the tokenizer is another model's: it has {tokenizer.vocab_size} tokens, "
            f"and the model has {size}"
        )


def _paths(model: PreTrainedModel) -> tuple[str, str]:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"{type(model).__name__} is not supported: pass a loaded transformers model")
    return family_of(model.config).paths or _find_paths(model)


def blocks_of(model: PreTrainedModel) -> list[nn.Module]:
    path = _paths(model)[0]
    return list(attrgetter(path)(text_model(model)))


def state_places(config: Any) -> list[int]:
    """The numbers of a hybrid's blocks that have no attention heads."""
    types = getattr(text_config(config), "layer_types", None) or ()
    return [place for place, kind in enumerate(types) if kind in STATE_LAYER_TYPES]


def layers_of(model: PreTrainedModel) -> list[Layer]:
    blocks, attention = map(attrgetter, _paths(model := unwrapped(model)))
    family, config, skipped = family_of(model.config), text_config(model.config), state_places(model.config)
    try:
        return [
            Layer(
                block,
                attention(block),
                family.local_window(_of_block(config, place), place),
                place,
                head_counts(config, place)[1],
                head_size(config, place),
            )
            for place, block in enumerate(blocks(text_model(model)))
            if place not in skipped
        ]
    except AttributeError:
        raise ValueError(
            f"{type(model).__name__} is not supported: some of its layers have no attention"
        ) from None


def _find_paths(model: PreTrainedModel) -> tuple[str, str]:
    """Attention is a module whose `forward` looks its function up in transformers' `AttentionInterface`."""
    for name, module in text_model(model).named_modules():
        forwards = (vars(kind).get("forward") for kind in type(module).__mro__)
        codes = (getattr(inspect.unwrap(forward), "__code__", None) for forward in forwards if forward)
        is_attention = any(code and "ALL_ATTENTION_FUNCTIONS" in code.co_names for code in codes)
        if is_attention and (found := re.fullmatch(r"(.+?)\.\d+\.(.+)", name)):
            return found[1], found[2]
    raise ValueError(
        f"{type(model).__name__} is not supported: its blocks do not use transformers' AttentionInterface"
    )


def _of_block(config: Any, place: int) -> Any:
    config = text_config(config)
    return config.per_layer_config[place] if config.is_heterogeneous else config


def head_counts(config: Any, place: int = 0) -> tuple[int, int]:
    """Query heads, and key/value heads. The latter may differ from block to block."""
    config = _of_block(config, place)
    heads = config.num_attention_heads
    return heads, getattr(config, "num_key_value_heads", None) or heads


def head_size(config: Any, place: int = 0) -> int:
    config = _of_block(config, place)
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
