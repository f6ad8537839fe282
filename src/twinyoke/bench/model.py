"""A converted model against stock transformers: a few layers of SmolLM2-135M's shape, with random weights."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from twinyoke.attention import Full
from twinyoke.models import apply

from .comparison import Benchmark, Implementation
from .setting import Setting, relative_error

_LAYERS, _VOCABULARY, _PROMPT, _STEPS = 3, 1024, 16, 8


def benchmarks(setting: Setting) -> Iterator[Benchmark]:
    """Every head is `Full()`, so that both compute the same. A plan with windows saves more."""
    count = setting.sizes.tokens // 2
    shape: dict[str, Any] = {
        "vocab_size": _VOCABULARY,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": count,
        "eos_token_id": None,
    }
    original: Any = LlamaForCausalLM(LlamaConfig(**shape)).eval()
    stock = copy.deepcopy(original).to(setting.device, setting.dtype)
    converted, tokens = apply(copy.deepcopy(stock), Full()), torch.randint(_VOCABULARY, (1, count))
    expected, given = original(tokens, logits_to_keep=1).logits, tokens.to(setting.device)

    def benchmark(
        work: str, function: Callable[[Any, Tensor], Any], error: Callable[[Any], float]
    ) -> Benchmark:
        ours, theirs = (
            Implementation(name, partial(function, model, given), error)
            for name, model in (("twinyoke", converted), ("transformers", stock))
        )
        return Benchmark(f"Llama of {_LAYERS} layers, {work}", ours, [theirs], setting.tolerance)

    def generated_error(output: Any) -> float:
        """Rounding may choose other tokens, so the reference is given those that were chosen."""
        logits = original(output.sequences[:, :-1].cpu(), logits_to_keep=_STEPS).logits
        return relative_error(torch.stack(output.logits, 1), logits)

    yield benchmark(f"prefill of {count}", _prefill, partial(relative_error, expected=expected))
    yield benchmark(f"{_STEPS} new tokens", _generate, generated_error)


def _prefill(model: Any, tokens: Tensor) -> Any:
    return model(tokens, logits_to_keep=1).logits


def _generate(model: Any, tokens: Tensor) -> Any:
    """After a short prompt."""
    prompt = tokens[:, :_PROMPT]
    return model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=_STEPS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
