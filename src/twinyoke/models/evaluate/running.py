"""Run a language model on one sample, without ever holding the logits of a whole context."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..cache import cache_argument
from ..families import FAMILIES
from ..subclassing import stock_class
from ..wrappers import text_config, text_model
from .sample import Sample

LOGIT_ROWS = 128
"""Logits are made for this many tokens at a time."""
_LOGIT_SETTINGS = ("final_logit_softcapping", "logits_scaling", "logit_scale")

Extend = Callable[[Tensor, Any], tuple[Tensor, Any]]
"""As `continue_cache`, for one model."""


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """No dropout, and no gradients for the weights, until the block ends."""
    modes = [(module, module.training) for module in model.modules()]
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    model.eval().requires_grad_(False)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
        for weight in trained:
            weight.requires_grad_(True)


def not_finite(what: str, dtype: torch.dtype) -> ValueError:
    cause = "try bfloat16 or float32" if dtype == torch.float16 else "its weights may be damaged"
    return ValueError(f"the model's {what} is not finite in {dtype}; {cause}")


def logits_of(model: Any, hidden: Tensor) -> Tensor:
    logits: Tensor = model.get_output_embeddings()(hidden).float()
    cap, divisor, factor = (getattr(text_config(model.config), name, None) for name in _LOGIT_SETTINGS)
    logits = logits * ((factor or 1) / (divisor or 1)) if factor or divisor else logits
    return cap * (logits / cap).tanh() if cap else logits


@torch.no_grad()
def check_logits(model: Any) -> None:
    """Refuse a model whose logits are not those of `logits_of`, since every figure would be wrong."""
    if model.config.model_type in FAMILIES:
        return
    tokens, options = torch.arange(2, device=model.device)[None], {"use_cache": False, "return_dict": True}
    expected = stock_class(model).forward(model, input_ids=tokens, **options).logits[0].float()
    found = logits_of(model, text_model(model)(tokens, **options)[0][0])
    if found.shape != expected.shape or (found - expected).norm() > 0.02 * expected.norm():
        raise ValueError(
            f"the quality of a {type(model).__name__} cannot be measured: its output layer is unusual"
        )


def continue_cache(model: Any, tokens: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
    """The last hidden states of `tokens`, and the cache with them in it."""
    batch = tokens[None].to(model.device)
    output = text_model(model)(batch, use_cache=True, return_dict=True, **{cache_argument(model): cache})
    return output[0][0], output[1]


def final_hidden(model: Any, sample: Sample, extend: Extend | None = None) -> Tensor:
    """[tokens, hidden size]. Row t predicts token t + 1. `extend` replaces the model's own code."""
    if len(sample.branches) < 2 or not sample.branches[0]:
        parts = sample.tokens.tensor_split(sample.branches[1:])
        if extend:
            return torch.cat([extend(part, None)[0] for part in parts])
        options = {"use_cache": False, "return_dict": True}
        return torch.cat([text_model(model)(part[None].to(model.device), **options)[0][0] for part in parts])
    extend = extend or functools.partial(continue_cache, model)
    trunk, *branches = sample.tokens.tensor_split(sample.branches)
    hidden, cache = extend(trunk, None)
    return torch.cat([hidden, *(extend(part, copy.deepcopy(cache))[0] for part in branches)])
