"""`convert`, for language models and for classifiers."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from twinyoke.io.documents import Document, chat_of
from twinyoke.io.questions import question_of

from . import pipeline
from .evaluate.examples import Example
from .families import check_predicts_tokens, family_of, unwrapped
from .integration import Model
from .pipeline import Data, Options
from .progress import Progress


def convert(
    model: Model,
    tokenizer: Any = None,
    text: str | Sequence[Example | Sequence[Mapping[str, Any]]] | None = None,
    *,
    context: int | None = None,
    max_kl: float | None = None,
    max_loss: float | None = None,
    max_work: float | None = None,
    questions: Sequence[Mapping[str, Any]] = (),
    lossless: bool = False,
    distill: float | None = None,
    rank: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Model:
    """Give `model` the fastest plan found that keeps its quality, in place, and return it.

    For a language model, `text` is a string, or a list of strings and of chats (lists of messages), with at
    least twice `context` tokens in all. On inputs of that length, the mean KL divergence from the original's
    predictions is at most `max_kl` nats (by default 0.01): on the later half of the text, on the answers of
    each kind of probe, and on those of `questions`, each a dict of a context, a question and an answer.
    With `max_loss`, the text is instead held to a rise in perplexity of that many percent. With `max_work`
    alone, it gets the closest plan found within that percentage of the attention scores.
    `distill` is the minutes to train learned features for, and adapters of `rank` if that is above 0.
    The file `checkpoint` keeps that work, and a later call resumes from it.

    For a classifier, `text` lists at least 20 texts or pairs of them, which are cut to `context` tokens; or
    images or their paths, and then `tokenizer` is the image processor. At most `max_loss` percent of the
    predictions change (by default 1).

    On a CPU in float32, a language model's plan also chooses number formats, unless it has `max_work` or
    `distill`. With `lossless`, heads and numbers stay exact. Nothing needs checking then, so only `model` is
    used.

    Quality is checked on data that scoring did not use. No weight changes, and after an error the model
    is as it was.
    """
    inner = unwrapped(model)
    check_predicts_tokens(inner)
    options = Options(context, max_kl, max_loss, max_work, distill, rank, checkpoint, lossless)
    pipeline.check_options(inner.config, options)
    data = Data() if lossless else _data_of(inner.config, tokenizer, text, questions)
    job = pipeline.prepare(inner.config, type(inner).__name__, tokenizer, data, options, reports=False)
    pipeline.run(inner, job, Progress())
    return model


def _data_of(config: Any, tokenizer: Any, text: Any, questions: Sequence[Mapping[str, Any]]) -> Data:
    if tokenizer is None or text is None:
        raise TypeError("convert needs a tokenizer and data like your inputs, unless lossless=True")
    if not family_of(config).causal:
        if isinstance(text, str):
            raise TypeError("a classifier's data must be a list of examples, not one string")
        if questions:
            raise ValueError("questions are for language models, not encoders")
        return Data(examples=text)
    if not isinstance(text, Sequence) or isinstance(text, bytes):
        raise TypeError(f"text must be a string, or a list of strings and chats, not {type(text).__name__}")
    documents: list[Document] = [
        item if isinstance(item, str) else chat_of(item, f"text[{number}]")
        for number, item in enumerate([text] if isinstance(text, str) else text)
    ]
    return Data([documents], [question_of(record, f"questions[{i}]") for i, record in enumerate(questions)])
