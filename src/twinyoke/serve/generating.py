"""/v1/chat/completions and /v1/completions."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse

from twinyoke.models.detokenizing import Detokenizer
from twinyoke.models.generation import Sampling
from twinyoke.timing import stopwatch

from . import schemas
from .answers import Answer, Piece
from .choices import ChatChoice, Json, TextChoice
from .errors import Refusal, failure, too_long
from .guard import body_of, disconnected
from .metrics import Metrics
from .opening import LanguageModel
from .sampling import Adjustments, Sampler
from .scheduling import Job
from .tools import MessageParser, template_for

_COMPLETION_TOKENS = 16
"""OpenAI's default for /v1/completions."""
_CLIENT_LEFT = 499


class Generator:
    def __init__(self, model: LanguageModel, name: str, metrics: Metrics) -> None:
        self._model, self._name, self._metrics = model, name, metrics

    async def chat(self, request: Request) -> Response:
        body = schemas.parsed(schemas.Chat, await body_of(request), self._name)
        self._model.scheduler.check_room(body.n)
        return await self._respond(request, body, *await run_in_threadpool(self._chat_choices, body))

    async def complete(self, request: Request) -> Response:
        body = schemas.parsed(schemas.Completion, await body_of(request), self._name)
        self._model.scheduler.check_room(body.n)
        return await self._respond(request, body, *await run_in_threadpool(self._text_choices, body))

    def _chat_choices(self, body: schemas.Chat) -> tuple[list[Answer], Sequence[TextChoice]]:
        model, tokenizer = self._model, self._model.tokenizer
        if body.top_logprobs and not body.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true", param="top_logprobs")
        tools = [x.model_dump(exclude_none=True) for x in body.tools if body.tool_choice == "auto"]
        variables, source = (
            body.chat_template_kwargs.model_dump(exclude_none=True),
            str(tokenizer.chat_template),
        )
        needs = [*variables, *["tool_calls"] * any(message.tool_calls for message in body.messages)]
        if unknown := [name for name in needs if name not in source]:
            raise Refusal(f"this model's chat template has no {unknown[0]}", param=unknown[0])
        prompt = model.prompter.of_chat(
            [x.for_template() for x in body.messages], tools=tools or None, **variables
        )
        template, several = template_for(tokenizer, model.config, bool(tools)), body.parallel_tool_calls
        parsers = [
            template and MessageParser(template, tokenizer, prompt, tools, several) for _ in range(body.n)
        ]
        most, top = (
            body.max_completion_tokens or body.max_tokens,
            body.top_logprobs if body.logprobs else None,
        )
        answers = [
            self._answer(body, n, prompt, most, Detokenizer(tokenizer, [], bool(x)), top)
            for n, x in enumerate(parsers)
        ]
        return answers, [ChatChoice(n, tokenizer, body.logprobs, parser) for n, parser in enumerate(parsers)]

    def _text_choices(self, body: schemas.Completion) -> tuple[list[Answer], Sequence[TextChoice]]:
        prompter, tokenizer = self._model.prompter, self._model.tokenizer
        is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
        given: Any = [body.prompt] if is_one else body.prompt
        if len(given) * body.n > schemas.MOST_CHOICES:
            raise Refusal(f"a request may ask for at most {schemas.MOST_CHOICES} choices", param="n")
        answers = []
        for item in given:
            prompt = prompter.of_text(item) if isinstance(item, str) else prompter.checked(item, "prompt")
            most = body.max_tokens or min(_COMPLETION_TOKENS, self._model.limit - len(prompt))
            answers += [
                self._answer(body, n, prompt, most, Detokenizer(tokenizer, prompt), body.logprobs)
                for n in range(body.n)
            ]
        return answers, [TextChoice(n, tokenizer, body.logprobs is not None) for n in range(len(answers))]

    def _answer(
        self, body: schemas.Generating, number: int, prompt: list[int], most: int | None,
        detokenizer: Detokenizer, top_logprobs: int | None,
    ) -> Answer:  # fmt: skip
        model = self._model
        if most and len(prompt) + most > model.limit:
            raise too_long(
                f"the prompt's {len(prompt)} tokens and {most} new ones are asked for",
                model.limit,
                "max_tokens",
            )
        if max(body.logit_bias, default=0) >= model.config.vocab_size:
            raise Refusal(f"the model has only {model.config.vocab_size} tokens", param="logit_bias")
        seed = None if body.seed is None else body.seed + number
        sampling = Sampling(
            body.temperature, max(0, body.top_k), body.top_p, body.min_p, body.repetition_penalty, seed
        )
        sampler = Sampler(
            sampling, Adjustments(body.presence_penalty, body.frequency_penalty, body.logit_bias)
        )
        ends, stops = (
            () if body.ignore_eos else model.end_tokens,
            [x for x in ([body.stop] if isinstance(body.stop, str) else body.stop) if x],
        )
        return Answer(
            prompt, most or model.limit - len(prompt), sampler, detokenizer, ends, stops, top_logprobs
        )

    async def _respond(
        self, request: Request, body: schemas.Generating, answers: list[Answer], choices: Sequence[TextChoice]
    ) -> Response:
        prefix, kind, chunk_kind = choices[0].kinds
        head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": self._name}
        run = _Run(self._model, self._metrics, request, answers, body)
        if not body.stream:
            pieces = dict([event async for event in run.events()])

            def whole() -> Response:
                found = [choice.whole(pieces[number]) for number, choice in enumerate(choices)]
                return JSONResponse(head | {"object": kind, "choices": found, "usage": run.usage()})

            return await run_in_threadpool(whole)  # With log probabilities it can take seconds.

        def event(fields: Json) -> str:
            return f"data: {json.dumps(fields)}\n\n"

        async def stream() -> AsyncIterator[str]:
            try:
                async with aclosing(run.events()) as events:
                    async for number, pieces in events:
                        yield event(
                            head | {"object": chunk_kind, "choices": [choices[number].chunk(pieces[0])]}
                        )
                if body.stream_options.include_usage:
                    yield event(head | {"object": chunk_kind, "choices": [], "usage": run.usage()})
            except Exception as error:
                yield event((error if isinstance(error, Refusal) else failure(error)).body())
            yield "data: [DONE]\n\n"

        return StreamingResponse(
            stream(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )


class _Run:
    """One request's jobs, from the event loop's side. They are cancelled when the client leaves."""

    def __init__(
        self,
        model: LanguageModel,
        metrics: Metrics,
        request: Request,
        answers: list[Answer],
        body: schemas.Generating,
    ) -> None:
        self._metrics, self._each, self._loop = metrics, body.n, asyncio.get_running_loop()
        self._queue: asyncio.Queue[tuple[int, list[Piece]] | Refusal] = asyncio.Queue()
        self._jobs = [
            Job(answer, self._emitter(number, answer, body.stream)) for number, answer in enumerate(answers)
        ]
        model.scheduler.submit(*self._jobs)
        self._watcher = asyncio.create_task(self._watch(request))

    def _emitter(self, number: int, answer: Answer, streams: bool) -> Any:
        """Waking the event loop takes a core from the kernels, so a whole answer is sent only at its end."""
        loop, queue, first_token, elapsed, pieces = (
            self._loop,
            self._queue,
            self._metrics.first_token,
            stopwatch(),
            [],
        )

        def emit(event: Piece | Refusal) -> None:
            if isinstance(event, Refusal):
                loop.call_soon_threadsafe(queue.put_nowait, event)
                return
            if answer.new_tokens == 1:
                first_token.observe(elapsed())
            pieces.append(event)
            if streams or event.finish_reason:
                loop.call_soon_threadsafe(queue.put_nowait, (number, pieces.copy()))
                pieces.clear()

        return emit

    def _cancel(self) -> None:
        for job in self._jobs:
            job.is_cancelled = True

    async def _watch(self, request: Request) -> None:
        await disconnected(request)
        self._cancel()
        self._queue.put_nowait(Refusal("the client has left", _CLIENT_LEFT))

    async def events(self) -> AsyncGenerator[tuple[int, list[Piece]]]:
        """A choice's number, and its new pieces."""
        left, has_failed = len(self._jobs), False
        try:
            while left:
                if isinstance(event := await self._queue.get(), Refusal):
                    has_failed = event.status != _CLIENT_LEFT
                    raise event
                left -= bool(event[1][-1].finish_reason)
                yield event
        finally:
            self._watcher.cancel()
            self._cancel()
            self._metrics.cancelled.inc(bool(left) and not has_failed)
            usage = self.usage()
            self._metrics.tokens.labels("prompt").inc(usage["prompt_tokens"])
            self._metrics.tokens.labels("cached").inc(usage["prompt_tokens_details"]["cached_tokens"])
            self._metrics.tokens.labels("generated").inc(usage["completion_tokens"])

    def usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = self._jobs[:: self._each]
        prompt, new = (
            sum(len(job.answer.prompt) for job in firsts),
            sum(job.answer.new_tokens for job in self._jobs),
        )
        details = {"cached_tokens": sum(job.cached_tokens or 0 for job in firsts)}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": details,
        }
