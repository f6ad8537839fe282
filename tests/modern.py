"""Small random mixtures of experts, hybrids and multimodal models."""

import torch
from tiny import CONFIGS, VOCABULARY
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 32,
}
_ALTERNATING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": VOCABULARY,
    "final_logit_softcapping": 5.0,
    "initializer_range": 0.05,
}
EXPERTS = {
    "mixtral": ("mixtral", {"num_local_experts": 5}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "gpt_oss": (
        "gpt_oss",
        _ALTERNATING | {"num_local_experts": 6, "num_experts_per_tok": 3, "swiglu_limit": 1.5},
    ),
    "gemma4 with experts": (
        "gemma4_text",
        _GEMMA4
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "qwen3_next": ("qwen3_next", _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 32}),
}
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_next": EXPERTS["qwen3_next"],
    "lfm2": (
        "lfm2",
        {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True},
    ),
}
MODERN = EXPERTS | HYBRIDS | {"gemma4": ("gemma4_text", _GEMMA4 | {"num_kv_shared_layers": 2})}


def _settings(own):
    common = {"vocab_size": VOCABULARY, "initializer_range": 0.15}
    return (
        common | dict.fromkeys(("pad_token_id", "eos_token_id", "bos_token_id"), 0) | CONFIGS["llama"] | own
    )


def _unsettled(model):
    """Biases, sinks and scales start as constants, which would hide a mix-up. A state should last a while."""
    for name, weight in model.named_parameters():
        if weight.ndim == 1 or "bias" in name:
            weight.data += 0.2 * torch.randn_like(weight) - 3 * name.endswith("A_log")
    return model.eval()


def modern_model(name, **changes):
    torch.manual_seed(0)
    model_type, own = MODERN[name]
    config = AutoConfig.for_model(model_type, **_settings(own | changes))
    return _unsettled(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = _VISION | {"image_size": 16, "patch_size": 8}
IMAGE_TOKEN = VOCABULARY - 1
MULTIMODAL = {
    "llava": ({"model_type": "llama"}, {"vision_config": _PATCHES, "image_token_index": IMAGE_TOKEN}),
    "gemma3": (
        _ALTERNATING,
        {"vision_config": _PATCHES, "mm_tokens_per_image": 4, "image_token_index": IMAGE_TOKEN},
    ),
    "gemma4": (MODERN["gemma4"][1], {"image_token_id": IMAGE_TOKEN}),
    "qwen3_5": (
        _DELTA,
        {
            "vision_config": {
                "depth": 1,
                "hidden_size": 32,
                "num_heads": 2,
                "intermediate_size": 32,
                "out_hidden_size": 64,
            },
            "image_token_id": IMAGE_TOKEN,
        },
    ),
}


def multimodal_model(model_type):
    torch.manual_seed(0)
    text, others = MULTIMODAL[model_type]
    config = AutoConfig.for_model(
        model_type,
        text_config=_settings(text),
        **{k: dict(x) if isinstance(x, dict) else x for k, x in others.items()},
    )
    return _unsettled(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
