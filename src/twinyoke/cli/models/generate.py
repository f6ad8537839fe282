"""`twinyoke generate`"""

import math
from typing import Annotated

import typer

from ..display import note, print_json
from ..inputs import AsJson, DeviceName, DTypeName, MaxNewTokens, ModelName, Prompt, PromptFile, read_prompt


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

    from twinyoke.models import generation
    from twinyoke.models.loading import open_stored

    stored = open_stored(name, device, dtype)
    result = generation.generate(
        stored,
        text,
        note,
        chat=chat,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        stream=not as_json,
    )
    if as_json:
        print_json(result)
    tokens = f"{result.prompt_tokens} prompt tokens and {result.new_tokens} new ones"
    note(f"{tokens} in {result.seconds:.1f} s ({result.device}; {result.numbers})")
