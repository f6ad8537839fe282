"""`twinyoke chat`"""

import functools
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from twinyoke.io.text import read_text

from ..display import note, print_json
from ..inputs import AsJson, DeviceName, DTypeName, MaxNewTokens, ModelName, option
from .serve import CacheMemory, Lossless, bytes_in


def _questions() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        line.encode()  # Raises for input that was not UTF-8.
        if line.strip():
            yield line.strip()


def chat(
    name: ModelName,
    document: Annotated[Path | None, option("FILE", "A text to ask about. It is read once.")] = None,
    max_new_tokens: MaxNewTokens = 1024,
    temperature: Annotated[float, typer.Option(help="0 picks the likeliest token; above 0 samples.")] = 0.0,
    seed: Annotated[int | None, option("N", "Makes sampling repeatable.", "random", min=0)] = None,
    lossless: Lossless = False,
    cache_memory: CacheMemory = "2GiB",
    device: DeviceName = None,
    dtype: DTypeName = None,
    as_json: AsJson = False,
) -> None:
    """Chat with a model. Each line is a message, and the end of the input, or Ctrl-D, ends it."""
    if not 0 <= temperature < math.inf:
        raise typer.BadParameter("--temperature must be 0 or more")
    memory, text = bytes_in(cache_memory), read_text(document) if document else ""
    if document and not text.strip():
        raise ValueError(f"{document} is empty")

    from twinyoke.models.generation import Sampling
    from twinyoke.models.loading import open_stored
    from twinyoke.serve.chatting import Conversation
    from twinyoke.serve.errors import Refusal
    from twinyoke.serve.opening import LanguageModel, planned_model

    stored = open_stored(name, device, dtype)
    if stored.task or not stored.processor.chat_template:
        raise ValueError(f"{name} is not a language model with a chat template")
    model = LanguageModel.of(planned_model(stored, lossless), stored.processor, memory)
    conversation, turns = Conversation(model, text, Sampling(temperature, seed=seed), max_new_tokens), []
    note(f"{name}: {model.scheduler.prefixes.steps.numbers}")
    for question in _questions():
        try:
            turn = conversation.ask(
                question, (lambda _: None) if as_json else functools.partial(print, end="", flush=True)
            )
        except Refusal as refusal:
            if not sys.stdin.isatty():
                raise
            note(f"That cannot be answered: {refusal}")
            continue
        turns.append(turn._asdict())
        if not as_json:
            print(flush=True)
        remarks = [
            f"{turn.prompt_tokens} prompt tokens, {turn.cached_tokens} of them cached, "
            f"in {turn.first_token_seconds:.2f} s"
        ]
        remarks += [
            f"{turn.new_tokens} new ones"
            + (f" at {turn.tokens_per_second:.1f} tokens/s" if turn.tokens_per_second else "")
        ]
        remarks += ["the answer was cut at its limit"] * (turn.finish_reason == "length")
        remarks += [f"the oldest {turn.forgotten} exchanges no longer fit"] * bool(turn.forgotten)
        note("; ".join(remarks))
    if as_json:
        print_json({"model": name, "turns": turns})
