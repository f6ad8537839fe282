"""Gradients of full and window attention. Weights are computed again from the saved lse.

With g the gradient at the output, p the weights and d[i] = g[i] . out[i]:

    ds[i, j] = p[i, j] (g[i] . v[j] - d[i])      dq = scale ds k      dk = scale ds^T q      dv = p^T g

One kernel walks keys for dq, and another walks queries for dk and dv. One program makes each sum, so there
are no atomics and results repeat bit for bit. dk and dv are per query head.
"""

from typing import Any, NamedTuple

import triton.language as tl

from ..language import INF, End, Strided, flat, kernel, load_rows, product, real_keys, store_rows
from .bands import limits, load_reach, sees
from .softmax import Operands, locate, locate_queries, log2_scores, query_tile, score_block


class GradOutput(NamedTuple):
    """The gradient at the output, and two numbers for each query. All are None in a forward sweep."""

    g: Any = None
    """The gradient, as a `Strided`."""
    lse: Any = None
    """From the forward pass, in units of log2, as contiguous [batch, heads, queries]."""
    dots: Any = None
    """d[i] = g[i] . out[i], laid out as `lse` is."""
    end: End = None


@kernel
def row_dots(
    grad_output: GradOutput, out: Strided, batches: int, heads: int, queries: int, TILE: tl.constexpr
) -> None:
    """Fill d for every head, of whatever kind."""
    head, batch, block = locate(batches, queries, TILE.queries)
    rows = block * TILE.queries + tl.arange(0, TILE.queries)
    live = rows < queries
    g = load_rows(grad_output.g, batch, head, rows, live, TILE.value_dim).to(tl.float32)
    result = load_rows(out, batch, head, rows, live, TILE.value_dim).to(tl.float32)
    tl.store(grad_output.dots + flat(batch, heads, head, queries, rows), tl.sum(g * result, 1), live)


@kernel
def query_gradients(
    given: Operands, bands: tl.tensor, grad_output: GradOutput, dq: Strided,
    batches: int, heads: int, queries: int, keys: int, TILE: tl.constexpr,
) -> None:  # fmt: skip
    band, batch, first = locate_queries(batches, queries, TILE.queries)
    reach = load_reach(bands, band, given.extents, batch, heads, keys)
    rows = first + tl.arange(0, TILE.queries)
    live, offsets = rows < queries, flat(batch, heads, reach.head, queries, rows)
    lse, d = tl.load(grad_output.lse + offsets, live, INF), tl.load(grad_output.dots + offsets, live, 0.0)
    q = load_rows(given.q, batch, reach.head, rows, live, TILE.dim)
    g = load_rows(grad_output.g, batch, reach.head, rows, live, TILE.value_dim)
    tile, walk = query_tile(reach, first + keys - queries, tl.minimum(queries - first, TILE.queries), TILE)
    sums = tl.zeros([TILE.queries, TILE.dim], tl.float32)
    for number in range(0, walk.blocks):
        k, v, scores, slope = score_block(given, q, tile, walk, number, batch, reach.kv_head, keys, TILE)
        ds = tl.exp2(scores - lse[:, None]) * (product(g, tl.trans(v)) - d[:, None]) * slope
        sums = product(ds, k, sums)
    store_rows(dq, batch, reach.head, rows, live, sums * given.scale)


@kernel
def key_gradients(
    given: Operands, bands: tl.tensor, grad_output: GradOutput, dk: Strided, dv: Strided,
    batches: int, heads: int, queries: int, keys: int, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Scores are transposed here, as [keys, queries]."""
    band, batch, block = locate(batches, keys, TILE.keys)
    reach = load_reach(bands, band, given.extents, batch, heads, keys)
    start, prefix = block * TILE.keys, keys - queries
    tokens, last = start + tl.arange(0, TILE.keys), start + TILE.keys - 1
    real = real_keys(given.mask, batch, keys, tokens, tokens < keys)
    k = load_rows(given.k, batch, reach.kv_head, tokens, real, TILE.dim)
    v = load_rows(given.v, batch, reach.kv_head, tokens, real, TILE.value_dim)

    has_sinks = start < reach.sink_end
    begin = tl.maximum(start - tl.where(has_sinks, reach.horizon, reach.ahead) - prefix, 0)
    end = tl.where(has_sinks, queries, tl.minimum(last + reach.behind + 1 - prefix, queries))
    end = tl.where((last < reach.first) | (start >= reach.last), begin, end)
    dk_sums = tl.zeros([TILE.keys, TILE.dim], tl.float32)
    dv_sums = tl.zeros([TILE.keys, TILE.value_dim], tl.float32)
    for first in range(begin, end, TILE.queries):
        rows = first + tl.arange(0, TILE.queries)
        live, offsets = rows < end, flat(batch, heads, reach.head, queries, rows)
        lse, d = tl.load(grad_output.lse + offsets, live, INF), tl.load(grad_output.dots + offsets, live, 0.0)
        q = load_rows(given.q, batch, reach.head, rows, live, TILE.dim)
        g = load_rows(grad_output.g, batch, reach.head, rows, live, TILE.value_dim)
        scores, slope = log2_scores(product(k, tl.trans(q)), given)
        inner_low, _high, _sinks = limits(reach, first + prefix + TILE.queries - 1)
        _low, inner_high, _sinks = limits(reach, first + prefix)
        if given.mask is not None or (start < inner_low) | (last >= inner_high):
            low, high, sink_end = limits(reach, (rows + prefix)[None, :])
            seen = sees(low, high, sink_end, tokens[:, None])
            if given.mask is not None:
                seen &= real[:, None]
            scores = tl.where(seen, scores, -INF)
        weights = tl.exp2(scores - lse[None, :])
        dv_sums = product(weights, g, dv_sums)
        dk_sums = product(weights * (product(v, tl.trans(g)) - d[None, :]) * slope, q, dk_sums)
    store_rows(dk, batch, reach.head, tokens, tokens < keys, dk_sums * given.scale)
    store_rows(dv, batch, reach.head, tokens, tokens < keys, dv_sums)
