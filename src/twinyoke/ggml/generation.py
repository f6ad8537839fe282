"""Greedy decoding with a GGUF model, timed pass by pass."""

import codecs
import math
from collections.abc import Callable
from typing import NamedTuple

from twinyoke.timing import stopwatch

from .model import Model


class ForwardPass(NamedTuple):
    tokens: int
    seconds: float
    device_ops: int


def generate(
    model: Model,
    prompt: str,
    max_new_tokens: int,
    write: Callable[[str], object],
    note: Callable[[str], None],
) -> list[ForwardPass]:
    """`write` gets the text as it comes. The first pass is the prompt's, and each pass makes one token."""
    tokens, runner, passes = model.encode(prompt), model.runner, []
    assert runner
    if not 0 < len(tokens) < model.limit:
        raise ValueError(f"the prompt has {len(tokens)} tokens, and this model takes 1 to {model.limit - 1}")
    if len(tokens) + max_new_tokens > model.limit:
        max_new_tokens = model.limit - len(tokens)
        note(f"The model's limit of {model.limit} tokens leaves room for {max_new_tokens} new ones.")
    decoder = codecs.getincrementaldecoder("utf-8")("replace")  # A token may end inside a character.
    with model.context(len(tokens) + max_new_tokens) as context:
        for _ in range(max_new_tokens):
            runner.ran, elapsed = set(), stopwatch()
            logits = context.feed(tokens)[0]
            passes.append(ForwardPass(len(tokens), elapsed(), len(runner.ran)))
            if not math.isfinite(logits.max()):
                raise ValueError("the logits are not finite: `twinyoke ggml diff` finds where that starts")
            tokens = [int(logits.argmax())]
            if model.is_end(tokens[0]):
                break
            write(decoder.decode(model.piece(tokens[0])))
    write(decoder.decode(b"", final=True))
    return passes
