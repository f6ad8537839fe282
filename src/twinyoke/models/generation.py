"""Continue a prompt with a model that is given by its name or folder."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import TextStreamer

from twinyoke.timing import stopwatch

from .engine.dispatch import numbers_that_ran
from .evaluate.running import not_finite
from .families import family_of
from .integration import plan_of
from .loading import StoredModel, open_model

_MOST_CHARACTERS_PER_TOKEN = 64
_LOWEST_TEMPERATURE = 1e-6
"""At or below this, decoding is greedy. Sampling would pick the same tokens, and could overflow."""


@dataclass(frozen=True)
class Generation:
    model: str
    text: str
    prompt_tokens: int
    new_tokens: int
    seconds: float
    device: str
    dtype: str
    numbers: str
    """The number formats that ran, in words."""


def generate(
    stored: StoredModel, prompt: str, note: Callable[[str], None],
    *, chat: bool, max_new_tokens: int, temperature: float, stream: bool,
) -> Generation:  # fmt: skip
    """`note` gets remarks for the user. With `stream`, the text is printed as it comes."""
    if not family_of(stored.config).causal:
        raise ValueError(f"{stored.name} is an encoder, which generates no text")
    tokenizer, limit = stored.processor, stored.config.max_position_embeddings
    tokens = _encode(tokenizer, prompt, chat, limit)
    if len(tokens) + max_new_tokens > limit:
        max_new_tokens = limit - len(tokens)
        note(f"The model's limit of {limit} tokens leaves room for {max_new_tokens} new ones.")
    model: Any = open_model(stored.name, *stored.hardware)
    plan = plan_of(model)
    if plan is None:
        note(f"{stored.name} is not a converted model, so it runs with its stock attention.")
    elif plan.conversion and len(tokens) > plan.conversion.context:
        effect = "its windows widen from there on" if plan.grows_after else "it may lose more here"
        note(f"The plan was checked at {plan.conversion.context} tokens, fewer than the prompt's: {effect}.")

    def refuse_overflow(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not scores.max().isfinite():
            raise not_finite("output", model.dtype)
        return scores

    is_sampled = temperature > _LOWEST_TEMPERATURE
    elapsed = stopwatch()
    output = model.generate(
        torch.tensor([tokens], device=model.device),
        attention_mask=torch.ones(1, len(tokens), dtype=torch.long, device=model.device),
        max_new_tokens=max_new_tokens,
        logits_processor=[refuse_overflow],
        pad_token_id=tokenizer.eos_token_id,
        streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if stream else None,
        do_sample=is_sampled,
        **({"temperature": temperature} if is_sampled else {}),
    )
    seconds, new = elapsed(), output[0, len(tokens) :]
    text, dtype = tokenizer.decode(new, skip_special_tokens=True), str(model.dtype).removeprefix("torch.")
    how = str(model.device), dtype, numbers_that_ran(model)
    return Generation(stored.name, text, len(tokens), len(new), seconds, *how)


def _encode(tokenizer: Any, text: str, chat: bool, limit: int) -> list[int]:
    too_long = f"which leaves no room within this model's limit of {limit} tokens"
    if len(text) > limit * _MOST_CHARACTERS_PER_TOKEN:
        raise ValueError(f"the prompt has {len(text)} characters, {too_long}")
    text.encode()  # Raises for a command line that was not UTF-8.
    if chat:
        if not tokenizer.chat_template:
            raise ValueError("--chat needs a model whose tokenizer has a chat template")
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
    tokens: list[int] = tokenizer.encode(text, add_special_tokens=not chat, verbose=False)
    if not tokens:
        raise ValueError("the prompt is empty")
    if len(tokens) >= limit:
        raise ValueError(f"the prompt has {len(tokens)} tokens, {too_long}")
    return tokens
