"""A conversation, whose earlier turns are never read again."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from twinyoke.models.detokenizing import Detokenizer
from twinyoke.models.generation import Sampling
from twinyoke.timing import stopwatch

from .answers import Answer, Piece
from .errors import Refusal
from .opening import LanguageModel
from .sampling import Adjustments, Sampler
from .scheduling import Job


class Turn(NamedTuple):
    text: str
    finish_reason: str
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int
    first_token_seconds: float
    tokens_per_second: float | None
    """After the first."""
    forgotten: int
    """The earlier exchanges that were dropped, to stay within the model's limit."""


class Conversation:
    def __init__(self, model: LanguageModel, document: str, sampling: Sampling, max_tokens: int) -> None:
        self._model, self._document, self._max_tokens = model, document, max_tokens
        self._sampler, self._history = Sampler(sampling, Adjustments()), list[str]()
        self._prompt(["?"])  # A document that is too long is refused before any question.

    def _prompt(self, texts: list[str]) -> list[int]:
        first = f"{self._document}\n\n{texts[0]}" if self._document else texts[0]
        turns = enumerate([first, *texts[1:]])
        return self._model.prompter.of_chat(
            [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in turns]
        )

    def _fitting(self, question: str) -> tuple[list[int], int]:
        """The prompt, and how many exchanges it leaves out so that an answer has room."""
        room = min(self._max_tokens, self._model.limit // 8)
        for dropped in range(len(self._history) // 2):
            with contextlib.suppress(Refusal):
                prompt = self._prompt([*self._history[2 * dropped :], question])
                if len(prompt) + room <= self._model.limit:
                    return prompt, dropped
        return self._prompt([question]), len(self._history) // 2

    def ask(self, question: str, write: Callable[[str], object]) -> Turn:
        model, (prompt, dropped), events = self._model, self._fitting(question), list[Piece | Refusal]()
        most = min(self._max_tokens, model.limit - len(prompt))
        answer = Answer(prompt, most, self._sampler, Detokenizer(model.tokenizer, []), model.end_tokens)
        model.scheduler.submit(job := Job(answer, events.append))
        elapsed, first, text, reason = stopwatch(), 0.0, "", None
        while reason is None:
            model.scheduler.step()
            if events:
                if isinstance(piece := events.pop(), Refusal):
                    raise piece
                first, text, reason = first or elapsed(), text + piece.text, piece.finish_reason
                write(piece.text)
        self._history = [*self._history[2 * dropped :], question, text]
        rate = (answer.new_tokens - 1) / (elapsed() - first) if answer.new_tokens > 1 else None
        return Turn(
            text, reason, len(prompt), job.cached_tokens or 0, answer.new_tokens, first, rate, dropped
        )
