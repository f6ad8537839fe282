import json
import math
import time
from typing import Annotated, Any

import typer

from ..display import note
from ..inputs import AsJson, DeviceName, DTypeName, ModelName
from ..prompts import MaxNewTokens, Prompt, PromptFile, read_prompt

_MOST_CHARACTERS_PER_TOKEN = 64
_COLDEST = 1e-6
"""Sampling below this temperature is greedy search, until the logits overflow."""


def generate(
    name: ModelName,
    prompt: Prompt = None,
    prompt_file: PromptFile = None,
    max_new_tokens: MaxNewTokens = 128,
    temperature: Annotated[float, typer.Option(help="0 picks the likeliest token; above 0 samples.")] = 0.0,
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's message.")] = False,
    device: DeviceName = None,
    dtype: DTypeName = None,
    as_json: AsJson = False,
) -> None:
    """Continue a prompt, printing the text as it comes."""
    if not 0 <= temperature < math.inf:
        raise typer.BadParameter("--temperature must be 0 or more")
    text = read_prompt(prompt, prompt_file)

    import torch
    from transformers import TextStreamer

    from twinyoke.models.evaluate.running import not_finite
    from twinyoke.models.families import family_of
    from twinyoke.models.integration import plan_of
    from twinyoke.models.loading import choose_hardware, open_description, open_model

    config, tokenizer = open_description(name)
    if not family_of(config).causal:
        raise ValueError(f"{name} is an encoder, which generates no text")
    hardware = choose_hardware(device, dtype, config)
    limit = config.max_position_embeddings
    tokens = _encode(tokenizer, text, chat, limit)
    if len(tokens) + max_new_tokens > limit:
        max_new_tokens = limit - len(tokens)
        note(f"The model's limit of {limit} tokens leaves room for {max_new_tokens} new ones.")
    model: Any = open_model(name, *hardware)
    plan = plan_of(model)
    if plan is None:
        note(f"{name} is not a converted model, so it runs with its stock attention.")
    elif plan.conversion and len(tokens) > plan.conversion.context:
        effect = "its windows widen from there on" if plan.grows_after else "it may lose more here"
        note(f"The plan was checked at {plan.conversion.context} tokens, fewer than the prompt's: {effect}.")

    def refuse_overflow(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not scores.max().isfinite():
            raise not_finite("output", model.dtype)
        return scores

    start = time.perf_counter()
    output = model.generate(
        torch.tensor([tokens], device=model.device),
        attention_mask=torch.ones(1, len(tokens), dtype=torch.long, device=model.device),
        max_new_tokens=max_new_tokens,
        logits_processor=[refuse_overflow],
        pad_token_id=tokenizer.eos_token_id,
        streamer=None if as_json else TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        **(
            {"do_sample": True, "temperature": temperature}
            if temperature > _COLDEST
            else {"do_sample": False}
        ),
    )
    seconds = time.perf_counter() - start
    new, dtype = output[0, len(tokens) :], str(model.dtype).removeprefix("torch.")
    if as_json:
        report = {
            "model": name,
            "text": tokenizer.decode(new, skip_special_tokens=True),
            "prompt_tokens": len(tokens),
            "new_tokens": len(new),
            "seconds": seconds,
            "device": str(model.device),
            "dtype": dtype,
        }
        print(json.dumps(report))
    note(f"{len(tokens)} prompt tokens and {len(new)} new ones in {seconds:.1f} s ({model.device}, {dtype})")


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
