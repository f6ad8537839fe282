"""Prove that exact heads give a decoder's own attention, on a shrunken copy of it with random weights.

The copy keeps every layer, the head size and all other settings. Its window is short, so that a short input
is longer than it. Each attention module is compared with stock's on the same input, and then goes on from
stock's result, so rounding cannot build up or send a token to another expert.
"""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING

from .cache import cache_argument
from .engine.mixers import as_yardstick
from .families import head_counts, head_size, layers_of
from .subclassing import stock_class
from .wrappers import text_config

_WINDOW, _TOKENS, _VOCABULARY = 8, 24, 64
_MOST_WEIGHTS, _MOST_EXPERTS = 300_000_000, 32
_TOLERANCE = 1e-4
_WIDTHS = (
    *("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"),
    *("shared_intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner"),
    *("hidden_size_per_layer_input", "linear_key_head_dim", "linear_value_head_dim"),
)
_proven: set[str] = set()


def shrunken(config: Any) -> Any:
    """With two heads, narrow MLPs, few tokens and a short window. Its scores are large enough to matter."""
    small, (heads, kv_heads) = copy.deepcopy(text_config(config)), head_counts(config)
    small.__class__ = stock_class(small)
    by_layer, small.per_layer_config = small.to_dict().get("per_layer_config"), None
    sizes: dict[str, Any] = dict.fromkeys(_WIDTHS, 16) | {
        "hidden_size": 2 * head_size(config),
        "word_embed_proj_dim": 2 * head_size(config),
        "num_attention_heads": 2,
        "num_key_value_heads": 2 if kv_heads == heads else 1,
        "vocab_size": _VOCABULARY,
        "vocab_size_per_layer_input": _VOCABULARY,
        "sliding_window": _WINDOW,
        "initializer_range": (2 * head_size(config)) ** -0.5,
    }
    if getattr(small, "num_experts", 0) and not hasattr(small, "n_group"):
        sizes["num_experts"] = min(small.num_experts, _MOST_EXPERTS)
    for name, size in sizes.items():
        if isinstance(value := getattr(small, name, None), int | float) and value:
            setattr(small, name, size)
    if by_layer:
        small.per_layer_config = {
            place: {name: sizes.get(name, value) for name, value in changes.items()}
            for place, changes in by_layer.items()
        }
    small.pad_token_id, small.dtype, small._attn_implementation = None, torch.float32, "eager"
    small.output_attentions = False
    return small


def random_model(config: Any) -> Any:
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None) or MODEL_MAPPING[type(config)]
    with torch.device("meta"):
        if model_class(copy.deepcopy(config)).num_parameters() > _MOST_WEIGHTS:
            raise ValueError("its config cannot be shrunk")
    return model_class._from_config(config, dtype=torch.float32).eval().requires_grad_(False)


def prove(config: Any, make_exact: Callable[[Any], None]) -> None:
    """Raise, with the reason, unless `make_exact` leaves such a model's attention as it was."""
    try:
        small = shrunken(config)
        if (key := small.to_json_string()) not in _proven:
            # With gradients on, blocks are not fused, which would compile kernels for the copy's sizes.
            with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
                _compare(small, make_exact)
            _proven.add(key)
    except Exception as error:  # It is another library's code on sizes that it may not expect.
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise ValueError(
            f"models of type {config.model_type!r} are not supported with these settings, because a small "
            f"copy failed: {cause}"
        ) from error


def _compare(config: Any, make_exact: Callable[[Any], None]) -> None:
    with (
        torch.device("cpu"),
        torch.random.fork_rng([]),
        warnings.catch_warnings(action="ignore"),
        as_yardstick(),
    ):
        torch.default_generator.manual_seed(0)
        model, tokens = random_model(config), torch.randint(_VOCABULARY, (2, _TOKENS))
        recorded: list[Tensor] = []
        with _each_attention(model, lambda result: recorded.append(result.clone())):
            _run(model, tokens)

        def check(result: Tensor) -> Tensor:
            expected = recorded.pop(0)
            last = slice(1 - _TOKENS, None)  # The first token of a row may be padding.
            if not (result - expected)[:, last].norm() <= _TOLERANCE * expected[:, last].norm():
                raise ValueError("with exact heads its attention differs from its own code's")
            return expected

        make_exact(model)
        with _each_attention(model, check):
            _run(model, tokens)


def _run(model: Any, tokens: Tensor) -> None:
    """With padding and no cache; then a prefill and a decode step."""
    mask = torch.ones_like(tokens)
    mask[0, 0] = 0
    model(input_ids=tokens, attention_mask=mask, use_cache=False, return_dict=True)
    name = cache_argument(model)
    cache = model(input_ids=tokens[:, :-1], use_cache=True, return_dict=True)[name]
    model(input_ids=tokens[:, -1:], use_cache=True, **{name: cache})


@contextmanager
def _each_attention(model: Any, visit: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """`visit` gets each attention module's result, and may give another."""

    def hook(module: Any, args: Any, output: Any) -> Any:
        is_tuple = isinstance(output, tuple)
        result = visit(output[0] if is_tuple else output)
        return (result, *output[1:]) if is_tuple and result is not None else result

    with ExitStack() as hooks:
        for layer in layers_of(model):
            hooks.enter_context(layer.attention.register_forward_hook(hook))
        yield
