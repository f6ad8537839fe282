"""Continue a prompt with a model that is given by its name or folder."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.generation.streamers import BaseStreamer

from twinyoke.timing import stopwatch

from .detokenizing import Detokenizer
from .engine.dispatch import numbers_that_ran
from .evaluate.running import not_finite
from .families import family_of, token_limit
from .loading import StoredModel, open_model
from .saving import plan_of

MOST_CHARACTERS_PER_TOKEN = 64
LOWEST_TEMPERATURE = 1e-6
"""At or below this, decoding is greedy. Sampling would pick the same tokens, and could overflow."""


@dataclass(frozen=True)
class Sampling:
    """How each token is chosen. At these defaults it is the likeliest."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None

    def settings(self) -> dict[str, Any]:
        """For a `GenerationConfig`, which would otherwise sample from the likeliest 50."""
        common = {"repetition_penalty": float(self.repetition_penalty)}
        if self.temperature <= LOWEST_TEMPERATURE:
            return common | {"do_sample": False}
        limits = {"top_k": self.top_k, "top_p": self.top_p, "min_p": self.min_p or None}
        return common | limits | {"do_sample": True, "temperature": float(self.temperature)}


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


class Continuation(BaseStreamer):
    """The text that `generate` adds to a prompt, handed to `write` as it comes."""

    def __init__(self, tokenizer: Any, prompt: list[int], write: Callable[[str], object]) -> None:
        self._detokenizer, self._write = Detokenizer(tokenizer, prompt), write
        self._has_had_prompt, self.text = False, ""

    def _add(self, text: str) -> None:
        if text:
            self.text += text
            self._write(text)

    def put(self, value: torch.Tensor) -> None:
        for token in value.flatten().tolist() if self._has_had_prompt else ():
            self._add(self._detokenizer.add(token))
        self._has_had_prompt = True

    def end(self) -> None:
        self._add(self._detokenizer.finish())


def generate(
    stored: StoredModel, prompt: str, write: Callable[[str], object], note: Callable[[str], None],
    *, chat: bool, max_new_tokens: int, sampling: Sampling,
) -> Generation:  # fmt: skip
    """`write` gets the text as it comes, and `note` gets remarks for the user."""
    if not family_of(stored.config).causal:
        raise ValueError(f"{stored.name} is an encoder, which generates no text")
    tokenizer, limit = stored.processor, token_limit(stored.config)
    tokens = _encode(tokenizer, prompt, chat, limit)
    if len(tokens) + max_new_tokens > limit:
        max_new_tokens = limit - len(tokens)
        note(f"The model's limit of {limit} tokens leaves room for {max_new_tokens} new ones.")
    model: Any = open_model(stored)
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

    # It replaces the model's own, from which `generate` would fill every setting that is left unset.
    model.generation_config = GenerationConfig(
        eos_token_id=model.generation_config.eos_token_id,
        pad_token_id=tokenizer.eos_token_id,
        max_new_tokens=max_new_tokens,
        use_cache=True,
        **sampling.settings(),
    )
    torch.seed() if sampling.seed is None else torch.manual_seed(sampling.seed)
    continuation = Continuation(tokenizer, [] if chat else tokens, write)  # An answer is a text of its own.
    elapsed = stopwatch()
    output = model.generate(
        torch.tensor([tokens], device=model.device),
        attention_mask=torch.ones(1, len(tokens), dtype=torch.long, device=model.device),
        logits_processor=[refuse_overflow],
        streamer=continuation,
    )
    counts, dtype = (len(tokens), output.shape[1] - len(tokens)), str(model.dtype).removeprefix("torch.")
    how = str(model.device), dtype, numbers_that_ran(model)
    return Generation(stored.name, continuation.text, *counts, elapsed(), *how)


def _encode(tokenizer: Any, text: str, chat: bool, limit: int) -> list[int]:
    too_long = f"which leaves no room within this model's limit of {limit} tokens"
    if len(text) > limit * MOST_CHARACTERS_PER_TOKEN:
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
