"""/v1/embeddings and /v1/rerank."""

import asyncio
import base64
import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from torch import Tensor

from twinyoke.models.engine.dispatch import numbers_that_ran
from twinyoke.models.evaluate.examples import Example
from twinyoke.models.loading import StoredModel
from twinyoke.models.tasks import sentence_models
from twinyoke.models.tasks.embedder import Embedder
from twinyoke.models.tasks.finding import DESCRIPTIONS, make_task
from twinyoke.models.tasks.reranker import Reranker
from twinyoke.models.tasks.task import MAIN, QUERIES, ExampleSet, Portion

from . import schemas
from .errors import Refusal, queue_is_full, too_long
from .guard import MOST_BODY_BYTES, body_of
from .metrics import Metrics
from .scheduling import MOST_QUEUED

Result = TypeVar("Result")


def check_servable(stored: StoredModel) -> None:
    if stored.task not in (None, Embedder, Reranker):
        raise ValueError(
            f"{stored.name} is {DESCRIPTIONS[stored.task]}: "
            "only language models, embedders and rerankers are served"
        )
    if stored.task is Embedder and not stored.kind:
        raise ValueError(
            f"{stored.name} does not say how its tokens are pooled: save it with sentence-transformers first"
        )


class EncoderService:
    """One thread runs the model, a batch at a time, so requests take turns and one that is left stops."""

    def __init__(self, stored: StoredModel, model: Any, name: str, metrics: Metrics) -> None:
        assert stored.task
        whole = stored.kind and sentence_models.open_around(model, stored.files, stored.kind)
        self._task = make_task(stored.task, stored.config, stored.processor, None, whole)
        self._model, self._name, self._metrics = model, name, metrics
        self._worker, self._requests, self._is_stopping = ThreadPoolExecutor(1), 0, False
        self.embeds, self.limit = stored.task is Embedder, self._task.feeder.most_tokens
        trial = ExampleSet({MAIN: ["a" if self.embeds else ("a", "b")]})
        self._size = self._compute(trial, Portion(MAIN, [0], 0)).shape[1]
        self.numbers = numbers_that_ran(model)

    def stop(self) -> None:
        self._is_stopping = True

    @torch.no_grad()
    def _compute(self, examples: ExampleSet, portion: Portion) -> Tensor:
        feeder, batch = self._task.feeder, self._task.batch(examples, portion)
        rows = (
            feeder.embeddings(self._model, batch)[:, 0] if self.embeds else feeder.logits(self._model, batch)
        )
        if not rows.isfinite().all():
            raise Refusal("the model's output is not finite", 500)
        return rows.cpu()

    def _check_lengths(self, examples: Sequence[Example], part: str, param: str) -> None:
        feeder = dataclasses.replace(self._task.feeder, limit=self.limit + 1)
        for number, example in enumerate(examples):
            if feeder.batch([example], part == QUERIES)["input_ids"].shape[1] > self.limit:
                raise too_long(f"{param}.{number} is too long, unless truncate is true", self.limit, param)

    async def _on_worker(self, request: Request, call: Callable[[], Result]) -> Result:
        if self._is_stopping:
            raise Refusal("the server is shutting down", 503)
        if await request.is_disconnected():
            self._metrics.cancelled.inc()
            raise Refusal("the client has left", 499)
        return await asyncio.wrap_future(self._worker.submit(call))

    async def _run(
        self, request: Request, items: Sequence[Example], part: str, truncates: bool, param: str
    ) -> tuple[Tensor, dict[str, int]]:
        """A row for each item, and the usage."""
        if self._requests >= MOST_QUEUED:
            raise queue_is_full(MOST_QUEUED)
        self._requests += 1
        try:
            examples, rows = ExampleSet({part: items}), torch.empty(len(items), self._size)
            if not truncates:
                await self._on_worker(request, lambda: self._check_lengths(items, part, param))
            portions = await self._on_worker(request, lambda: list(self._task.portions(examples)))
            for portion in portions:
                rows[portion.numbers] = await self._on_worker(
                    request, functools.partial(self._compute, examples, portion)
                )
        finally:
            self._requests -= 1
        self._metrics.tokens.labels("prompt").inc(tokens := sum(portion.tokens for portion in portions))
        return rows, {"prompt_tokens": tokens, "total_tokens": tokens}

    async def embed(self, request: Request) -> Response:
        body = schemas.parsed(schemas.Embedding, await body_of(request), self._name)
        if body.dimensions not in (None, self._size):
            raise Refusal(f"this model's embeddings have {self._size} dimensions", param="dimensions")
        texts, part = (
            [body.input] if isinstance(body.input, str) else body.input,
            QUERIES if body.input_type == "query" else MAIN,
        )
        rows, usage = await self._run(request, texts, part, body.truncate, "input")
        data = []
        for number, row in enumerate(rows.numpy().astype("<f4")):
            embedding = row.tolist() if body.encoding_format == "float" else base64.b64encode(row).decode()
            data.append({"object": "embedding", "index": number, "embedding": embedding})
        return JSONResponse({"object": "list", "model": self._name, "data": data, "usage": usage})

    async def rerank(self, request: Request) -> Response:
        body = schemas.parsed(schemas.Rerank, await body_of(request), self._name)
        if len(body.query) * len(body.documents) > MOST_BODY_BYTES:
            raise Refusal("the query is too long to repeat for so many documents", 413, "query")
        pairs = [(body.query, document) for document in body.documents]
        rows, usage = await self._run(request, pairs, MAIN, body.truncate, "documents")
        results = [
            {"index": number, "relevance_score": float(rows[number, 0].double().sigmoid())}
            | ({"document": {"text": body.documents[number]}} if body.return_documents else {})
            for number in rows[:, 0].argsort(descending=True, stable=True)[: body.top_n].tolist()
        ]
        return JSONResponse({"model": self._name, "results": results, "usage": usage})
