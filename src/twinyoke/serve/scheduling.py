"""Run many answers at once. A step has one token of each that is decoding, and a chunk of the next prompt.

When memory runs out, the kept prefixes go first. Then the newest answer waits again, and later resumes from
whatever is left of its cache, so the oldest always gets on.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch

from twinyoke.models.engine.base import CHUNK
from twinyoke.models.reuse.prefixes import Prefixes, Reader, shared_length
from twinyoke.models.reuse.steps import Feed

from .answers import Answer, Piece
from .errors import Refusal, failure, queue_is_full

MOST_RUNNING, MOST_QUEUED = 16, 64
_CHUNK_BESIDE_DECODING = CHUNK // 2
"""Tokens of prompts in a step, which delay every answer that is running."""
_BRIEF = CHUNK
"""A prompt with no more new tokens than this may pass a long one that is being read."""


@dataclass(eq=False)
class Job:
    answer: Answer
    emit: Callable[[Piece | Refusal], None]
    """It is called on the scheduler's thread. A piece with a finish reason, or a refusal, is the last."""
    is_cancelled: bool = False
    cached_tokens: int | None = None
    """Of the prompt. It is set when the job first runs."""
    reader: Reader | None = None
    borrowed: int = 0
    """Tokens whose pages it shared with a running job when it started."""

    @property
    def unread(self) -> int:
        return len(self.answer.tokens) - (self.reader.done if self.reader else 0)


class Scheduler:
    """`submit` and `stop` are for any thread. One thread calls `step`, or `run`."""

    def __init__(self, prefixes: Prefixes) -> None:
        self.prefixes = prefixes
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        """The oldest first."""
        self.used = 0
        """The bytes of all caches after the last step, for other threads to read."""
        self._changed, self._is_stopping = threading.Condition(), False
        self._is_full = False
        """Whether an answer had to give way for memory, and none has ended since."""

    def check_room(self, count: int) -> None:
        with self._changed:
            if self._is_stopping:
                raise Refusal("the server is shutting down", 503)
            if sum(not job.is_cancelled for job in self.waiting) + count > MOST_QUEUED:
                raise queue_is_full(MOST_QUEUED)

    def submit(self, *jobs: Job) -> None:
        with self._changed:
            self.check_room(len(jobs))
            self.waiting = deque(job for job in (*self.waiting, *jobs) if not job.is_cancelled)
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify()

    def run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_stopping or self.waiting or self.running)
                if self._is_stopping:
                    break
            try:
                self.step()
            except Exception as error:  # No single job is to blame, but none may wait for ever.
                for job in list(self.running):
                    self._fail(job, error)
            self.used = self.prefixes.steps.used
        for job in (*self.running, *self.waiting):
            job.emit(Refusal("the server is shutting down", 503))

    @torch.no_grad()
    def step(self) -> None:
        for job in [job for job in self.running if job.is_cancelled]:
            self._retire(job)
        self._admit()
        while (feeds := self._feeds()) and not self._has_room(feeds):
            feeds.clear()  # It refers to the cache that is to be freed.
            self._give_way()
        if self.prefixes.steps.takes_several and len(feeds) > 1:
            try:
                self._run(feeds)
                return
            except Exception:  # The caches are as they were. Alone, only the guilty one fails.
                pass
        for job, feed in feeds.items():
            try:
                self._run({job: feed})
            except Exception as error:
                self._fail(job, error)

    def _next(self) -> Job | None:
        """A prompt waits for the one before, which may leave it a prefix. Only a brief one passes a long
        one."""
        reading = [job.unread for job in self.running if job.unread > 1]
        with self._changed:
            self.waiting = deque(job for job in self.waiting if not job.is_cancelled)
            waiting = list(self.waiting)
        if len(self.running) >= MOST_RUNNING or (self._is_full and self.running):
            return None
        if len(reading) == 1 and reading[0] > _BRIEF:
            return next(
                (job for job in waiting if job.unread - self.prefixes.known(job.answer.tokens) <= _BRIEF),
                None,
            )
        return waiting[0] if waiting and not reading else None

    def _fits(self, job: Job) -> bool:
        """Beside those that run. Otherwise it would be read in part, give way, and be read again."""
        steps, tokens = self.prefixes.steps, job.answer.tokens
        shared = (shared_length(tokens, other.answer.tokens) for other in self.running if steps.takes_several)
        job.borrowed = max(shared, default=0)
        sizes = (steps.bytes_for(len(x.answer.tokens) - x.borrowed) for x in (*self.running, job))
        return not self.running or sum(sizes) <= self.prefixes.memory

    def _admit(self) -> None:
        if (job := self._next()) is None or not self._fits(job):
            return
        with self._changed:
            self.waiting = deque(other for other in self.waiting if other is not job)
        self.running.append(job)
        try:
            job.reader = self.prefixes.resume(job.answer.tokens)
        except Exception as error:
            self._fail(job, error)
            return
        if job.reader is None:
            self._give_way()
            return
        job.reader.tokens = job.answer.tokens
        job.cached_tokens = job.reader.done if job.cached_tokens is None else job.cached_tokens

    def _feeds(self) -> dict[Job, Feed]:
        reading = max(1, sum(job.unread > 1 for job in self.running))
        most = CHUNK if len(self.running) == 1 else _CHUNK_BESIDE_DECODING // reading
        return {job: job.reader.feed(most) for job in self.running if job.reader}

    def _has_room(self, feeds: dict[Job, Feed]) -> bool:
        return self.prefixes.make_room(sum(map(self.prefixes.steps.bytes_to_run, feeds.values())))

    def _give_way(self) -> None:
        job = self.running[-1]
        if len(self.running) == 1:
            self._fail(job, Refusal("the request does not fit in the cache's memory", 400))
            return
        self._retire(job)
        self._is_full = True
        with self._changed:
            self.waiting.appendleft(job)

    def _run(self, feeds: dict[Job, Feed]) -> None:
        """It raises only if the model does."""
        logits = iter(self.prefixes.steps.run(list(feeds.values())))
        for job, feed in feeds.items():
            assert job.reader
            found = next(logits) if feed.wants_logits else None
            try:
                self.prefixes.advance(job.reader, feed)
                if found is None:
                    continue
                piece = job.answer.add(found)
                if piece.finish_reason:
                    self._retire(job)
                elif job.answer.new_tokens == 1:
                    self.prefixes.keep(job.reader)
                job.emit(piece)
            except Exception as error:
                self._fail(job, error)

    def _retire(self, job: Job) -> None:
        if job.reader:
            self.prefixes.keep(job.reader, is_finished=True)
        self._drop(job)

    def _drop(self, job: Job) -> None:
        job.reader, self._is_full = None, False
        self.running = [other for other in self.running if other is not job]

    def _fail(self, job: Job, error: Exception) -> None:
        self._drop(job)
        job.emit(error if isinstance(error, Refusal) else failure(error))
