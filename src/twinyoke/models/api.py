"""`convert` and `apply`, for a transformers model or a model of sentence-transformers around one."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from twinyoke.headplan.kinds import Head
from twinyoke.io.documents import Document, chat_of
from twinyoke.io.questions import question_of
from twinyoke.runtime import recording

from . import integration, pipeline
from .data import Data
from .evaluate.examples import Example
from .evaluate.running import evaluating
from .families import family_of, layers_of
from .integration import Model
from .pipeline import Options
from .progress import Progress
from .tasks.finding import DESCRIPTIONS, make_task, task_for, uses_modules
from .tasks.sentence_models import kind_of, transformer_in
from .tasks.task import Task
from .wrappers import unwrapped


def apply(model: Model, heads: Head | Sequence[Head] | Sequence[Sequence[Head]]) -> Model:
    """Make `model` attend with `heads`, in place, and return it. Any earlier plan is replaced.

    `heads` is one kind for every head, a list with one kind for each head of a layer, or one such list
    for each layer. In a layer that is local by design, `Full()` means that layer's own window.
    """
    integration.apply(transformer_in(model), heads)
    return model


@contextlib.contextmanager
def _host_as_default_device() -> Iterator[None]:
    """The search's samples and tables are made with no device, and belong on the host."""
    # A device context intercepts every torch call, so none is entered unless it is needed.
    with contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield


@_host_as_default_device()
def convert(
    model: Model,
    tokenizer: Any = None,
    text: str | Sequence[Example | Sequence[Mapping[str, Any]]] | None = None,
    *,
    context: int | None = None,
    max_kl: float | None = None,
    max_loss: float | None = None,
    max_work: float | None = None,
    min_cosine: float | None = None,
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

    An embedder, a reranker, a tagger or a model with any other head takes such a list too, or one string of
    running text, by default Python's help text. It may be a `SentenceTransformer` or a `CrossEncoder`, which
    needs no `tokenizer`. Embeddings keep a mean cosine of `min_cosine` to the original's (by default 0.995),
    and at most `max_loss` percent change of an embedder's nearest neighbours (10), of a reranker's ordered
    pairs (2), or of a tagger's tags (2). Under any other head, hidden states keep `min_cosine` (0.999).

    On a CPU in float32, a text model's plan also chooses number formats, unless it has `max_work` or
    `distill`. With `lossless`, heads and numbers stay exact. Nothing needs checking then, so only `model` is
    used.

    Quality is checked on data that scoring did not use. No weight changes, and after an error the model
    is as it was.
    """
    inner, kind = unwrapped(transformer_in(model)), kind_of(model)
    layers_of(inner)  # Refuses a model that is not supported.
    config = inner.config
    task = task_for(config, type(inner).__name__, inner.get_output_embeddings() is not None, kind)
    options = Options(context, max_kl, max_loss, max_work, distill, rank, checkpoint, lossless, min_cosine)
    pipeline.check_options(config, task, options)
    if kind and isinstance(tokenizer, str | Sequence):
        raise TypeError(f"a {kind} has its own tokenizer: pass the data as text=...")
    if kind and tokenizer is None:
        tokenizer = model.processor
    if lossless:
        job = None
    elif tokenizer is None or (text is None and not (task and _takes_running_text(task, config))):
        raise TypeError("convert needs a tokenizer and data like your inputs, unless lossless=True")
    elif task is None:
        job = pipeline.language_job(
            config, tokenizer, _language_data(text, questions), options, reports=False
        )
    elif questions:
        raise ValueError(f"questions are for language models, and this is {DESCRIPTIONS[task]}")
    else:
        made = make_task(task, config, tokenizer, context, model if uses_modules(task, kind) else None)
        job = pipeline.task_job(made, _task_data(task, config, text), options)
    with evaluating(model) if kind and job else contextlib.nullcontext():  # Its other modules too.
        pipeline.run(inner, job, Progress())
    return model


def _takes_running_text(task: type[Task], config: Any) -> bool:
    return task.takes_running_text and family_of(config).takes == "text"


def _task_data(task: type[Task], config: Any, text: Any) -> Data:
    if text is None:
        recording.note("no text was given, so the plan is checked on Python's help text", logging.WARNING)
        return Data().with_bundled_text()
    if not isinstance(text, str):
        return Data(examples=text)
    if not _takes_running_text(task, config):
        raise TypeError(f"the data of {DESCRIPTIONS[task]} must be a list of examples, not one string")
    return Data([[text]])


def _language_data(text: Any, questions: Sequence[Mapping[str, Any]]) -> Data:
    if not isinstance(text, Sequence) or isinstance(text, bytes):
        raise TypeError(f"text must be a string, or a list of strings and chats, not {type(text).__name__}")
    documents: list[Document] = [
        item if isinstance(item, str) else chat_of(item, f"text[{number}]")
        for number, item in enumerate([text] if isinstance(text, str) else text)
    ]
    return Data([documents], [question_of(record, f"questions[{i}]") for i, record in enumerate(questions)])
