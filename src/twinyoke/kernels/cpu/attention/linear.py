"""Linear attention: chunked on the matrix engine, or token by token on the vector engine.

Features are exponentials, so they are kept relative to an offset for each feature. With l the log2 of
a feature and m the offset:

    b[j, f] = 2^(l_k[j, f] - m[f])        a[i, f] = 2^(l_q[i, f] + m[f] - the maximum of that over f)
    S = sum_j v[j] b[j]^T     z = sum_j b[j]     out[i] = S a[i] / z . a[i]

m[f] is always l_k[j, f] of a key that the query sees, so the denominator is at least 1 and nothing
leaks from the future. A key that would exceed m by more than HEADROOM ends the chunk; the next chunk
starts with that key and raises m to it. A key with a huge value gets no headroom, or S would overflow.

A state is float32 [value_dim + 2, features]: the rows of S, then z, then m.
"""

import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from ..codegen.code import Code, Matrix, Word
from ..codegen.rows import Lookahead, Rows, Strided
from ..codegen.values import F32, I32, I64, Index, Value, Variable
from ..codegen.vector import LOG2_E, exp2, fill, lane_sums, reciprocal_or_zero, reduce, row_dots, store_rows
from ..matmul.microkernel import adding_to, multiply
from .operands import FLOOR, Operands, Sequence, Sizes, TileMover

HEADROOM = 30.0
HUGE = 2.0**60
"""Values up to this, times 2^HEADROOM, leave float32 room for sums of 2^37 terms."""

Features: TypeAlias = Literal["favor", "elu", "learned"]
"""FAVOR+; elu(x) + 1 = (1 + max(x, 0)) exp(min(x, 0)); or exp(x), of logs that the caller has computed."""


def plain_exponent(feature_map: Features, x: Value) -> Value:
    if feature_map != "elu":
        return x * LOG2_E
    return x.min(0.0).fma(LOG2_E, _elu_power(x).convert("sitofp", F32))


def _elu_power(x: Value) -> Value:
    """floor(log2(1 + max(x, 0))), as an integer. It stops at 126, so that 2 to minus it is a normal float."""
    return (((x.max(0.0) + 1.0).bits_as(I32) >> 23) - 127).min(126)


def elu_mantissa(x: Value) -> Value:
    """What `plain_exponent` leaves of 1 + max(x, 0). The offsets take the rest, so no product overflows."""
    return (x.max(0.0) + 1.0) * ((127 - _elu_power(x)) << 23).bits_as(F32)


class Widths(NamedTuple):
    features: int
    values: int


def lacks_headroom(
    code: Code, exponents: Matrix, offsets: Matrix, values: Matrix, rows: tuple[Index, Index], widths: Widths
) -> Value:
    """Whether, from rows[0] to rows[1], an exponent is too far above its offset for the largest value."""
    highest, largest = Variable(code.vector(-math.inf)), Variable(code.vector(0.0))
    for row in code.range(*rows):
        excesses = [exponents[row, at] - offsets[0, at] for at in range(0, widths.features, code.lanes)]
        sizes = [abs(values[row, at]) for at in range(0, widths.values, code.lanes)]
        highest.set(functools.reduce(Value.max, excesses, highest.get()))
        largest.set(functools.reduce(Value.max, sizes, largest.get()))
    headroom = (largest > HUGE).any().select(code.real(0.0), HEADROOM)
    return (highest > headroom).any()


class Pass(NamedTuple):
    """A run over `tokens` tokens, cut into segments of `span`, each a task of its own.

    With keys and queries it is causal attention; with keys alone it builds states; with queries alone
    it reads them. Segment s starts from the sum of the first `merged + s * merged_step` given states.
    """

    use_keys: Word
    use_queries: Word
    first_key: Word
    tokens: Word
    span: Word
    segments: Word
    given: Strided
    """States as [slot, batch row * groups + group, row, feature]."""
    merged: Word
    merged_step: Word
    result: Strided
    """Gets segment s's final state in slot s, unless its address is 0."""


class Arguments(NamedTuple):
    operands: Operands
    work: Pass
    heads: Word
    """The address of int64 (query head, key/value head) pairs."""
    bounds: Word
    """The address of int64 bounds: group g has pairs bounds[g] to bounds[g + 1], and one state."""
    groups: Word
    query_projection: Word
    """The address of float32 [features, dim], padded: log2 features are this times the query."""
    key_projection: Word
    """The same for keys, transposed to [dim, features]."""
    norm_weight: float
    """A key's log2 features are lowered by this times its squared norm."""


@dataclass(frozen=True)
class Linear:
    sizes: Sizes
    features: int
    """Padded as head sizes are."""
    feature_map: Features
    recurrent: bool

    def emit(self, code: Code) -> None:
        emitter = emitter_for(code, self)
        for task in code.tasks():
            emitter.task(task)


class Projections(NamedTuple):
    """Log2 features are a product, if the map has one, plus a bias, where -inf removes padding."""

    queries: Matrix
    keys: Matrix
    query_bias: Matrix
    key_bias: Matrix


def emitter_for(code: Code, source: Linear) -> "_Emitter":
    return (_Recurrent if source.recurrent else _Chunked)(code, source)


class _Emitter:
    """What both forms share: the state, and the loop over a segment."""

    def __init__(self, code: Code, source: Linear, chunk: int) -> None:
        self.code, self.sizes, self.features = code, source.sizes, source.features
        self.feature_map, self.projected = source.feature_map, source.feature_map == "favor"
        self.arguments = arguments = code.arguments(Arguments)
        self.chunk = chunk
        self.columns = range(0, self.features, code.lanes)
        dim, value_dim = self.sizes.dim, self.sizes.value_dim
        self.state = code.matrix(value_dim + 1, self.features)
        self.normaliser = self.state.offset(value_dim)
        self.offsets = code.matrix(1, self.features)
        self.line = code.matrix(1, self.features)
        self.factors = code.matrix(1, self.features)
        self.keys = code.matrix(chunk, dim)
        self.values = code.matrix(chunk, value_dim)
        self.real = code.scratch(chunk)
        self.key_features = code.matrix(chunk, self.features)
        padding = code.matrix(1, self.features)
        for column in self.columns:
            exists = code.lane_numbers(column) < arguments.work.given.columns.to(I32)
            padding[0, column] = exists.select(code.vector(0.0), -math.inf)
        self.projections = self.projections_at(0, padding, padding)

    def projections_at(self, offset: Index, query_bias: Matrix, key_bias: Matrix) -> Projections:
        code, arguments = self.code, self.arguments
        queries = Matrix(code.pointer(arguments.query_projection, F32) + offset, self.sizes.dim, code.lanes)
        keys = Matrix(code.pointer(arguments.key_projection, F32) + offset, self.features, code.lanes)
        return Projections(queries, keys, query_bias, key_bias)

    def step(self, sequence: Sequence, heads: tuple[Value, Value], token: Value, limit: Value) -> Value:
        """Process at least one and at most `limit` tokens, and return how many."""
        raise NotImplementedError

    def head(self, pair: Value, column: int = 0) -> Value:
        return self.code.pointer(self.arguments.heads, I64)[pair * 2 + column]

    def task(
        self, task: Value, projections: Projections | None = None, sequence: Sequence | None = None
    ) -> None:
        """The task may bring its own projections, and its own view of the tensors."""
        code, arguments, work = self.code, self.arguments, self.arguments.work
        self.projections = projections or self.projections
        unit, segment = task // work.segments, task % work.segments
        bounds = code.pointer(arguments.bounds, I64) + unit % arguments.groups
        heads = (bounds[0], bounds[1])
        sequence = sequence or Sequence(
            code, arguments.operands, self.sizes, unit // arguments.groups, self.head(heads[0], 1)
        )
        value_rows = arguments.operands.v.columns

        fill(code, self.state, self.sizes.value_dim + 1, self.features, 0.0)
        fill(code, self.offsets, 1, self.features, FLOOR)
        for slot in code.range(0, work.merged + segment * work.merged_step):
            self.merge(Rows.of(code, work.given, "float32", self.features, slot, unit), value_rows)

        token, stop = Variable(segment * work.span), ((segment + 1) * work.span).min(work.tokens)
        for _ in code.repeat_while(lambda: token < stop):
            token.set(token + self.step(sequence, heads, token.get(), (stop - token).min(self.chunk)))

        with code.when(work.result.address > 0):
            result = Rows.of(code, work.result, "float32", self.features, segment, unit)
            result.write_block(0, value_rows, self.state)
            result.write(value_rows, self.normaliser.start)
            result.write(value_rows + 1, self.offsets.start)

    def merge(self, other: Rows, value_rows: Value) -> None:
        """Add a stored state to this one."""
        other.read(value_rows + 1, self.line.start)
        self.raise_offsets(self.line)
        for column in self.columns:
            self.factors[0, column] = exp2(self.line[0, column] - self.offsets[0, column])
        for row in self.code.range(0, value_rows + 1):
            other.read(row, self.line.start)
            state_row = self.state.offset(row.equals(value_rows).select(self.sizes.value_dim, row))
            for column in self.columns:
                state_row[0, column] = self.line[0, column].fma(self.factors[0, column], state_row[0, column])

    def raise_offsets(self, to: Matrix) -> None:
        for column in self.columns:
            old = self.offsets[0, column]
            self.offsets[0, column] = new = old.max(to[0, column])
            self.factors[0, column] = exp2(old - new)
        for row in self.code.range(0, self.sizes.value_dim + 1):
            for column in self.columns:
                self.state[row, column] = self.state[row, column] * self.factors[0, column]

    def feature(self, exponent: Value, inputs: Matrix, row: Index, column: Index) -> Value:
        power = exp2(exponent)
        return power if self.feature_map != "elu" else power * elu_mantissa(inputs[row, column])

    def squares(self, row: Index) -> Value:
        """A vector whose lanes sum to a key's squared norm."""
        total = self.code.vector(0.0)
        for column in range(0, self.sizes.dim, self.code.lanes):
            total = self.keys[row, column].fma(self.keys[row, column], total)
        return total


class _Chunked(_Emitter):
    def __init__(self, code: Code, source: Linear) -> None:
        super().__init__(code, source, code.target.tile_columns)
        self.tile_columns = range(0, self.chunk, code.lanes)
        self.mover = TileMover(code, self.sizes)
        self.key_bias = code.matrix(1, self.chunk)
        self.queries = code.matrix(self.sizes.dim, self.chunk)
        self.query_features = code.matrix(self.features, self.chunk)
        self.scores = code.matrix(self.chunk, self.chunk)
        self.sums = code.matrix(self.sizes.value_dim, self.chunk)
        self.maxima, self.totals = code.matrix(1, self.chunk), code.matrix(1, self.chunk)

    def step(self, sequence: Sequence, heads: tuple[Value, Value], token: Value, limit: Value) -> Value:
        code, work = self.code, self.arguments.work
        count = Variable(limit)
        key = work.first_key + token
        following = key + self.chunk
        stop = following + work.use_keys * self.chunk
        self.lookahead = Lookahead(code, [sequence.k, sequence.v], following, stop)
        with code.when(work.use_keys > 0):
            sequence.read_keys(key, limit, self.chunk, self.keys, self.values, self.real)
            self.key_exponents()
            count.set(self.exponentiate_keys(limit))
        with code.when(work.use_queries > 0):
            for pair in code.range(*heads):
                q, out = sequence.q(self.head(pair)), sequence.out(self.head(pair))
                self.query_lookahead = Lookahead(code, [q, out], token + self.chunk, token + 2 * self.chunk)
                self.mover.read(q, token, count.get(), store_rows(self.queries))
                self.map_queries()
                self.read_state()
                with code.when(work.use_keys > 0):
                    self.attend_within(count.get())
                sequence.write_lse(self.head(pair), token, count.get(), self.maxima, self.totals)
                self.mover.write(out, token, count.get(), self.sums, self.totals)
        with code.when(work.use_keys > 0):
            self.absorb(count.get())
        return count.get()

    def key_exponents(self) -> None:
        code = self.code
        for first in code.range(0, self.chunk, code.lanes):
            bias = code.vector(0.0)
            if self.projected:
                norms = lane_sums([self.squares(first + i) for i in range(code.lanes)])
                bias -= norms * self.arguments.norm_weight
            self.key_bias[0, first] = (self.real.load(first, code.lanes) > 0.0).select(bias, -math.inf)

        def finish(row: Index, column: int, exponent: Value) -> None:
            exponent = exponent + self.key_bias.scalar(0, row)
            self.key_features[row, column] = exponent + self.projections.key_bias[0, column]

        if self.projected:
            shape = (self.chunk, self.features, self.sizes.dim)
            multiply(code, self.keys, self.projections.keys, shape, finish, lambda: self.lookahead.advance(2))
        else:
            for row in code.range(0, self.chunk):
                for column in self.columns:
                    finish(row, column, plain_exponent(self.feature_map, self.keys[row, column]))

    def exponentiate_keys(self, limit: Value) -> Value:
        """Turn exponents into features up to the first key that needs higher offsets; return how many."""
        code, widths = self.code, Widths(self.features, self.sizes.value_dim)

        def too_high(first: Index, stop: Index) -> Value:
            return lacks_headroom(code, self.key_features, self.offsets, self.values, (first, stop), widths)

        count = Variable(limit)
        with code.when(too_high(0, limit)):
            with code.when(too_high(0, 1)):  # A later key must not change even the rounding.
                self.raise_offsets(self.key_features)
            count.set(1)
            for _ in code.repeat_while(
                lambda: (count < limit) & ~too_high(count.get(), limit.min(count + 1))
            ):
                count.set(count + 1)
        for row in code.range(0, count):
            for column in self.columns:
                exponent = self.key_features[row, column] - self.offsets[0, column]
                self.key_features[row, column] = self.feature(exponent, self.keys, row, column)
        return count.get()

    def prefetch_queries(self) -> None:
        self.query_lookahead.advance(2)

    def map_queries(self) -> None:
        """Fill `query_features` with a, and `totals` with z . a."""
        code = self.code
        maxima = [Variable(code.vector(FLOOR)) for _ in self.tile_columns]
        shifts = self.line
        for column in self.columns:
            shifts[0, column] = self.offsets[0, column] + self.projections.query_bias[0, column]

        def finish(row: Index, column: int, exponent: Value) -> None:
            self.query_features[row, column] = exponent = exponent + shifts.scalar(0, row)
            maximum = maxima[column // code.lanes]
            maximum.set(maximum.max(exponent))

        if self.projected:
            shape = (self.features, self.chunk, self.sizes.dim)
            multiply(code, self.projections.queries, self.queries, shape, finish, self.prefetch_queries)
        else:
            for row in code.range(0, self.features):
                for column in self.tile_columns:
                    finish(row, column, plain_exponent(self.feature_map, self.queries[row, column]))

        totals = [Variable(code.vector(0.0)) for _ in self.tile_columns]
        for row in code.range(0, self.features):
            for total, maximum, column in zip(totals, maxima, self.tile_columns, strict=True):
                feature = self.feature(self.query_features[row, column] - maximum, self.queries, row, column)
                self.query_features[row, column] = feature
                total.set(feature.fma(self.normaliser.scalar(0, row), total))
        for total, maximum, column in zip(totals, maxima, self.tile_columns, strict=True):
            self.maxima[0, column], self.totals[0, column] = maximum, total

    def read_state(self) -> None:
        def finish(row: Index, column: int, product: Value) -> None:
            self.sums[row, column] = product

        shape = (self.sizes.value_dim, self.chunk, self.features)
        multiply(self.code, self.state, self.query_features, shape, finish, self.prefetch_queries)

    def attend_within(self, count: Value) -> None:
        """Add what each query gets from the keys of this chunk up to its own."""
        code = self.code
        totals = [Variable(self.totals[0, column]) for column in self.tile_columns]

        def keep_causal(row: Index, column: int, product: Value) -> None:
            visible = code.lane_numbers(column) >= code.integer(row).to(I32)
            self.scores[row, column] = score = visible.select(product, 0.0)
            total = totals[column // code.lanes]
            total.set(total + score)

        # Rows from `count` on still hold exponents. Only queries that will be dropped see them.
        shape = (self.chunk, self.chunk, self.features)
        multiply(code, self.key_features, self.query_features, shape, keep_causal)
        add = adding_to(self.sums)
        multiply(code, self.values.T, self.scores, (self.sizes.value_dim, self.chunk, count), add)
        for total, column in zip(totals, self.tile_columns, strict=True):
            self.totals[0, column] = total

    def absorb(self, count: Value) -> None:
        code, add, shape = self.code, adding_to(self.state), (self.sizes.value_dim, self.features, count)
        multiply(code, self.values.T, self.key_features, shape, add, self.lookahead.advance)
        totals = [Variable(code.vector(0.0)) for _ in self.columns]
        for row in code.range(0, count):
            for total, column in zip(totals, self.columns, strict=True):
                total.set(total + self.key_features[row, column])
        for total, column in zip(totals, self.columns, strict=True):
            add(self.sizes.value_dim, column, total)


class _Recurrent(_Emitter):
    """Causal only: one outer product into the state, and one matrix-vector product out of it."""

    def __init__(self, code: Code, source: Linear) -> None:
        super().__init__(code, source, 1)
        self.query = code.matrix(1, self.sizes.dim)
        self.result = code.matrix(1, self.sizes.value_dim)

    def step(self, sequence: Sequence, heads: tuple[Value, Value], token: Value, limit: Value) -> Value:
        sequence.read_keys(self.arguments.work.first_key + token, limit, 1, self.keys, self.values, self.real)
        with self.code.when(self.real[0] > 0.0):
            self.absorb()
        for pair in self.code.range(*heads):
            sequence.q(self.head(pair)).read(token, self.query.start)
            sequence.write_query_lse(self.head(pair), token, *self.read_state())
            sequence.out(self.head(pair)).write(token, self.result.start)
        return limit

    def absorb(self) -> None:
        code, features = self.code, self.key_features
        bias = reduce(self.squares(0), Value.__add__) * self.arguments.norm_weight
        for column in code.range(0, self.features, code.lanes):
            if self.projected:
                total = Variable(code.vector(0.0))
                for row in code.range(0, self.sizes.dim):
                    total.set(self.projections.keys[row, column].fma(self.keys.scalar(0, row), total))
                exponent = total - bias
            else:
                exponent = plain_exponent(self.feature_map, self.keys[0, column])
            features[0, column] = exponent + self.projections.key_bias[0, column]
        self.raise_offsets(features)
        for column in code.range(0, self.features, code.lanes):
            feature = self.feature(features[0, column] - self.offsets[0, column], self.keys, 0, column)
            self.normaliser[0, column] = self.normaliser[0, column] + feature
            for row in code.range(0, self.sizes.value_dim):
                self.state[row, column] = feature.fma(self.values.scalar(0, row), self.state[row, column])

    def read_state(self) -> tuple[Value, Value]:
        """Returns the denominator, as an exponent and a factor."""
        code, features = self.code, self.line
        maximum, total = Variable(code.vector(FLOOR)), Variable(code.vector(0.0))
        for column in code.range(0, self.features, code.lanes):
            if self.projected:
                exponent = row_dots(code, self.projections.queries.offset(column), self.query, self.sizes.dim)
            else:
                exponent = plain_exponent(self.feature_map, self.query[0, column])
            exponent = exponent + self.offsets[0, column]
            features[0, column] = exponent = exponent + self.projections.query_bias[0, column]
            maximum.set(maximum.max(exponent))
        highest = reduce(maximum.get(), Value.max)
        for column in code.range(0, self.features, code.lanes):
            features[0, column] = feature = self.feature(features[0, column] - highest, self.query, 0, column)
            total.set(feature.fma(self.normaliser[0, column], total))
        denominator = reduce(total.get(), Value.__add__)
        scale = reciprocal_or_zero(denominator)
        for row in code.range(0, self.sizes.value_dim, code.lanes):
            self.result[0, row] = row_dots(code, self.state.offset(row), features, self.features) * scale
        return highest, denominator
