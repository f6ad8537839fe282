"""The gradients of linear attention, as two scans of one form.

With the forward's lse taken off the queries' exponents, w[i, j] = a[i] . b[j] is a normalised weight. Its
gradient is g'[i] . v'[j], where g' = (g, -dots) and v' = (v, 1). The gradients are then

    at query i's log features:  a[i] * sum over j <= i of b[j] (g'[i] . v'[j])
    at key j's log features:    b[j] * sum over i >= j of a[i] (g'[i] . v'[j])
    at its value:               sum over i >= j of w[i, j] g[i]

So each scan has targets that read a state of the sources before them: queries and keys, or, from the last
token to the first, keys and queries. The sources' features are kept relative to offsets, and chunks are cut,
as in `linear.py`. An offset is that of a source which the target sees, so no target's feature exceeds 1.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..codegen.code import Code, Matrix, Word
from ..codegen.rows import Lookahead, Rows
from ..codegen.values import F32, I32, I64, Index, Value, Variable
from ..codegen.vector import exp2, fill, reduce, store_rows, transpose
from ..matmul.microkernel import adding_to, multiply
from .grad_output import Gradients, GradOutput, Queries, gradient_rows
from .linear import HEADROOM, Features, Widths, elu_mantissa, lacks_headroom, plain_exponent
from .operands import FLOOR, Operands, Sequence, Sizes


class Arguments(NamedTuple):
    operands: Operands
    grad_output: GradOutput
    gradients: Gradients
    heads: Word
    """The address of int64 (query head, key/value head) pairs."""
    batch: Word
    paired: Word
    """How many sources have a target at their own position: all queries if causal, and otherwise none."""
    features: Word
    projection: Word
    """The address of the keys' float32 [dim, features], padded, which gives log2 features."""
    back_projection: Word
    """The same, transposed."""
    query_sign: float
    """The queries' projection is the keys' times this."""
    norm_weight: float


@dataclass(frozen=True)
class LinearBackward:
    """A task is one head."""

    sizes: Sizes
    features: int
    feature_map: Features
    for_keys: bool

    @property
    def projected(self) -> bool:
        return self.feature_map == "favor"

    def emit(self, code: Code) -> None:
        emitter = _Emitter(code, self)
        for task in code.tasks():
            emitter.task(task)


class _Side:
    """A chunk of queries or of keys, in the order of the scan."""

    def __init__(self, code: Code, source: LinearBackward, chunk: int, is_keys: bool) -> None:
        self.is_keys = is_keys
        self.inputs = code.matrix(chunk, source.sizes.dim, skew=True)
        self.payloads = code.matrix(chunk, source.sizes.value_dim + code.lanes)
        """v' or g', padded with zeros."""
        self.biases = code.scratch(chunk)
        """Added to each token's exponents; -inf for one that is masked or absent."""
        self.features = code.matrix(chunk, source.features, skew=True)


class _Emitter:
    def __init__(self, code: Code, source: LinearBackward) -> None:
        self.code, self.source, self.sizes, self.features = code, source, source.sizes, source.features
        self.arguments = arguments = code.arguments(Arguments)
        self.chunk = chunk = code.target.tile_columns
        self.columns = range(0, self.features, code.lanes)
        dim, value_dim = self.sizes.dim, self.sizes.value_dim
        self.depth = value_dim + 4
        self.projection = Matrix(code.pointer(arguments.projection, F32), self.features, code.lanes)
        self.back_projection = Matrix(code.pointer(arguments.back_projection, F32), dim, code.lanes)
        self.sources = _Side(code, source, chunk, not source.for_keys)
        self.targets = _Side(code, source, chunk, source.for_keys)
        self.state = code.matrix(self.depth, self.features, skew=True)
        self.offsets, self.factors, self.padding = (code.matrix(1, self.features) for _ in range(3))
        self.transposed = code.matrix(max(value_dim + code.lanes, self.features), chunk)
        self.pairs = code.matrix(chunk, chunk)
        self.at_features = code.matrix(chunk, self.features, skew=True)
        self.at_values = code.matrix(value_dim, chunk)
        self.result = code.matrix(chunk, max(dim, value_dim))
        for column in self.columns:
            exists = code.lane_numbers(column) < arguments.features.to(I32)
            self.padding[0, column] = exists.select(code.vector(0.0), -math.inf)

    def task(self, task: Value) -> None:
        code, arguments, operands = self.code, self.arguments, self.arguments.operands
        pair, batch = code.pointer(arguments.heads, I64) + task // arguments.batch * 2, task % arguments.batch
        self.sequence = Sequence(code, operands, self.sizes, batch, pair[1])
        self.queries = Queries(code, operands, arguments.grad_output, self.sizes, batch, pair[0])
        self.dq, self.dk, self.dv = gradient_rows(code, arguments.gradients, self.sizes, batch, pair[0])
        fill(code, self.state, self.depth, self.features, 0.0)
        fill(code, self.offsets, 1, self.features, FLOOR)

        # Sources alone, then pairs, then targets alone.
        sources, targets = self.length(self.sources), self.length(self.targets)
        lead, done = sources - arguments.paired, Variable(code.integer(0))
        for _ in code.repeat_while(lambda: done < lead + targets):
            step = done.get()
            has_sources, has_targets = step < sources, step >= lead
            stop = has_targets.select(has_sources.select(sources, lead + targets), lead)
            count = Variable((stop - step).min(self.chunk))
            with code.when(has_sources):
                self.read(self.sources, step, count.get())
                count.set(self.map_sources(count.get()))
            with code.when(has_targets):
                self.read(self.targets, step - lead, count.get())
                self.map_targets()
                self.differentiate(step - lead, count.get(), has_sources)
                if self.source.for_keys:
                    self.differentiate_values(step - lead, count.get(), has_sources)
            with code.when(has_sources):
                shape = self.depth, self.features, count.get()
                multiply(code, self.sources.payloads.T, self.sources.features, shape, self.add_to_state)
            done.set(step + count)

    def add_to_state(self, row: Index, column: int, product: Value) -> None:
        self.state[row, column] = self.state[row, column] + product

    def length(self, side: _Side) -> Value:
        length: Value = self.arguments.operands.keys if side.is_keys else self.arguments.operands.queries
        return length

    def token(self, side: _Side, step: Value) -> Value:
        return self.length(side) - 1 - step if self.source.for_keys else step

    def read(self, side: _Side, first: Value, count: Value) -> None:
        """Leaves exponents in its `features`."""
        code, (dim, value_dim) = self.code, (self.sizes.dim, self.sizes.value_dim)
        x, payload = (self.sequence.k, self.sequence.v) if side.is_keys else (self.queries.q, self.queries.g)
        is_first = code.lane_numbers().equals(0)
        for row in code.range(0, self.chunk):
            token, present = self.token(side, first + row), Variable(row < count)
            if side.is_keys:
                with code.when(present):
                    present.set(self.sequence.is_real(token))
            with code.either(present) as (then, otherwise):
                with then:
                    x.read(token, side.inputs.at(row))
                    payload.read(token, side.payloads.at(row))
                    if side.is_keys:
                        squares = code.vector(0.0)
                        for column in range(0, dim if self.source.projected else 0, code.lanes):
                            squares = side.inputs[row, column].fma(side.inputs[row, column], squares)
                        bias = -reduce(squares, Value.__add__) * self.arguments.norm_weight
                        last = code.real(1.0)
                    else:
                        bias, last = -self.queries.lse[token], -self.queries.dots[token]
                    side.biases[row] = bias
                    side.payloads[row, value_dim] = is_first.select(last, 0.0)
                with otherwise:
                    x.clear(side.inputs.at(row))
                    payload.clear(side.payloads.at(row))
                    side.biases[row], side.payloads[row, value_dim] = -math.inf, code.vector(0.0)

        def finish(row: Index, column: int, exponent: Value) -> None:
            if self.source.projected and not side.is_keys:
                exponent = exponent * self.arguments.query_sign
            side.features[row, column] = exponent + side.biases[row] + self.padding[0, column]

        following = self.token(side, first + (2 * self.chunk - 1 if self.source.for_keys else self.chunk))
        lookahead = Lookahead(code, [x, payload], following, following + self.chunk)
        if self.source.projected:
            shape = self.chunk, self.features, dim
            multiply(code, side.inputs, self.projection, shape, finish, lambda: lookahead.advance(2))
        else:
            for row in code.range(0, self.chunk):
                lookahead.advance()
                for column in self.columns:
                    finish(row, column, plain_exponent(self.source.feature_map, side.inputs[row, column]))

    def elu_factor(self, side: _Side, row: Index, column: int) -> Value:
        if self.source.feature_map != "elu":
            return self.code.vector(1.0)
        return side.inputs[row, column].max(0.0) + 1.0

    def exponentiate(self, side: _Side, row: Index, column: int, exponent: Value) -> None:
        power = exp2(exponent.min(2 * HEADROOM))
        if self.source.feature_map == "elu":
            power *= elu_mantissa(side.inputs[row, column])
        side.features[row, column] = power

    def map_sources(self, limit: Value) -> Value:
        """Up to the first that needs higher offsets; returns how many. The others' features are zeros."""
        code, side = self.code, self.sources
        widths = Widths(self.features, self.sizes.value_dim + code.lanes)

        def is_too_high(first: Index, stop: Index) -> Value:
            return lacks_headroom(code, side.features, self.offsets, side.payloads, (first, stop), widths)

        count = Variable(limit)
        with code.when(is_too_high(0, limit)):
            for column in self.columns:
                old = self.offsets[0, column]
                self.offsets[0, column] = new = old.max(side.features[0, column])
                self.factors[0, column] = exp2(old - new)
            for row in code.range(0, self.depth):
                for column in self.columns:
                    self.state[row, column] = self.state[row, column] * self.factors[0, column]
            count.set(1)
            for _ in code.repeat_while(
                lambda: (count < limit) & ~is_too_high(count.get(), limit.min(count + 1))
            ):
                count.set(count + 1)
        for row in code.range(0, count):
            for column in self.columns:
                self.exponentiate(side, row, column, side.features[row, column] - self.offsets[0, column])
        fill(code, side.features.offset(count.get()), self.chunk - count, self.features, 0.0)
        return count.get()

    def map_targets(self) -> None:
        side = self.targets
        for row in self.code.range(0, self.chunk):
            for column in self.columns:
                self.exponentiate(side, row, column, side.features[row, column] + self.offsets[0, column])

    def pair_up(self, sources: Matrix, depth: int) -> None:
        """pairs[source, target] = their dot product, or 0 if unseen. The targets are in `transposed`."""
        code = self.code

        def finish(row: Index, column: int, product: Value) -> None:
            is_seen = code.lane_numbers(column) >= code.integer(row).to(I32)
            self.pairs[row, column] = is_seen.select(product, 0.0)

        multiply(code, sources, self.transposed, (self.chunk, self.chunk, depth), finish)

    def differentiate(self, first: Value, count: Value, has_sources: Value) -> None:
        code, sources, targets, sums = self.code, self.sources, self.targets, self.at_features

        def keep(row: Index, column: int, product: Value) -> None:
            sums[row, column] = product

        add = adding_to(sums)
        multiply(code, targets.payloads, self.state, (self.chunk, self.features, self.depth), keep)
        with code.when(has_sources):
            width = self.sizes.value_dim + code.lanes
            transpose(code, targets.payloads, self.chunk, width, store_rows(self.transposed))
            self.pair_up(sources.payloads, self.depth)
            multiply(code, self.pairs.T, sources.features, (self.chunk, self.features, self.chunk), add)
        for row in code.range(0, self.chunk):
            total = code.vector(0.0)
            for column in self.columns:
                sums[row, column] = part = sums[row, column] * targets.features[row, column]
                total += part
                if not self.source.projected:
                    self.result[row, column] = part / self.elu_factor(targets, row, column)
            targets.biases[row] = reduce(total, Value.__add__) * (-2 * self.arguments.norm_weight)

        def project_back(row: Index, column: int, product: Value) -> None:
            if targets.is_keys:  # Add the gradient of FAVOR+'s term -|k|^2 / 2.
                product = targets.inputs[row, column].fma(targets.biases[row], product)
            self.result[row, column] = (
                product * (1.0 if targets.is_keys else self.arguments.query_sign) * math.log(2)
            )

        if self.source.projected:
            shape = (self.chunk, self.sizes.dim, self.features)
            multiply(code, sums, self.back_projection, shape, project_back)
        self.write(self.dk if targets.is_keys else self.dq, first, count)

    def differentiate_values(self, first: Value, count: Value, has_sources: Value) -> None:
        code, sums, value_dim = self.code, self.at_values, self.sizes.value_dim

        def keep(row: Index, column: int, product: Value) -> None:
            sums[row, column] = product

        add = adding_to(sums)
        transpose(code, self.targets.features, self.chunk, self.features, store_rows(self.transposed))
        multiply(code, self.state, self.transposed, (value_dim, self.chunk, self.features), keep)
        with code.when(has_sources):
            self.pair_up(self.sources.features, self.features)
            multiply(code, self.sources.payloads.T, self.pairs, (value_dim, self.chunk, self.chunk), add)
        transpose(code, sums, value_dim, self.chunk, store_rows(self.result))
        self.write(self.dv, first, count)

    def write(self, into: Rows, first: Value, count: Value) -> None:
        for row in self.code.range(0, count):
            into.write(self.token(self.targets, first + row), self.result.at(row))
