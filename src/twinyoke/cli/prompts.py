"""The options of the commands that continue a prompt."""

from pathlib import Path
from typing import Annotated

import typer

from twinyoke.io.text import read_text

Prompt = Annotated[str | None, typer.Option(metavar="TEXT", help="The text to continue.")]
PromptFile = Annotated[Path | None, typer.Option(metavar="FILE", help="A text file that holds the prompt.")]
MaxNewTokens = Annotated[int, typer.Option(metavar="N", min=1, help="The most tokens to generate.")]


def read_prompt(prompt: str | None, file: Path | None) -> str:
    if (prompt is None) == (file is None):
        raise typer.BadParameter("give exactly one of --prompt and --prompt-file")
    if not (text := read_text(file) if file else prompt):
        raise ValueError("the prompt is empty")
    return text
