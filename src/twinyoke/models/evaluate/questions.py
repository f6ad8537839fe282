"""The user's own questions, as samples. Those on one context share a sample, each as a branch of it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from twinyoke.io.documents import Chat
from twinyoke.io.questions import Question

from .corpus import render_chat
from .sample import Answer, Sample, common_prefix, encode, opening_tokens

QUESTIONS = "your questions"
"""Their name among the probes."""
_MOST_CHARACTERS_PER_TOKEN = 64


def question_samples(tokenizer: Any, questions: Sequence[Question], limit: int) -> list[Sample]:
    """`limit` is the most tokens that the model takes."""
    by_context: dict[str, list[Question]] = {}
    for question in questions:
        by_context.setdefault(question.context, []).append(question)
    return [_sample([_encoded(tokenizer, one, limit) for one in group]) for group in by_context.values()]


def _encoded(tokenizer: Any, question: Question, limit: int) -> tuple[list[int], int]:
    """All its tokens, and how many come before the answer."""
    too_long = f"{question.origin} is longer than this model's limit of {limit} tokens"
    if len(question.context + question.question + question.answer) > limit * _MOST_CHARACTERS_PER_TOKEN:
        raise ValueError(too_long)
    if is_chat := bool(tokenizer.chat_template):
        message = {"role": "user", "content": f"{question.context}\n\n{question.question}"}
        prompt = render_chat(tokenizer, Chat([message], question.origin), add_generation_prompt=True)
    else:
        prompt = f"{question.context}\n\nQuestion: {question.question}\nAnswer:"
    opening = [] if is_chat else opening_tokens(tokenizer)
    answer = question.answer.strip() if is_chat else f" {question.answer.strip()}"
    texts = (prompt, prompt + answer)
    asked, whole = (opening + encode(tokenizer, text, is_rendered_chat=is_chat) for text in texts)
    if len(whole) > limit:
        raise ValueError(f"{too_long}: it has {len(whole)}")
    return whole, min(common_prefix(asked, whole), len(whole) - 1)


def _sample(questions: list[tuple[list[int], int]]) -> Sample:
    # Each branch keeps the last token of its prompt, whose output predicts the answer.
    prompts = (tokens[: length - 1] for tokens, length in questions)
    trunk = functools.reduce(lambda first, second: first[: common_prefix(first, second)], prompts)
    tokens, answers, branches = list(trunk), [], []
    for whole, length in questions:
        branches.append(start := len(tokens))
        tokens += whole[len(trunk) :]
        answers.append(Answer(QUESTIONS, slice(start + length - len(trunk), len(tokens))))
    return Sample(torch.tensor(tokens), torch.zeros(len(tokens), dtype=torch.bool), (*answers,), (*branches,))
