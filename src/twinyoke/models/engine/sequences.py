"""Whole sequences as the attention kernel takes them in an `Encoder`: their pages and spans."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from twinyoke.headplan.kinds import Full
from twinyoke.headplan.kinds.head import MAX_TOKENS
from twinyoke.kernels.cpu.attention.skipping import cutoff_word
from twinyoke.kernels.cpu.step.pages import PAGE, Home
from twinyoke.kernels.cpu.step.prefill import MAX_QUERIES
from twinyoke.kernels.cpu.step.spans import BIAS_MARGIN, FAR, Span, Window
from twinyoke.kernels.cpu.target import Target

from ..cache import LayerHeads
from .base import CHUNK
from .jobs import Workspace
from .pages import CachedLayer, CacheLayout, Need

_EVERY_TOKEN = Need(MAX_TOKENS, 0, None, False)


class PassLayout(CacheLayout):
    """A pass reads one layer's pages and writes the next one's, so the layers take turns at two places."""

    def __init__(self, layers: list[CachedLayer], target: Target) -> None:
        self._starts: dict[Any, int] = {}
        super().__init__(layers, (), target)
        self.is_causal, self.page_bytes = layers[0].shape.is_causal, self.block_bytes[_EVERY_TOKEN]
        self.has_class_token = not self.is_causal and any(_keeps_class_token(x.heads) for x in layers)
        self._both_ways: dict[tuple[int, bool], NDArray[np.int64]] = {}

    def _homes_of(self, owner: int) -> NDArray[np.int64]:
        shape, is_lent = self.layers[owner].shape, sum(x.owner == owner for x in self.layers) > 1
        key = is_lent, owner if is_lent else owner % 2, shape.format, shape.kv_heads
        if key not in self._starts:
            self._starts[key] = self.block_bytes.get(_EVERY_TOKEN, 0)
            self.block_bytes[_EVERY_TOKEN] = self._starts[key] + shape.kv_heads * shape.format.size
        return np.array(
            [Home(0, self._starts[key] + head * shape.format.size) for head in range(shape.kv_heads)]
        )

    def windows_both_ways(self, length: int, is_class_token: bool) -> NDArray[np.int64]:
        growth = self.layers[0].heads.growth
        key = length if growth and length > growth.after else 0, is_class_token
        if (table := self._both_ways.get(key)) is None:
            table = np.array(
                [window for layer in self.layers for window in _windows(layer.heads, *key)], np.int64
            )
            if not key[0]:
                self._both_ways[key] = table
        return table


def _keeps_class_token(heads: LayerHeads) -> bool:
    """The rule of `attend_layer`."""
    return not heads.local_window and not all(route.kind.is_exact for route in heads.routes)


def _windows(heads: LayerHeads, length: int, is_class_token: bool) -> list[Window]:
    kinds = [heads.growth.bidirectional(x.kind, length) if heads.growth else x.kind for x in heads.routes]
    if _keeps_class_token(heads):
        kinds = [Full() if is_class_token else kind.with_first_key() for kind in kinds]
    return [Window(*kind.reach(False, FAR)[::2], cutoff_word(kind.skips_below), 0) for kind in kinds]


class Group:
    """Some sequences, whose tokens are the rows of a few chunks. It owns the tables that their spans name."""

    def __init__(
        self, layout: PassLayout, mask: NDArray[np.bool_], bounds: NDArray[np.int64],
        biases: Callable[[torch.Tensor], torch.Tensor] | None, pages: Workspace,
    ) -> None:  # fmt: skip
        self._layout, self._bounds, (starts, stops) = layout, bounds.tolist(), bounds.T
        self.first_rows = np.cumsum(stops - starts) - (stops - starts)
        self.sequences = np.arange(len(bounds)).repeat(stops - starts)
        self.columns = np.arange(len(self.sequences)) - (self.first_rows - starts)[self.sequences]
        """For each row: its sequence, and its place in that."""
        counts = -(-stops // PAGE)
        self._first_pages = np.cumsum(counts) - counts
        # What earlier sequences left in a page is masked, and has the same format, so it need not be cleared.
        pages.reserve(int(counts.sum()) * layout.page_bytes)
        self._table = pages.memory.ctypes.data + np.arange(counts.sum(), dtype=np.int64) * layout.page_bytes
        self._places = self._first_pages[self.sequences] * PAGE + self.columns
        self._mask = np.zeros(len(self._table) * PAGE, np.uint8)
        self._mask[self._places] = mask[self.sequences, self.columns]
        self._first_real = np.where(mask.any(1), mask.argmax(1), stops).tolist()
        self._kept: list[NDArray[Any]] = []
        self._reach = int(stops.max()) + BIAS_MARGIN
        self._biases = biases and biases(torch.arange(-self._reach, self._reach, device="cpu")).numpy()

    def token_places(self) -> NDArray[np.int64]:
        """A `Token` for each row."""
        page, place = np.divmod(self._places, PAGE)
        return np.stack([self._table.ctypes.data + 8 * page, place, self._mask[self._places]], 1)

    def _address(self, table: NDArray[Any]) -> int:
        self._kept.append(table := np.ascontiguousarray(table))
        return int(table.ctypes.data)

    def _spans(self, sequence: int, row: int) -> Iterator[Span]:
        """Of a sequence whose first token has that row. None goes on into the next chunk."""
        layout, (position, stop), page = (
            self._layout,
            self._bounds[sequence],
            int(self._first_pages[sequence]),
        )
        spare = self._reach - stop - BIAS_MARGIN
        biases = (
            0 if self._biases is None else self._address(self._biases[:, spare : 2 * self._reach - spare])
        )
        tables = self._table.ctypes.data + 8 * page, self._mask.ctypes.data + page * PAGE
        usual = 0 if layout.is_causal else self._address(layout.windows_both_ways(stop, False))
        while position < stop:
            windows, change = layout.windows_at(position) if layout.is_causal else (usual, stop)
            if position == 0 and layout.has_class_token:
                windows, change = self._address(layout.windows_both_ways(stop, True)), 1
            count = min(stop - position, change - position, MAX_QUERIES, CHUNK - row % CHUNK)
            yield Span(row, count, position, *tables, self._first_real[sequence], 0, windows, stop, biases)
            row, position = row + count, position + count

    def spans(self) -> list[list[Span]]:
        """Of each chunk."""
        chunks: list[list[Span]] = [[] for _ in range(0, len(self.columns), CHUNK)]
        for sequence, row in enumerate(self.first_rows.tolist()):
            for span in self._spans(sequence, row):
                chunks[span.row // CHUNK].append(span._replace(row=span.row % CHUNK))
        return chunks

    def first_spans(self) -> list[Span]:
        """For a chunk that has only the first token of each sequence."""
        return [next(self._spans(number, number))._replace(count=1) for number in range(len(self._bounds))]
