"""`twinyoke generate`"""

import functools
import math
from typing import Annotated

import typer

from ..display import note, print_json
from ..inputs import (
    AsJson,
    DeviceName,
    DTypeName,
    MaxNewTokens,
    ModelName,
    Prompt,
    PromptFile,
    option,
    read_prompt,
)


def generate(
    name: ModelName,
    prompt: Prompt = None,
    prompt_file: PromptFile = None,
    max_new_tokens: MaxNewTokens = 128,
    temperature: Annotated[float, typer.Option(help="0 picks the likeliest token; above 0 samples.")] = 0.0,
    top_k: Annotated[int, option("N", "Sample from the N likeliest tokens; 0 for all.", min=0)] = 0,
    top_p: Annotated[
        float, option("P", "Sample from the likeliest tokens that together have this probability.")
    ] = 1.0,
    min_p: Annotated[
        float, option("P", "Leave out tokens below this share of the likeliest's probability.")
    ] = 0.0,
    repetition_penalty: Annotated[
        float, option("X", "Above 1, tokens that have occurred are less likely.")
    ] = 1.0,
    seed: Annotated[
        int | None, option("N", "Makes sampling repeatable.", "random", min=0, max=2**63 - 1)
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's message.")] = False,
    device: DeviceName = None,
    dtype: DTypeName = None,
    as_json: AsJson = False,
) -> None:
    """Continue a prompt, printing the text as it comes."""
    if not 0 <= temperature < math.inf:
        raise typer.BadParameter("--temperature must be 0 or more")
    if not (0 < top_p <= 1 and 0 <= min_p <= 1):
        raise typer.BadParameter("--top-p must be above 0 and at most 1, and --min-p from 0 to 1")
    if not 0.01 <= repetition_penalty <= 100:
        raise typer.BadParameter("--repetition-penalty must be from 0.01 to 100")
    if temperature == 0 and (top_k, top_p, min_p) != (0, 1, 0):
        raise typer.BadParameter(
            "--top-k, --top-p and --min-p are for sampling: give a --temperature above 0"
        )
    text = read_prompt(prompt, prompt_file)

    from twinyoke.models import generation
    from twinyoke.models.families import family_of
    from twinyoke.models.loading import open_stored
    from twinyoke.models.tasks.finding import DESCRIPTIONS

    stored = open_stored(name, device, dtype)
    if stored.task and family_of(stored.config).causal:
        raise ValueError(f"{name} is {DESCRIPTIONS[stored.task]}, which generates no text")
    result = generation.generate(
        stored,
        text,
        (lambda _: None) if as_json else functools.partial(print, end="", flush=True),
        note,
        chat=chat,
        max_new_tokens=max_new_tokens,
        sampling=generation.Sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed),
    )
    if as_json:
        print_json(result)
    else:
        print()
    tokens = f"{result.prompt_tokens} prompt tokens and {result.new_tokens} new ones"
    note(f"{tokens} in {result.seconds:.1f} s ({result.device}; {result.numbers})")
