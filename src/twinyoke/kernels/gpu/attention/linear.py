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
with that source and raises m to it. A source with a huge u or w gets no headroom, or S would overflow.

A state is float32 [value_dim + 2, features]: the rows of S (`sums`), then z (`totals`), then m (`offsets`).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..language import FLOOR, INF, LOG2_E, End, Strided, flat, kernel, load_rows, real_keys, store_rows
from .softmax import normalise
from .softmax_backward import GradOutput

HEADROOM = tl.constexpr(40.0)
HUGE = tl.constexpr(2.0**50)
"""Payloads up to this, times 2^HEADROOM, leave float32 room for sums of 2^37 terms."""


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


class _Directions(NamedTuple):
    rounded: Any
    remainder: Any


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
def _load_directions(given: Operands, at: _Sequence, TILE: tl.constexpr) -> _Directions:
    rows, zero = tl.arange(0, TILE.features), tl.zeros([], tl.int32)
    if given.directions is None:
        result = _Directions(zero, zero)
    else:
        rounded = load_rows(given.directions, zero, zero, rows, rows < at.features, TILE.dim)
        remainder = load_rows(given.directions, zero, zero + 1, rows, rows < at.features, TILE.dim)
        result = _Directions(rounded, remainder)
    return result


@triton.jit
def _log_features(
    given: Operands, directions: _Directions, chunk: _Chunk, at: _Sequence,
    IS_KEY: tl.constexpr, TILE: tl.constexpr, BY_FEATURE: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """[tokens, features]. BY_FEATURE has the warps divide the features among them, and not the tokens.

    A query's squared norm is a factor of both numerator and denominator, so it is left out.
    """
    x, wide, log_divisor = chunk.inputs, chunk.inputs.to(tl.float32), chunk.log_divisor
    if given.directions is None:
        log_phi = tl.where(wide > 0, tl.log2(1 + wide), wide * LOG2_E) - log_divisor[:, None]
    else:
        HAS_REMAINDER: tl.constexpr = x.dtype != tl.float32  # An exponent's error grows with the size of x.
        if BY_FEATURE:
            log_phi = _product(directions.rounded, tl.trans(x))
            if HAS_REMAINDER:
                log_phi = _product(directions.remainder, tl.trans(x), log_phi)
            log_phi = tl.trans(log_phi)
        else:
            log_phi = _product(x, tl.trans(directions.rounded))
            if HAS_REMAINDER:
                log_phi = _product(x, tl.trans(directions.remainder), log_phi)
        if IS_KEY:
            log_divisor += tl.sum(wide * wide, 1) * (given.k_scale * given.k_scale * (LOG2_E / 2))
        log_phi = log_phi * ((given.k_scale if IS_KEY else given.q_scale) * LOG2_E) - log_divisor[:, None]
    if TILE.padded_features:
        log_phi = tl.where(tl.arange(0, TILE.features)[None, :] < at.features, log_phi, -INF)
    return log_phi


@triton.jit
def _input_gradient(
    given: Operands, directions: _Directions, x: tl.tensor, slopes: tl.tensor, IS_KEY: tl.constexpr
) -> tl.tensor:
    """The gradient at x, from `slopes`, the gradient at the natural logarithms of x's features."""
    if given.directions is None:
        result = slopes / (1 + tl.maximum(x.to(tl.float32), 0.0))
    else:
        result = _feature_product(slopes, directions.rounded, None, x.dtype)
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
def _fitting(
    log_phi: tl.tensor, offsets: tl.tensor, headroom: tl.tensor, most: tl.tensor, skipped: tl.constexpr
) -> tl.tensor:
    """How many sources lie within their headroom, up to `most`. The first `skipped` count as within it."""
    rows = tl.arange(0, log_phi.shape[0])
    over = (tl.max(log_phi - offsets[None, :], 1) > headroom) & (rows >= skipped)
    return tl.minimum(tl.min(tl.where(over, rows, most), 0), most)


@triton.jit
def _read(
    given: Operands, results: Results, at: _Sequence, directions: _Directions, readers: _Chunk,
    live: tl.tensor, sums: tl.tensor, totals: tl.tensor, offsets: tl.tensor, sources: _Chunk, b: tl.tensor,
    REVERSED: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Store the readers' results. `sources` and `b` are None if they see only the state."""
    DTYPE: tl.constexpr = given.q.data.dtype.element_ty
    rows = tl.arange(0, TILE.tokens)
    seen = rows[None, :] <= rows[:, None]
    log_phi = _log_features(given, directions, readers, at, REVERSED, TILE) + offsets[None, :]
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
        gradient = _input_gradient(given, directions, readers.inputs, slopes, REVERSED)
        store_rows(results.gradient, at.batch, at.head, readers.tokens, live, gradient)


@triton.jit
def _locate(
    members: tl.tensor, segments: tl.tensor, states: tl.tensor,
    batches: tl.tensor, heads: tl.tensor, queries: tl.tensor, keys: tl.tensor, features: tl.tensor,
) -> Any:  # fmt: skip
    """This program's segment and sequence, its state's number in a slot, and whether it keeps that state."""
    segment, unit = tl.program_id(0) % segments, tl.program_id(0) // segments
    batch, member = unit % batches, members + unit // batches * _MEMBER_FIELDS
    at = _Sequence(batch, tl.load(member), tl.load(member + 1), heads, queries, keys, features)
    return segment, at, batch * states + tl.load(member + 2), tl.load(member + 3) != 0


@triton.jit
def _empty_state(TILE: tl.constexpr) -> Any:
    sums = tl.zeros([TILE.value_dim, TILE.features], tl.float32)
    return sums, tl.zeros([TILE.features], tl.float32), tl.full([TILE.features], FLOOR, tl.float32)


@triton.jit
def _store_state(
    states: tl.tensor, number: tl.tensor, sums: tl.tensor, totals: tl.tensor, offsets: tl.tensor,
    features: tl.tensor, value_dim: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    s, s_inside, z, z_inside = _state_addresses(states, number, features, value_dim, TILE)
    tl.store(s, sums, s_inside)
    tl.store(z, totals, z_inside)
    tl.store(z + features, offsets, z_inside)


@kernel
def summarise(
    given: Operands, grad_output: GradOutput, members: tl.tensor, slots: tl.tensor, first_slot: int,
    states: int, first_source: int, length: int, span: int,
    batches: int, heads: int, queries: int, keys: int, features: tl.tensor,
    REVERSED: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Leave the state of segment s alone in slot first_slot + s. Its m is the largest l of any source.

    A program takes one member, one batch row, and one segment of `span` among `length` places. `slots` is
    [slots, batches, states, ...]. With no readers this is an online softmax, in which features play the
    queries. So they are the rows here, and each one's maximum stays within a warp.
    """
    DTYPE: tl.constexpr = given.q.data.dtype.element_ty
    segment, at, state, _keeps = _locate(
        members, tl.cdiv(length, span), states, batches, heads, queries, keys, features
    )
    sums, totals, offsets = _empty_state(TILE)
    sums, end = tl.trans(sums), tl.minimum((segment + 1) * span, length)
    directions = _load_directions(given, at, TILE)
    for place in range(segment * span, end, TILE.tokens):
        places = place + tl.arange(0, TILE.tokens)
        sources = _load_chunk(
            given, grad_output, at, first_source + places, places < end, not REVERSED, REVERSED, TILE
        )
        log_phi = tl.trans(_log_features(given, directions, sources, at, not REVERSED, TILE, BY_FEATURE=True))
        raised = tl.maximum(offsets, tl.max(log_phi, 1))
        b, shrink = tl.exp2(log_phi - raised[:, None]), tl.exp2(offsets - raised)
        sums = _feature_product(b, sources.payload, sums * shrink[:, None], DTYPE)
        totals, offsets = totals * shrink + tl.sum(b * sources.weight[None, :], 1), raised
    number = (first_slot + segment) * batches * states + state
    _store_state(slots, number, tl.trans(sums), totals, offsets, features, given.v.columns, TILE)


@triton.jit
def _advance(
    given: Operands, grad_output: GradOutput, results: Results, at: _Sequence, directions: _Directions,
    first_source: tl.tensor, first_reader: tl.tensor, count: tl.tensor,
    sums: tl.tensor, totals: tl.tensor, offsets: tl.tensor,
    CHECKED: tl.constexpr, REVERSED: tl.constexpr, TILE: tl.constexpr,
) -> Any:  # fmt: skip
    """Take a chunk of `count` places, and give their number and the state. If CHECKED, it may take fewer."""
    rows = tl.arange(0, TILE.tokens)
    readers = _load_chunk(given, grad_output, at, first_reader + rows, rows < count, REVERSED, REVERSED, TILE)
    sources = _load_chunk(
        given, grad_output, at, first_source + rows, rows < count, not REVERSED, REVERSED, TILE
    )
    log_phi = _log_features(given, directions, sources, at, not REVERSED, TILE)
    if CHECKED:
        sizes = tl.maximum(tl.max(tl.abs(sources.payload.to(tl.float32)), 1), tl.abs(sources.weight))
        headroom = tl.where(sizes > HUGE, 0.0, HEADROOM)
        fitting = _fitting(log_phi, offsets, headroom, count, 0)
        if fitting == 0:
            raised = tl.maximum(offsets, tl.max(tl.where(rows[:, None] == 0, log_phi, -INF), 0))
            shrink = tl.exp2(offsets - raised)
            sums, totals, offsets = sums * shrink[None, :], totals * shrink, raised
            fitting = _fitting(log_phi, offsets, headroom, count, 1)
        count = fitting
    live = rows < count
    b = tl.exp2(log_phi - offsets[None, :])
    if CHECKED:
        b = tl.where(live[:, None], b, 0.0)
    _read(given, results, at, directions, readers, live, sums, totals, offsets, sources, b, REVERSED, TILE)
    sums = _feature_product(tl.trans(sources.payload), b, sums, given.q.data.dtype.element_ty)
    return count, sums, totals + tl.sum(b * sources.weight[:, None], 0), offsets


@kernel
def sweep(
    given: Operands, grad_output: GradOutput, results: Results, members: tl.tensor,
    slots: tl.tensor, merged: int, filled: int, final: tl.tensor, keeping: int, states: int,
    first_source: int, first_reader: int, length: int, span: int,
    batches: int, heads: int, queries: int, keys: int, features: tl.tensor,
    HAS_SOURCES: tl.constexpr, REVERSED: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Give the readers' results. Programs and `slots` are as in `summarise`.

    Each segment starts from the sum of the first `merged` slots. With sources, the slots after those, up to
    `filled`, hold the segments' own states, and it adds the ones before its own. The segment numbered
    `keeping` leaves its last state in `final`.
    """
    segment, at, state, keeps = _locate(
        members, tl.cdiv(length, span), states, batches, heads, queries, keys, features
    )
    value_dim, own_slot = given.v.columns, merged + segment if HAS_SOURCES else merged
    sums, totals, offsets = _empty_state(TILE)
    for slot in range(0, own_slot):
        s, s_inside, z, z_inside = _state_addresses(
            slots, slot * batches * states + state, features, value_dim, TILE
        )
        slot_offsets = tl.load(z + features, z_inside, FLOOR)
        raised = tl.maximum(offsets, slot_offsets)
        rescale, slot_rescale = tl.exp2(offsets - raised), tl.exp2(slot_offsets - raised)
        sums = sums * rescale[None, :] + tl.load(s, s_inside, 0.0) * slot_rescale[None, :]
        totals, offsets = totals * rescale + tl.load(z, z_inside, 0.0) * slot_rescale, raised

    directions = _load_directions(given, at, TILE)
    place, end = segment * span, tl.minimum((segment + 1) * span, length)
    if not HAS_SOURCES:
        for first in range(place, end, TILE.tokens):
            places = first + tl.arange(0, TILE.tokens)
            live = places < end
            readers = _load_chunk(
                given, grad_output, at, first_reader + places, live, REVERSED, REVERSED, TILE
            )
            _read(
                given,
                results,
                at,
                directions,
                readers,
                live,
                sums,
                totals,
                offsets,
                None,
                None,
                REVERSED,
                TILE,
            )
    else:
        # Once the segment's largest l is within the headroom, no chunk can end early. The rest is then a
        # counted loop, whose loads Triton pipelines. Huge payloads show in the segment's own sums.
        peaks = tl.full([TILE.features], INF, tl.float32)
        if TILE.stages > 1 and own_slot < filled:
            own_s, own_s_inside, own, own_inside = _state_addresses(
                slots, own_slot * batches * states + state, features, value_dim, TILE
            )
            largest = tl.max(tl.abs(tl.load(own_s, own_s_inside, 0.0)))
            largest = tl.maximum(largest, tl.max(tl.abs(tl.load(own, own_inside, 0.0))))
            peaks = tl.where(largest > HUGE, INF, tl.load(own + features, own_inside, FLOOR))
        while (place < end) & (tl.max(tl.where(peaks == INF, INF, peaks - offsets), 0) > HEADROOM):
            count, sums, totals, offsets = _advance(
                given, grad_output, results, at, directions, first_source + place, first_reader + place,
                tl.minimum(end - place, TILE.tokens), sums, totals, offsets, True, REVERSED, TILE,
            )  # fmt: skip
            place += count
        if TILE.stages > 1:
            for first in range(place, end, TILE.tokens):
                _count, sums, totals, _offsets = _advance(
                    given, grad_output, results, at, directions, first_source + first, first_reader + first,
                    end - first, sums, totals, offsets, False, REVERSED, TILE,
                )  # fmt: skip
        if (segment == keeping) & keeps:
            _store_state(final, state, sums, totals, offsets, features, value_dim, TILE)
