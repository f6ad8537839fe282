"""Small random models with each kind of head, and data for them."""

import copy

import torch
import transformers
from tiny import CONFIGS, text, tiny_encoder, tiny_model, tiny_tokenizer


def with_head(head, family="bert", num_labels=3):
    """`head` ends the name of an Auto class."""
    config = (tiny_model if family in CONFIGS else tiny_encoder)(family).config
    config.num_labels = num_labels
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModel{head}").from_config(config).eval()


def padding_tokenizer():
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def sentences(count):
    return [text()[300 * number :][:300] for number in range(count)]
