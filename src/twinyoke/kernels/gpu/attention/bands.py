"""Which keys a softmax head's queries see.

Query i sees the real keys from i - behind to i + ahead, and the sinks up to i + horizon. A real key is one
that the mask keeps, and the sinks are the first few real keys.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..language import kernel, real_keys

EXTENT_FIELDS = tl.constexpr(3)
_SCAN = tl.constexpr(2048)


class Band(NamedTuple):
    """A row of the int32 table that a launch takes its heads from."""

    head: int
    kv_head: int
    behind: int
    ahead: int
    sinks: int
    horizon: int


class Reach(NamedTuple):
    """A band in one batch row: the real keys lie in [first, last), and the sinks in [first, sink_end)."""

    head: Any
    kv_head: Any
    behind: Any
    ahead: Any
    horizon: Any
    first: Any
    sink_end: Any
    last: Any


_BAND_FIELDS = tl.constexpr(len(Band._fields))


@kernel
def find_extents(
    bands: tl.tensor, mask: tl.tensor, extents: tl.tensor, heads: int, batches: int, keys: int
) -> None:
    """Fill [batch, heads, (first, sink_end, last)] from a mask. A program takes one band and batch row."""
    band = bands + tl.program_id(0) // batches * _BAND_FIELDS
    batch, sinks = tl.program_id(0) % batches, tl.load(band + 4)
    first, sink_end, last, seen = keys, 0, 0, 0
    for start in range(0, keys, _SCAN):
        tokens = start + tl.arange(0, _SCAN)
        real = real_keys(mask, batch, keys, tokens, tokens < keys)
        ranks = seen + tl.cumsum(real.to(tl.int32), 0)
        first = tl.minimum(first, tl.min(tl.where(real, tokens, keys), 0))
        sink_end = tl.maximum(sink_end, tl.max(tl.where(real & (ranks <= sinks), tokens + 1, 0), 0))
        last = tl.maximum(last, tl.max(tl.where(real, tokens + 1, 0), 0))
        seen = tl.max(ranks, 0)
    extent = extents + (batch.to(tl.int64) * heads + tl.load(band)) * EXTENT_FIELDS
    tl.store(extent, first)
    tl.store(extent + 1, sink_end)
    tl.store(extent + 2, last)


@triton.jit
def load_reach(
    bands: tl.tensor,
    number: tl.tensor,
    extents: tl.tensor,
    batch: tl.tensor,
    heads: tl.tensor,
    keys: tl.tensor,
) -> Reach:
    """The reach of band `number`, which may be a vector. `extents` is None if there is no mask."""
    band = bands + number * _BAND_FIELDS
    head = tl.load(band)
    if extents is None:
        first, sink_end, last = head * 0, tl.minimum(tl.load(band + 4), keys), head * 0 + keys
    else:
        extent = extents + (batch.to(tl.int64) * heads + head) * EXTENT_FIELDS
        first, sink_end, last = tl.load(extent), tl.load(extent + 1), tl.load(extent + 2)
    return Reach(
        head,
        tl.load(band + 1),
        tl.load(band + 2),
        tl.load(band + 3),
        tl.load(band + 5),
        first,
        sink_end,
        last,
    )


@triton.jit
def limits(reach: Reach, position: tl.tensor) -> Any:
    """(low, high, sink_end): a query here sees the real keys in [low, high), and those before sink_end."""
    low = tl.maximum(position - reach.behind, reach.first)
    high = tl.minimum(position + reach.ahead + 1, reach.last)
    return low, high, tl.minimum(position + reach.horizon + 1, reach.sink_end)


@triton.jit
def sees(low: tl.tensor, high: tl.tensor, sink_end: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Whether `key` is within a query's `limits`. One unsigned comparison tests both ends of the window."""
    width = tl.maximum(high - low, 0).to(tl.uint32)
    return ((key - low).to(tl.uint32) < width) | (key < sink_end)


class Walk(NamedTuple):
    """Blocks of keys: `sink_blocks` over [first, sink_end), then the rest of `blocks` over [low, high)."""

    first: Any
    sink_end: Any
    low: Any
    high: Any
    sink_blocks: Any
    blocks: Any


@triton.jit
def plan_walk(
    first: tl.tensor, low: tl.tensor, high: tl.tensor, sink_end: tl.tensor, BLOCK: tl.constexpr
) -> Walk:
    """The walk over every key that some query of a tile sees, given the extremes of their `limits`."""
    high, sink_end = tl.maximum(high, sink_end), tl.minimum(sink_end, low)
    sink_blocks = tl.cdiv(tl.maximum(sink_end - first, 0), BLOCK)
    return Walk(
        first, sink_end, low, high, sink_blocks, sink_blocks + tl.cdiv(tl.maximum(high - low, 0), BLOCK)
    )


@triton.jit
def block_of(walk: Walk, number: tl.tensor, BLOCK: tl.constexpr) -> Any:
    """Where the block starts, and where its part of the walk ends."""
    of_sinks = number < walk.sink_blocks
    start = tl.where(of_sinks, walk.first, walk.low - walk.sink_blocks * BLOCK) + number * BLOCK
    return start, tl.where(of_sinks, walk.sink_end, walk.high)
