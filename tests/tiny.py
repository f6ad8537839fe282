"""Small random models of each family, and a tokenizer for them. Nothing is downloaded."""

import copy
import functools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    LlamaModel,
    PreTrainedTokenizerFast,
)

from twinyoke.io.text import bundled_text
from twinyoke.models import gpt_neo
from twinyoke.models.cache import cache_argument

gpt_neo.import_offline()

CACHE = cache_argument(object.__new__(LlamaModel))
"""The name that this release of transformers gives a model's cache."""
VOCABULARY = 600
_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
_ALTERNATING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 12},
    "qwen2": _LLAMA | _ALTERNATING | {"use_sliding_window": True},
    "qwen3": _LLAMA,
    "gemma": _LLAMA,
    "gemma2": _LLAMA | _ALTERNATING | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 10},
    "gemma3_text": _LLAMA | _ALTERNATING,
    "gpt2": {
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 512,
        "scale_attn_by_inverse_layer_idx": True,
    },
    "gpt_neo": {
        "hidden_size": 64,
        "num_layers": 2,
        "num_heads": 4,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 12,
        "max_position_embeddings": 512,
    },
}


def tiny_model(family="llama", seed=0, **changes):
    """With eager attention, and weights large enough that attention matters to the logits."""
    torch.manual_seed(seed)
    common = {"vocab_size": VOCABULARY, "initializer_range": 0.15}
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = AutoConfig.for_model(family, **(common | tokens | CONFIGS[family] | changes))
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def random_tokens(batch, count):
    return torch.randint(1, VOCABULARY, (batch, count))


@functools.cache
def text():
    return bundled_text()[:60_000]


@functools.cache
def tiny_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([text()], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


def chat_tokenizer():
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    return tokenizer


ENCODERS = ["bert", "distilbert", "electra", "roberta", "xlm-roberta", "modernbert", "vit"]


_MODERNBERT_TOKENS = ("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id")


def tiny_encoder(family="bert", **changes):
    """A classifier. The ViT is made for 32 x 32 pixels, in patches of 4."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.15}
    sizes |= {"hidden_dim" if family == "distilbert" else "intermediate_size": 96}
    sizes |= (
        {"image_size": 32, "patch_size": 4}
        if family == "vit"
        else {"vocab_size": VOCABULARY, "pad_token_id": 0}
    )
    if family == "modernbert":
        sizes |= {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 12}
        sizes |= {"max_position_embeddings": 512} | dict.fromkeys(_MODERNBERT_TOKENS, 1)
    config = AutoConfig.for_model(
        family, id2label={0: "cat", 1: "sea lion, otary", 2: "dog"}, **sizes | changes
    )
    maker = AutoModelForImageClassification if family == "vit" else AutoModelForSequenceClassification
    return maker.from_config(config, attn_implementation="eager").eval()
