"""The KV cache of a captured model: pages that sequences share until one of them writes.

`kernels/cpu/step/pages.py` has a page's format. Pages that a window has left are dropped, so its memory is
bounded.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinyoke.attention.kv_cache import ROLLBACK, too_far_back
from twinyoke.headplan.growth import Growth
from twinyoke.headplan.kinds.head import MAX_TOKENS
from twinyoke.kernels.cpu.attention.skipping import cutoff_word
from twinyoke.kernels.cpu.huge_pages import aligned_zeros
from twinyoke.kernels.cpu.matmul import rotation
from twinyoke.kernels.cpu.step.pages import PAGE, Home
from twinyoke.kernels.cpu.step.spans import FAR, LayerShape, Window
from twinyoke.kernels.cpu.target import Target

from ..cache import LayerHeads
from .ledger import Ledger
from .states import States, StateShape


@dataclass(frozen=True)
class CachedLayer:
    heads: LayerHeads
    shape: LayerShape
    head_size: int
    smoothing: bytes = field(repr=False)
    """float32 [key/value heads, head size], as bytes so that layers compare."""
    place: int
    """The number of its block."""
    owner: int
    """The layer whose pages it reads: itself, unless it borrows its keys and values."""

    @property
    def query_factors(self) -> NDArray[np.float32]:
        return rotation.factors(np.frombuffer(self.smoothing, np.float32).reshape(-1, self.head_size))[0]

    @property
    def key_factors(self) -> NDArray[np.float32]:
        return rotation.factors(np.frombuffer(self.smoothing, np.float32).reshape(-1, self.head_size))[1]


class Need(NamedTuple):
    """The tokens that a pool keeps."""

    behind: int
    sinks: int
    growth: Growth | None
    counts_real_tokens: bool

    def keys_behind(self, position: int) -> int:
        """How many keys before `position` a query from there on may read, besides the sinks."""
        return self.growth.keys_behind(self.behind, position) if self.growth else self.behind


class CacheLayout:
    """Where each head's pages lie, and what each head sees."""

    def __init__(self, layers: list[CachedLayer], states: tuple[StateShape, ...], target: Target) -> None:
        self.layers, self.states, self.target = layers, states, target
        self.block_bytes: dict[Need, int] = {}
        """By pool."""
        homes = {owner: self._homes_of(owner) for owner in dict.fromkeys(layer.owner for layer in layers)}
        self.homes = [homes[layer.owner] for layer in layers]
        self.first_heads = np.cumsum([0] + [layer.shape.heads for layer in layers]).tolist()
        self._windows: dict[int, tuple[NDArray[np.int64], int]] = {}

    @property
    def blocks(self) -> int:
        """Of the model."""
        return 1 + max([self.layers[-1].place, *(shape.place for shape in self.states)])

    def _homes_of(self, owner: int) -> NDArray[np.int64]:
        readers = [layer for layer in self.layers if layer.owner == owner]
        return np.array([self._add(readers, head) for head in range(readers[0].shape.kv_heads)])

    def _add(self, readers: list[CachedLayer], kv_head: int) -> Home:
        layer, routes = readers[0], [route for reader in readers for route in reader.heads.routes]
        reaches = [route.kind.reach(True, MAX_TOKENS) for route in routes if route.kv_head == kv_head]
        behind, _, sinks = map(max, zip(*reaches, strict=True))
        need = (
            Need(behind, sinks, layer.heads.growth, any(x.heads.counts_real_tokens for x in readers))
            if behind < MAX_TOKENS
            else Need(behind, 0, None, False)
        )
        offset = self.block_bytes.get(need, 0)
        self.block_bytes[need] = offset + layer.shape.format.size
        return Home(list(self.block_bytes).index(need), offset)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_windows": {}}

    def windows_at(self, position: int) -> tuple[int, int]:
        """The address of the `Window`s of the query at `position`, and where they next change."""
        growth = self.layers[0].heads.growth
        start, stop = growth.step_at(position) if growth else (0, MAX_TOKENS)
        if start not in self._windows:
            table = np.array([x for layer in self.layers for x in _windows(layer.heads, start)], np.int64)
            self._windows.setdefault(start, (table, table.ctypes.data))
        return self._windows[start][1], stop


def _windows(heads: LayerHeads, position: int) -> list[Window]:
    kinds = (heads.growth.kind_at(x.kind, position) if heads.growth else x.kind for x in heads.routes)
    pairs = zip(kinds, heads.by_position, strict=True)
    return [Window(*x.reach(True, FAR)[::2], cutoff_word(x.skips_below), not own) for x, own in pairs]


class PagedCache:
    """All layers' past, for a batch of sequences. Positions count padding."""

    def __init__(self, layout: CacheLayout, batch: int, ledger: Ledger | None = None) -> None:
        """With a `ledger`, its memory is counted there, and no page is ever dropped: any prefix can go on."""
        self.layout, self.tokens, self._ledger = layout, 0, ledger
        self._needs = list(layout.block_bytes)
        self.blocks: NDArray[np.object_] = np.empty((batch, 0, len(self._needs)), object)
        """[sequence, page, pool]: arrays of bytes, or None."""
        self.table = np.zeros(self.blocks.shape, np.int64)
        """Their addresses."""
        self.mask = np.zeros((batch, 0), np.uint8)
        self._is_shared = np.zeros(batch, bool)
        """Whether another sequence may read the page that a sequence would write next."""
        self._dropped = [0] * len(self._needs)
        """For each pool, the position before which pages may be gone."""
        self.states = States(layout.states, batch, ledger)
        self.is_padded = False
        self.has_gaps = False
        """Whether padding has ever followed a real token."""

    def __len__(self) -> int:
        return len(self.table)

    def fork(self) -> PagedCache:
        """A copy, which shares all the pages."""
        self._is_shared[:] = True
        twin = object.__new__(PagedCache)
        vars(twin).update(
            {name: x if name in ("layout", "_ledger") else copy.copy(x) for name, x in vars(self).items()}
        )
        return twin

    def __deepcopy__(self, memo: Any) -> PagedCache:
        return self.fork()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        address = np.vectorize(lambda block: 0 if block is None else block.ctypes.data, [np.int64])
        self.table = np.ascontiguousarray(address(self.blocks))

    def select(self, sequences: NDArray[np.int64]) -> None:
        """Pick, reorder or repeat sequences."""
        self.states.select(sequences.tolist())
        self.blocks, self.table, self.mask = (
            self.blocks[sequences],
            self.table[sequences],
            self.mask[sequences],
        )
        self._is_shared = (self._is_shared | (np.bincount(sequences, minlength=len(self._is_shared)) > 1))[
            sequences
        ]

    def reserve(self, count: int, mask: NDArray[Any] | None) -> None:
        """Make room for `count` more tokens, whose `mask` is [sequence, count]."""
        start, stop = self.tokens, self.tokens + count
        self.states.reserve()
        present, pages = -(-start // PAGE), -(-stop // PAGE)
        if pages > self.table.shape[1]:
            self._grow(2 * pages)
        if self._is_shared.any():
            for sequence in np.flatnonzero(self._is_shared).tolist() if start % PAGE else ():
                originals = list(self.blocks[sequence, present - 1])
                self._allocate(sequence, present - 1, present)
                for block, original in zip(self.blocks[sequence, present - 1], originals, strict=True):
                    block[:] = original
            self._is_shared[:] = False
        for sequence in range(len(self)) if pages > present else ():
            self._allocate(sequence, present, pages)
        self.mask[:, start:stop] = 1 if mask is None else mask
        if mask is not None and not mask.all():
            recent = self.mask[:, max(0, start - 1) : stop]
            self.is_padded, self.has_gaps = (
                True,
                self.has_gaps or bool((recent[:, 1:] < recent[:, :-1]).any()),
            )

    def bytes_to_add(self, count: int) -> int:
        """What `reserve` would allocate."""
        pages = -(-(self.tokens + count) // PAGE) + -self.tokens // PAGE
        copies = int(self._is_shared.sum()) if self.tokens % PAGE else 0
        return (pages * len(self) + copies) * sum(self.layout.block_bytes.values()) + self.states.bytes_to_add

    def _grow(self, pages: int) -> None:
        more = pages - self.table.shape[1]
        self.blocks = np.concatenate([self.blocks, np.empty((len(self), more, len(self._needs)), object)], 1)
        self.table = np.pad(self.table, ((0, 0), (0, more), (0, 0)))
        self.mask = np.pad(self.mask, ((0, 0), (0, more * PAGE)))

    def _allocate(self, sequence: int, first: int, stop: int) -> None:
        for pool, (need, size) in enumerate(self.layout.block_bytes.items()):
            # Pages that are never dropped share an allocation, which huge pages can hold.
            together = stop - first if need.behind == MAX_TOKENS and not self._ledger else 1
            for start in range(first, stop, together):
                blocks = (
                    [self._ledger.zeros(size)]
                    if self._ledger
                    else aligned_zeros(together * size).reshape(together, size)
                )
                for page, block in enumerate(blocks, start):
                    self.blocks[sequence, page, pool], self.table[sequence, page, pool] = (
                        block,
                        block.ctypes.data,
                    )

    def first_real(self, sequence: int, stop: int) -> int:
        """The first position before `stop` that is not padding; or else `stop`."""
        if not self.is_padded:
            return 0
        first = int(self.mask[sequence, :stop].argmax())
        return first if self.mask[sequence, first] else stop

    def growth_positions(self, sequence: int, start: int, stop: int) -> NDArray[np.int64] | None:
        """Of those tokens, without the padding in gaps; or None if that changes nothing."""
        if not (self.has_gaps and self.layout.layers[0].heads.growth):
            return None
        counts = self.mask[sequence, :stop] | (np.arange(stop) < self.first_real(sequence, stop))
        return (np.cumsum(counts, dtype=np.int64) - counts)[start:]

    def _first_key(self, need: Need, position: int, spare: int = 0) -> int:
        """The earliest that a query from `position` on may read, besides the sinks, with `spare` more."""
        count = need.keys_behind(position) + spare
        if not (self.has_gaps and need.counts_real_tokens and count):
            return position - count
        reals = (np.flatnonzero(row[:position])[-count:] for row in self.mask)
        return min(position - count, *(int(real[0]) if len(real) else position for real in reals))

    def advance(self, count: int) -> None:
        """The reserved tokens have been written. Drop the pages that no later query will read."""
        self.tokens += count
        self.states.advance()
        for pool, need in enumerate(() if self._ledger else self._needs):
            gone, stop = self._dropped[pool] // PAGE, self._first_key(need, self.tokens, ROLLBACK) // PAGE
            if stop <= gone:
                continue
            self._dropped[pool] = stop * PAGE
            for sequence in range(len(self)):
                sinks = np.flatnonzero(self.mask[sequence, : self.tokens])[: need.sinks] // PAGE
                # Until a sequence has all its sinks, every token from the first real one on may yet lie among
                # them.
                kept = (
                    range(sinks[0], sinks[-1] + 1 if len(sinks) == need.sinks else stop) if len(sinks) else ()
                )
                for page in (page for page in range(gone, stop) if page not in kept):
                    self.blocks[sequence, page, pool], self.table[sequence, page, pool] = None, 0

    def forget(self, count: int) -> None:
        """Take back the last `count` tokens, or raise and change nothing."""
        left = max(0, self.tokens - count)
        pairs = zip(self._needs, self._dropped, strict=True)
        if left and any(dropped and self._first_key(need, left) < dropped for need, dropped in pairs):
            raise too_far_back(count)
        if self.layout.states and count:
            if left:
                raise ValueError("tokens cannot be taken back out of the state of a hybrid's layers")
            self.states = States(self.layout.states, len(self), self._ledger)
        pages = -(-left // PAGE)
        self.blocks[:, pages:], self.table[:, pages:] = None, 0
        self._is_shared |= (
            left // PAGE < self.tokens // PAGE
        )  # A full page may be shared, whatever the flag says.
        self.tokens = left

    def read(self, index: int) -> tuple[NDArray[np.float32], NDArray[np.float32], list[int]]:
        """A layer's [sequence, head, token, dim] keys and values, and each head's first kept position."""
        layer, homes, pages = self.layout.layers[index], self.layout.homes[index], -(-self.tokens // PAGE)
        page_format = layer.shape.format
        stored = np.zeros((len(self), len(homes), pages, page_format.size), np.uint8)
        for sequence, head, page in np.ndindex(stored.shape[:3]):
            pool, offset = homes[head]
            if (block := self.blocks[sequence, page, pool]) is not None:
                stored[sequence, head, page] = block[offset : offset + page_format.size]
        keys, values = (
            x.reshape(*x.shape[:2], -1, page_format.dim)[:, :, : self.tokens, : layer.head_size]
            for x in page_format.read(stored, self.layout.target)
        )
        keys = keys / layer.key_factors[:, None] if page_format.is_int8 else keys
        return keys, values, [self._dropped[pool] for pool, _ in homes]

    @property
    def nbytes(self) -> int:
        pages = {id(block): block.nbytes for block in self.blocks.flat if block is not None}
        return sum(pages.values()) + self.states.nbytes
