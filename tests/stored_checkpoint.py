"""The run that made models/checkpoint_format_1.safetensors. Nothing in it depends on a random generator."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from twinyoke.models import convert


def distil(checkpoint, minutes):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes))
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()) ** 2 % 101 - 50.5).view_as(weight) / 100
    text = " ".join(str(number**2) for number in range(15_000))
    options = {"context": 512, "max_work": 60, "distill": minutes, "checkpoint": checkpoint}
    return convert(model, PreTrainedTokenizerFast(tokenizer_object=tokenizer), text, **options)
