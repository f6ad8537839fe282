"""Full and window attention, with an online softmax over the blocks of keys that a tile of queries sees.

Scores are in units of log2. Each query's `lse`, log2 of the sum of 2^score, is kept for the backward pass and
for merging. It is +inf for a query that sees no key, so that its weights come out as 0.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..language import (
    FLOOR,
    INF,
    LOG2_E,
    End,
    Strided,
    flat,
    kernel,
    load_rows,
    product,
    real_keys,
    store_rows,
)
from .bands import Reach, Walk, block_of, limits, load_reach, plan_walk, sees


class Operands(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
    mask: Any
    """Contiguous [batch, keys], or None."""
    extents: Any
    """What `find_extents` made of the mask, or None."""
    scale: float
    softcap: float | None
    end: End = None


class QueryTile(NamedTuple):
    """Each query's `limits`, and the keys [inner_low, inner_high) that every query of the tile sees."""

    low: Any
    high: Any
    sink_end: Any
    inner_low: Any
    inner_high: Any


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """The exponential form cancels near 0, so a Taylor series is used there."""
    square = x * x
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, x * series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def log2_scores(products: tl.tensor, given: Operands) -> Any:
    """The scores of q . k, and the derivative of the cap at each."""
    if given.softcap is None:
        scores, slope = products * (given.scale * LOG2_E), 1.0
    else:
        squashed = _tanh(products * (given.scale / given.softcap))
        scores, slope = squashed * (given.softcap * LOG2_E), 1 - squashed * squashed
    return scores, slope


@triton.jit
def query_tile(reach: Reach, position: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> Any:
    """The tile whose first `count` queries start at `position`, and its walk."""
    low, high, sink_end = limits(reach, position + tl.arange(0, TILE.queries))
    lowest, inner_high, _ = limits(reach, position)
    inner_low, highest, last_sink_end = limits(reach, position + count - 1)
    walk = plan_walk(reach.first, lowest, highest, last_sink_end, TILE.keys)
    return QueryTile(low, high, sink_end, inner_low, inner_high), walk


@triton.jit
def score_block(
    given: Operands, q: tl.tensor, tile: QueryTile, walk: Walk, number: tl.tensor,
    batch: tl.tensor, kv_head: tl.tensor, keys: tl.tensor, TILE: tl.constexpr,
) -> Any:  # fmt: skip
    """A block's keys and values, their scores with -inf where hidden, and the cap's slope."""
    start, end = block_of(walk, number, TILE.keys)
    tokens = start + tl.arange(0, TILE.keys)
    real = real_keys(given.mask, batch, keys, tokens, tokens < end)
    k = load_rows(given.k, batch, kv_head, tokens, real, TILE.dim)
    v = load_rows(given.v, batch, kv_head, tokens, real, TILE.value_dim)
    scores, slope = log2_scores(product(q, tl.trans(k)), given)
    if given.mask is not None or (start < tile.inner_low) | (start + TILE.keys > tile.inner_high):
        high, sink_end = tl.minimum(tile.high, end), tl.minimum(tile.sink_end, end)
        seen = sees(tile.low[:, None], high[:, None], sink_end[:, None], tokens[None, :])
        if given.mask is not None:
            seen &= real[None, :]
        scores = tl.where(seen, scores, -INF)
    return k, v, scores, slope


@triton.jit
def attend_tile(
    given: Operands, q: tl.tensor, tile: QueryTile, walk: Walk, first_block: tl.tensor, end_block: tl.tensor,
    batch: tl.tensor, kv_head: tl.tensor, keys: tl.tensor, TILE: tl.constexpr,
) -> Any:  # fmt: skip
    """Outputs and lse, over some blocks of a walk."""
    top = tl.full([TILE.queries], FLOOR, tl.float32)
    total = tl.zeros([TILE.queries], tl.float32)
    sums = tl.zeros([TILE.queries, TILE.value_dim], tl.float32)
    for number in range(first_block, end_block):
        _, v, scores, _slope = score_block(given, q, tile, walk, number, batch, kv_head, keys, TILE)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * rescale + tl.sum(weights, 1)
        sums = product(weights, v, sums * rescale[:, None])
        top = new_top
    return normalise(sums, total, top)


@triton.jit
def normalise(sums: tl.tensor, total: tl.tensor, top: tl.tensor) -> Any:
    """Outputs and lse, from sums that are relative to 2^top."""
    sees_no_key = total == 0
    total = tl.where(sees_no_key, 1.0, total)
    return sums * (1 / total)[:, None], tl.where(sees_no_key, INF, top + tl.log2(total))


@triton.jit
def locate(batches: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr) -> Any:
    """This program's band, batch row and block. A head's programs are adjacent, to share the cache."""
    blocks = tl.cdiv(tokens, BLOCK)
    unit = tl.program_id(0) // blocks
    return unit // batches, unit % batches, tl.program_id(0) % blocks


@triton.jit
def locate_queries(batches: tl.tensor, queries: tl.tensor, BLOCK: tl.constexpr) -> Any:
    """Band, batch row and first query. The last queries see the most keys, so they start first."""
    band, batch, block = locate(batches, queries, BLOCK)
    return band, batch, (tl.cdiv(queries, BLOCK) - 1 - block) * BLOCK


@kernel
def forward(
    given: Operands, bands: tl.tensor, out: Strided, lse: tl.tensor,
    batches: int, heads: int, queries: int, keys: int, TILE: tl.constexpr,
) -> None:  # fmt: skip
    band, batch, first = locate_queries(batches, queries, TILE.queries)
    reach = load_reach(bands, band, given.extents, batch, heads, keys)
    rows = first + tl.arange(0, TILE.queries)
    live = rows < queries
    q = load_rows(given.q, batch, reach.head, rows, live, TILE.dim)
    tile, walk = query_tile(reach, first + keys - queries, tl.minimum(queries - first, TILE.queries), TILE)
    result, row_lse = attend_tile(given, q, tile, walk, 0, walk.blocks, batch, reach.kv_head, keys, TILE)
    store_rows(out, batch, reach.head, rows, live, result)
    tl.store(lse + flat(batch, heads, reach.head, queries, rows), row_lse, live)
