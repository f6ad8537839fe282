"""A captured language model. It cuts each call into chunks, and runs each chunk in one launch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from twinyoke.kernels.cpu.codegen.code import round_up
from twinyoke.kernels.cpu.step.pages import PAGE, Token
from twinyoke.kernels.cpu.step.prefill import MAX_QUERIES
from twinyoke.kernels.cpu.step.spans import Span
from twinyoke.kernels.cpu.step.streams import Stream

from .base import CHUNK, BaseEngine
from .graph import IS_REAL, POSITIONS, TOKENS, View
from .jobs import DECODE_SPANS, PREFILL_SPANS, STREAMS, Extent, Workspace
from .lowering import lower
from .pages import CacheLayout, PagedCache
from .schedule import ChunkSize, Observer, Schedule
from .stages import TOKEN_PLACES, Stage

_MOST_DECODED = 8
"""Up to this many queries, the decode kernel for each is faster than a mostly empty tile."""
_KEPT_SCHEDULES = 24
_HIDDEN = "hidden"

Result: TypeAlias = Literal["logits", "hidden", "logits of hidden"]
"""Hidden states are the input of the output layer."""


class Part(NamedTuple):
    """One sequence's tokens in a chunk. No result is wanted for the first `unwanted`."""

    cache: PagedCache
    sequence: int
    tokens: NDArray[Any]
    positions: NDArray[Any]
    unwanted: int


class Engine(BaseEngine):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.layout = CacheLayout(self.layers, self.graph.states, self.target)
        self._stages: dict[Result, list[Stage]] = {}
        self._idle: list[_Runner] = []

    def _view(self, result: Result) -> View:
        return self.graph.head.x if result == "hidden" else self.graph.result

    def stages(self, result: Result) -> list[Stage]:
        if result not in self._stages:
            graph = self.graph
            given = {node.whole(): node.name for node in graph.inputs.values()}
            given = {graph.head.x: _HIDDEN} if result == "logits of hidden" else given
            stages = lower(graph.nodes, given, self._view(result), self.weights, self.layout, self.target)
            self._stages.setdefault(result, stages)
        return self._stages[result]

    @contextmanager
    def _runner(self) -> Iterator[_Runner]:
        try:
            runner = self._idle.pop()
        except IndexError:
            runner = _Runner(self.graph.head.x.size)
        try:
            yield runner
        finally:
            self._idle.append(runner)

    def run(
        self, tokens: NDArray[Any], positions: NDArray[Any], mask: NDArray[Any] | None, cache: PagedCache,
        result: Result = "logits", keep: int = 0, observe: Observer | None = None,
    ) -> torch.Tensor:  # fmt: skip
        """The result for the last `keep` tokens, or for all. The arrays are [batch, new tokens].

        After an error the cache is as it was.
        """
        batch, count = tokens.shape
        keep = min(keep or count, count)
        output = torch.empty(batch, keep, self._view(result).size, dtype=torch.float32, device="cpu")
        length = count if count <= CHUNK else round_up(-(-count // -(-count // CHUNK)), PAGE)
        together = CHUNK // count or 1  # Sequences share a chunk only if it holds them whole.
        before, rows = cache.fork() if length < count else None, output.numpy()
        try:
            with self._runner() as runner:
                for start in range(0, count, length):
                    part = slice(start, min(count, start + length))
                    cache.reserve(part.stop - start, None if mask is None else mask[:, part])
                    unwanted = min(max(start, count - keep), part.stop) - start
                    for first in range(0, batch, together):
                        sequences = range(first, min(batch, first + together))
                        size = runner.fill(
                            [Part(cache, n, tokens[n, part], positions[n, part], unwanted) for n in sequences]
                        )
                        into = rows[first:].reshape(-1, rows.shape[2])[max(0, start - (count - keep)) :]
                        runner.schedule(self, result, size).run(into, observe)
                    cache.advance(part.stop - start)
        except BaseException:
            vars(cache).update(vars(before or cache))
            raise
        return output

    def run_together(self, parts: list[Part]) -> torch.Tensor:
        """The wanted logits of one chunk, whose sequences each have a cache of their own, of any length."""
        assert sum(len(part.tokens) for part in parts) <= CHUNK
        wanted = sum(len(part.tokens) - part.unwanted for part in parts)
        output = torch.empty(wanted, self.graph.result.size, dtype=torch.float32, device="cpu")
        for part in parts:
            part.cache.reserve(len(part.tokens), None)
        with self._runner() as runner:
            runner.schedule(self, "logits", runner.fill(parts)).run(output.numpy())
        for part in parts:
            part.cache.advance(len(part.tokens))
        return output

    def logits_of(self, hidden: torch.Tensor) -> torch.Tensor:
        """For [tokens, hidden size]."""
        output = torch.empty(len(hidden), self.graph.result.size, dtype=torch.float32, device="cpu")
        with self._runner() as runner:
            for part, into in zip(hidden.split(CHUNK), output.split(CHUNK), strict=True):
                runner.inputs[_HIDDEN][: len(part)] = part.numpy()
                size = ChunkSize(Extent(len(part)), Extent(len(part)), torch.get_num_threads())
                runner.schedule(self, "logits of hidden", size).run(into.numpy())
        return output


class _Runner:
    """The memory and the schedules of one call at a time."""

    def __init__(self, hidden_size: int) -> None:
        self.inputs: dict[str, NDArray[Any]] = {
            **{name: np.zeros(CHUNK, np.float32) for name in (TOKENS, POSITIONS, IS_REAL)},
            STREAMS: np.zeros((CHUNK, len(Stream._fields)), np.int64),
            _HIDDEN: np.zeros((CHUNK, hidden_size), np.float32),
            TOKEN_PLACES: np.zeros((CHUNK, len(Token._fields)), np.int64),
            PREFILL_SPANS: np.zeros((CHUNK, len(Span._fields)), np.int64),
            DECODE_SPANS: np.zeros((CHUNK, len(Span._fields)), np.int64),
        }
        self._workspace = Workspace()
        self._schedules: dict[tuple[Result, ChunkSize], Schedule] = {}

    def schedule(self, engine: Engine, result: Result, size: ChunkSize) -> Schedule:
        schedule = self._schedules.pop((result, size), None)
        if schedule is None:
            schedule = Schedule(
                engine.stages(result), size, engine.weights, engine.layout, self.inputs, self._workspace
            )
            if schedule.has_moved_workspace:
                self._schedules.clear()
            elif len(self._schedules) >= _KEPT_SCHEDULES:
                del self._schedules[next(iter(self._schedules))]
        self._schedules[result, size] = schedule
        return schedule

    def fill(self, parts: list[Part]) -> ChunkSize:
        """Write a chunk's inputs."""
        inputs, places = self.inputs, list[Token]()
        spans: dict[str, list[Span]] = {PREFILL_SPANS: [], DECODE_SPANS: []}
        extents, first_rows = [], []
        for are_wanted in (True, False):
            for cache, sequence, tokens, positions, unwanted in parts:
                start, stop = (unwanted, len(tokens)) if are_wanted else (0, unwanted)
                first_rows.append(row := len(places))
                if start == stop:
                    continue
                past, table, mask = cache.tokens, cache.table[sequence], cache.mask[sequence]
                inputs[TOKENS][row : row + stop - start] = tokens[start:stop]
                inputs[POSITIONS][row : row + stop - start] = positions[start:stop]
                pages, flags = (
                    table.ctypes.data,
                    enumerate(mask[past + start : past + stop].tolist(), past + start),
                )
                places += [
                    Token(pages + at // PAGE * table.strides[0], at % PAGE, real) for at, real in flags
                ]
                common = (
                    pages,
                    mask.ctypes.data,
                    cache.first_real(sequence, past + len(tokens)),
                    cache.has_gaps,
                )
                for name, position, size, windows in _spans(cache, sequence, past + start, past + stop):
                    spans[name].append(Span(row + position - past - start, size, position, *common, windows))
            extents.append(Extent(len(places), len(spans[PREFILL_SPANS]), len(spans[DECODE_SPANS])))
        inputs[TOKEN_PLACES][: len(places)] = places
        for name, records in spans.items():
            if records:
                inputs[name][: len(records)] = records
        if parts[0].cache.layout.states:
            inputs[IS_REAL][: len(places)] = [place.is_real for place in places]
            for number, (cache, sequence, tokens, _, unwanted) in enumerate(parts):
                rows = first_rows[len(parts) + number], first_rows[number]
                addresses = (x[sequence].ctypes.data for x in (cache.states.current, cache.states.following))
                inputs[STREAMS][number] = Stream(len(tokens), unwanted, *rows, *addresses)
            extents[1] = extents[1]._replace(streams=len(parts))
        return ChunkSize(extents[1], extents[0], torch.get_num_threads())


def _spans(cache: PagedCache, sequence: int, start: int, stop: int) -> list[tuple[str, int, int, int]]:
    """(kernel, position, count, windows) for the queries from `start` to `stop`. The costliest come first."""
    spans, first, positions = [], start, cache.growth_positions(sequence, start, stop)
    while start < stop:
        windows, change = cache.layout.windows_at(
            start if positions is None else int(positions[start - first])
        )
        change = change if positions is None else first + int(positions.searchsorted(change))
        count = min(stop, change, start + MAX_QUERIES) - start
        if count <= _MOST_DECODED:
            spans += [(DECODE_SPANS, position, 1, windows) for position in range(start, start + count)]
        else:
            spans.append((PREFILL_SPANS, start, count, windows))
        start += count
    return spans[::-1]
