"""Linear attention and its gradients: one sweep over chunks of tokens, with the feature map fused in.

A sweep has sources j, which it adds to a state (S, z), and readers i, which see that state and the sources of
their chunk up to their own position. Each token has log2 features l (`log_phi`), a payload vector u and a
weight w. With m an offset for each feature, b = 2^(l - m) for a source and a = 2^(l + m) for a reader:

    S = sum_j u[j] b[j]^T      z = sum_j w[j] b[j]
    values[i] = sum_j (a[i] . b[j]) u[j]      slopes[i] = a[i] * sum_j (u[i] . u[j] + w[i] w[j]) b[j]

Forward, keys are the sources (u = v, w = 1), and a query's output is its values divided by a . sum_j b[j].
The log2 of that denominator is its `lse`: a log-sum-exp, over keys and features, of the query's l plus the
key's. Backward, lse is subtracted from a query's l, u is the gradient g at its output, and w = -g . out.
The slopes of the same sweep are then the gradient at the queries' log features. Run from the last token to
the first, with queries as sources, its slopes are the gradient at the keys' log features, and its values dv.

m[f] is always l[f] of a source that the reader sees, so nothing leaks from the future and nothing that
matters underflows. A source that would exceed m by more than HEADROOM ends the chunk; the next chunk starts
with that source and raises m to it.

A state is float32 [value_dim + 2, features]: the rows of S (`sums`), then z (`totals`), then m (`offsets`).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..language import FLOOR, INF, LOG2_E, End, Strided, flat, kernel, load_rows, real_keys, store_rows
from .softmax import normalise
from .softmax_backward import GradOutput

HEADROOM = tl.constexpr(40.0)


class Member(NamedTuple):
    """A row of the int32 table that a launch takes its heads from."""

    head: int
    kv_head: int
    state: int
    keeps: int
    """Whether this head stores the state. Of the heads that share a state, only one does."""


_MEMBER_FIELDS = tl.constexpr(len(Member._fields))


class Operands(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
    mask: Any
    """Contiguous [batch, keys], or None."""
    directions: Strided | None
    """FAVOR+'s projection, [1, 2, features, dim]: rounded to q's type, then the remainder. None for elu."""
    q_scale: float
    k_scale: float
    end: End = None


class Results(NamedTuple):
    """Where the readers' results go. What a sweep does not give is None."""

    out: Strided | None = None
    """Their values. (Triton's tuples keep the name `values` for themselves.)"""
    gradient: Strided | None = None
    """Output: dq or dk, for whichever side reads the state."""
    lse: Any = None
    """Only a forward sweep gives it."""
    end: End = None


class _Sequence(NamedTuple):
    batch: Any
    head: Any
    kv_head: Any
    heads: Any
    queries: Any
    keys: Any
    features: Any


class _Chunk(NamedTuple):
    tokens: Any
    inputs: Any
    log_divisor: Any
    """Subtracted from each token's log features. It is infinite for padding, whose features are then 0."""
    payload: Any
    weight: Any


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, onto: tl.tensor = None, IN_TF32: tl.constexpr = False) -> tl.tensor:
    """Warps divide the left factor among them, but each holds all of the right. So the larger goes left."""
    PRECISION: tl.constexpr = "tf32" if IN_TF32 else "tf32x3"
    if a.shape[0] >= b.shape[1]:
        result = tl.dot(a.to(b.dtype), b, onto, input_precision=PRECISION)
    else:
        start = None if onto is None else tl.trans(onto)
        result = tl.trans(tl.dot(tl.trans(b), tl.trans(a.to(b.dtype)), start, input_precision=PRECISION))
    return result


@triton.jit
def _feature_product(a: tl.tensor, b: tl.tensor, onto: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Features need float32's range, so TF32, which has that and float16's digits, stands in for float16."""
    if tl.float16 == DTYPE:
        result = _product(a, b.to(tl.float32), onto, IN_TF32=True)
    else:
        result = _product(a, b.to(DTYPE), onto)
    return result


@triton.jit
def _load_directions(given: Operands, at: _Sequence, part: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    rows, zero = tl.arange(0, TILE.features), tl.zeros([], tl.int32)
    return load_rows(given.directions, zero, zero + part, rows, rows < at.features, TILE.dim)


@triton.jit
def _log_features(
    given: Operands, chunk: _Chunk, at: _Sequence, IS_KEY: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """A query's squared norm is a factor of both numerator and denominator, so it is left out."""
    x, wide, log_divisor = chunk.inputs, chunk.inputs.to(tl.float32), chunk.log_divisor
    if given.directions is None:
        log_phi = tl.where(wide > 0, tl.log2(1 + wide), wide * LOG2_E) - log_divisor[:, None]
    else:
        log_phi = _product(x, tl.trans(_load_directions(given, at, 0, TILE)))
        if x.dtype != tl.float32:  # The error of an exponent grows with the size of x.
            log_phi = _product(x, tl.trans(_load_directions(given, at, 1, TILE)), log_phi)
        if IS_KEY:
            log_divisor += tl.sum(wide * wide, 1) * (given.k_scale * given.k_scale * (LOG2_E / 2))
        log_phi = log_phi * ((given.k_scale if IS_KEY else given.q_scale) * LOG2_E) - log_divisor[:, None]
    if TILE.padded_features:
        log_phi = tl.where(tl.arange(0, TILE.features)[None, :] < at.features, log_phi, -INF)
    return log_phi


@triton.jit
def _input_gradient(
    given: Operands, x: tl.tensor, slopes: tl.tensor, at: _Sequence, IS_KEY: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The gradient at x, from `slopes`, the gradient at the natural logarithms of x's features."""
    if given.directions is None:
        result = slopes / (1 + tl.maximum(x.to(tl.float32), 0.0))
    else:
        result = _feature_product(slopes, _load_directions(given, at, 0, TILE), None, x.dtype)
        if IS_KEY:
            result = (result - given.k_scale * tl.sum(slopes, 1)[:, None] * x.to(tl.float32)) * given.k_scale
        else:
            result = result * given.q_scale
    return result


@triton.jit
def _load_chunk(
    given: Operands, grad_output: GradOutput, at: _Sequence, places: tl.tensor, live: tl.tensor,
    IS_KEY: tl.constexpr, REVERSED: tl.constexpr, TILE: tl.constexpr,
) -> _Chunk:  # fmt: skip
    """Load keys or queries. `places` count in the sweep's order, so from the last token if REVERSED."""
    length = at.keys if IS_KEY else at.queries
    tokens = length - 1 - places if REVERSED else places
    weight = tl.full([TILE.tokens], 1.0, tl.float32)
    if IS_KEY:
        live = real_keys(given.mask, at.batch, at.keys, tokens, live)
        x = load_rows(given.k, at.batch, at.kv_head, tokens, live, TILE.dim)
        payload = load_rows(given.v, at.batch, at.kv_head, tokens, live, TILE.value_dim)
        log_divisor = tl.where(live, 0.0, INF)
    else:
        x = load_rows(given.q, at.batch, at.head, tokens, live, TILE.dim)
        if grad_output.g is None:
            payload, log_divisor = x, tl.where(live, 0.0, INF)  # The payload goes unused.
        else:
            payload = load_rows(grad_output.g, at.batch, at.head, tokens, live, TILE.value_dim)
            offsets = flat(at.batch, at.heads, at.head, at.queries, tokens)
            log_divisor = tl.load(grad_output.lse + offsets, live, INF)
            weight = -tl.load(grad_output.dots + offsets, live, 0.0)
    return _Chunk(tokens, x, log_divisor, payload, weight)


@triton.jit
def _state_addresses(
    states: tl.tensor, number: tl.tensor, features: tl.tensor, value_dim: tl.tensor, TILE: tl.constexpr
) -> Any:
    """The addresses and the mask of S, then those of z, in state `number`. m is `features` after z."""
    rows, columns = tl.arange(0, TILE.value_dim)[:, None], tl.arange(0, TILE.features)
    state, inside = states + number.to(tl.int64) * (value_dim + 2) * features, columns < features
    sums = state + rows * features + columns[None, :]
    return sums, (rows < value_dim) & inside[None, :], state + value_dim * features + columns, inside


@triton.jit
def _fitting(log_phi: tl.tensor, offsets: tl.tensor, most: tl.tensor, skipped: tl.constexpr) -> tl.tensor:
    """How many sources lie within the headroom, up to `most`. The first `skipped` count as within it."""
    rows = tl.arange(0, log_phi.shape[0])
    over = (tl.max(log_phi - offsets[None, :], 1) > HEADROOM) & (rows >= skipped)
    return tl.minimum(tl.min(tl.where(over, rows, most), 0), most)


@triton.jit
def _read(
    given: Operands, results: Results, at: _Sequence, readers: _Chunk, live: tl.tensor,
    sums: tl.tensor, totals: tl.tensor, offsets: tl.tensor, sources: _Chunk, b: tl.tensor,
    REVERSED: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Store the readers' results. `sources` and `b` are None if they see only the state."""
    DTYPE: tl.constexpr = given.q.data.dtype.element_ty
    rows = tl.arange(0, TILE.tokens)
    seen = rows[None, :] <= rows[:, None]
    log_phi = _log_features(given, readers, at, REVERSED, TILE) + offsets[None, :]
    if results.lse is not None:
        top = tl.maximum(tl.max(log_phi, 1), FLOOR)
        log_phi = log_phi - top[:, None]
    a = tl.exp2(log_phi)
    if results.out is not None:
        values = _feature_product(a, tl.trans(sums), None, DTYPE)
        total = tl.sum(a * totals[None, :], 1)
        if b is not None:
            pairs = tl.where(seen, _feature_product(a, tl.trans(b), None, DTYPE), 0.0)
            values = _feature_product(pairs, sources.payload, values, DTYPE)
            total += tl.sum(pairs, 1)
        if results.lse is not None:
            values, lse = normalise(values, total, top)
            tl.store(results.lse + flat(at.batch, at.heads, at.head, at.queries, readers.tokens), lse, live)
        store_rows(results.out, at.batch, at.head, readers.tokens, live, values)
    if results.gradient is not None:
        # For a query, S g and w z nearly cancel where values share a mean, and 16 bits would lose the rest.
        CANCELS: tl.constexpr = not REVERSED and tl.float32 != DTYPE
        slopes = readers.weight[:, None] * totals[None, :]
        if CANCELS:
            coarse = sums.to(tl.bfloat16).to(tl.float32)
            slopes = _feature_product(readers.payload, coarse, slopes, DTYPE)
            sums -= coarse
        slopes = _feature_product(readers.payload, sums, slopes, DTYPE)
        if b is not None:
            weights = readers.weight[:, None] * sources.weight[None, :]
            matches = tl.where(seen, _product(readers.payload, tl.trans(sources.payload), weights), 0.0)
            slopes = _feature_product(matches, b, slopes, DTYPE)
        slopes *= a
        if CANCELS:  # A query's slopes sum to 0. What is left is the error in w, from the rounded output.
            slopes -= tl.sum(slopes, 1)[:, None] * a * totals[None, :]
        gradient = _input_gradient(given, readers.inputs, slopes, at, REVERSED, TILE)
        store_rows(results.gradient, at.batch, at.head, readers.tokens, live, gradient)


@kernel
def sweep(
    given: Operands, grad_output: GradOutput, results: Results, members: tl.tensor,
    earlier: tl.tensor, merged: int, merged_step: int, final: tl.tensor, first_kept: int, states: int,
    first_source: int, first_reader: int, length: int, span: int,
    batches: int, heads: int, queries: int, keys: int, features: tl.tensor,
    HAS_SOURCES: tl.constexpr, REVERSED: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one member, one batch row, and one segment of `span` among `length` places.

    `earlier` and `final` are [slots, batches, states, ...]. Segment s starts from the sum of the first
    merged + s * merged_step slots of `earlier`, and leaves its state in slot s - first_kept of `final`,
    unless that is negative.
    """
    DTYPE: tl.constexpr = given.q.data.dtype.element_ty
    HAS_READERS: tl.constexpr = results.out is not None or results.gradient is not None
    segments = tl.cdiv(length, span)
    segment, unit = tl.program_id(0) % segments, tl.program_id(0) // segments
    batch, member = unit % batches, members + unit // batches * _MEMBER_FIELDS
    at = _Sequence(batch, tl.load(member), tl.load(member + 1), heads, queries, keys, features)
    state, value_dim = batch * states + tl.load(member + 2), given.v.columns

    sums = tl.zeros([TILE.value_dim, TILE.features], tl.float32)
    totals = tl.zeros([TILE.features], tl.float32)
    offsets = tl.full([TILE.features], FLOOR, tl.float32)
    for slot in range(0, merged + segment * merged_step):
        s, s_inside, z, z_inside = _state_addresses(
            earlier, slot * batches * states + state, features, value_dim, TILE
        )
        slot_offsets = tl.load(z + features, z_inside, FLOOR)
        raised = tl.maximum(offsets, slot_offsets)
        rescale, slot_rescale = tl.exp2(offsets - raised), tl.exp2(slot_offsets - raised)
        sums = sums * rescale[None, :] + tl.load(s, s_inside, 0.0) * slot_rescale[None, :]
        totals, offsets = totals * rescale + tl.load(z, z_inside, 0.0) * slot_rescale, raised

    rows = tl.arange(0, TILE.tokens)
    place, end = segment * span, tl.minimum((segment + 1) * span, length)
    while place < end:
        count = tl.minimum(end - place, TILE.tokens)
        live = rows < count
        if HAS_READERS:
            readers = _load_chunk(
                given, grad_output, at, first_reader + place + rows, live, REVERSED, REVERSED, TILE
            )
        if HAS_SOURCES:
            sources = _load_chunk(
                given, grad_output, at, first_source + place + rows, live, not REVERSED, REVERSED, TILE
            )
            log_phi = _log_features(given, sources, at, not REVERSED, TILE)
            fitting = _fitting(log_phi, offsets, count, 0)
            if fitting == 0:
                raised = tl.maximum(offsets, tl.max(tl.where(rows[:, None] == 0, log_phi, -INF), 0))
                shrink = tl.exp2(offsets - raised)
                sums, totals, offsets = sums * shrink[None, :], totals * shrink, raised
                fitting = _fitting(log_phi, offsets, count, 1)
            count = fitting
            b = tl.where(rows[:, None] < count, tl.exp2(log_phi - offsets[None, :]), 0.0)
            if HAS_READERS:
                live = rows < count
                _read(given, results, at, readers, live, sums, totals, offsets, sources, b, REVERSED, TILE)
            sums = _feature_product(tl.trans(sources.payload), b, sums, DTYPE)
            totals += tl.sum(b * sources.weight[:, None], 0)
        else:
            _read(given, results, at, readers, live, sums, totals, offsets, None, None, REVERSED, TILE)
        place += count

    if (segment >= first_kept) & (tl.load(member + 3) != 0):
        s, s_inside, z, z_inside = _state_addresses(
            final, (segment - first_kept) * batches * states + state, features, value_dim, TILE
        )
        tl.store(s, sums, s_inside)
        tl.store(z, totals, z_inside)
        tl.store(z + features, offsets, z_inside)
