"""Softmax attention for a few queries, which is bound by reading keys and values.

A tile holds the queries of all the heads that share a key/value head, so that those are read once. The keys
are split into shares, one to a program, to occupy every multiprocessor. A second launch merges the shares'
outputs, each weighted by 2^lse.
"""

import triton.language as tl

from ..language import FLOOR, INF, Strided, flat, kernel, load_rows, store_rows
from .bands import limits, load_reach, plan_walk
from .softmax import Operands, QueryTile, attend_tile

MAX_SHARES = tl.constexpr(32)


@kernel
def decode(
    given: Operands, bands: tl.tensor, bounds: tl.tensor, out: Strided, lse: tl.tensor,
    batches: int, heads: int, queries: int, keys: int, tiles: int, shares: int, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Bands bounds[g] to bounds[g + 1] share a key/value head.

    `out` and `lse` have a batch row for each share of each batch row of the input.
    """
    slot, unit = tl.program_id(0) % (shares * batches), tl.program_id(0) // (shares * batches)
    share, batch = slot // batches, slot % batches
    first_band, end_band = tl.load(bounds + unit // tiles), tl.load(bounds + unit // tiles + 1)
    first_row, rows_in_all = unit % tiles * TILE.queries, (end_band - first_band) * queries
    if first_row < rows_in_all:
        rows = first_row + tl.arange(0, TILE.queries)
        live = rows < rows_in_all
        rows = tl.minimum(rows, rows_in_all - 1)
        reach = load_reach(bands, first_band + rows // queries, given.extents, batch, heads, keys)
        query, kv_head = rows % queries, tl.max(reach.kv_head, 0)
        q = load_rows(given.q, batch, reach.head, query, live, TILE.dim)
        low, high, sink_end = limits(reach, query + keys - queries)
        tile = QueryTile(low, high, sink_end, tl.max(low, 0), tl.min(high, 0))
        walk = plan_walk(
            tl.min(reach.first, 0), tl.min(low, 0), tl.max(high, 0), tl.max(sink_end, 0), TILE.keys
        )
        span = tl.cdiv(walk.blocks, shares)
        end = tl.minimum((share + 1) * span, walk.blocks)
        result, row_lse = attend_tile(given, q, tile, walk, share * span, end, batch, kv_head, keys, TILE)
        store_rows(out, slot, reach.head, query, live, result)
        tl.store(lse + flat(slot, heads, reach.head, queries, query), row_lse, live)


@kernel
def merge(
    bands: tl.tensor, parts: Strided, lse: tl.tensor, out: Strided,
    batches: int, heads: int, queries: int, shares: int, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one query of one band and batch row."""
    query, unit = tl.program_id(0) % queries, tl.program_id(0) // queries
    batch = unit % batches
    head = load_reach(bands, unit // batches, None, batch, heads, queries).head
    numbers = tl.arange(0, MAX_SHARES)
    slots, live = numbers * batches + batch, numbers < shares
    share_lse = tl.load(lse + flat(slots, heads, head, queries, query), live, INF)
    share_lse = tl.where(share_lse == INF, -INF, share_lse)  # A share that saw no key has no weight.
    weights = tl.exp2(share_lse - tl.maximum(tl.max(share_lse, 0), FLOOR))
    sums = tl.sum(weights[:, None] * load_rows(parts, slots, head, query, live, TILE.value_dim), 0)
    total, row = tl.sum(weights, 0), tl.arange(0, 1)
    store_rows(out, batch, head, query + row, row == 0, sums[None, :] / tl.where(total == 0, 1.0, total))
