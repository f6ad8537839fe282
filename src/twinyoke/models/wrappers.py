"""Reach the text model inside a multimodal model or a `PeftModel`."""

import re
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel


def text_config(config: Any) -> Any:
    """A multimodal model's config has its text model's inside."""
    return vars(config).get("text_config") or config


def is_multimodal(config: Any) -> bool:
    return text_config(config) is not config


def without_text_marks(inputs: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model's inputs, without those that only say that every token is text."""
    inputs = {name: x for name, x in inputs.items() if name != "mm_encoder_outputs" or x}
    marks = [name for name in ("token_type_ids", "mm_token_type_ids") if isinstance(inputs.get(name), Tensor)]
    return {name: x for name, x in inputs.items() if name not in marks or x.any()}


def placeholder_tokens(config: Any) -> list[int]:
    """Those that stand for parts of an image, a video or a sound."""
    pattern = re.compile(r"(image|video|audio)_token_(id|index)")
    return [token for name, token in vars(config).items() if pattern.fullmatch(name) and token is not None]


def unwrapped(model: Any) -> Any:
    """The transformers model in a `PeftModel`, or else `model` itself."""
    is_wrapper = type(model).__module__.startswith("peft.") and hasattr(model, "get_base_model")
    return model.get_base_model() if is_wrapper else model


def text_model(model: Any) -> Any:
    """The part that takes tokens to hidden states."""
    base = model.base_model
    if not is_multimodal(model.config):
        return base
    for part in base.children():
        if isinstance(part, PreTrainedModel) and part.config is text_config(model.config):
            return part.base_model
    raise ValueError(f"{type(model).__name__} is not supported: its text model cannot be found")
