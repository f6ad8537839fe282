"""Linear attention with the gated delta rule (Yang, Kautz and Hatamizadeh, "Gated Delta Networks").

A head's state S is [key size, value size]. A token with the log decay g <= 0 and the rate b does

    S = exp(g) S;   u = b (v - S^T k);   S = S + k u^T;   out = S^T q.

The recurrent form does just that, in two passes over S. The chunked form gives the same for CHUNK tokens by
matrix products. With G[t] the sum of g up to token t, and S the state before the chunk,

    u[t] = b[t] (v[t] - exp(G[t]) S^T k[t] - sum over s < t of exp(G[t] - G[s]) (k[t] . k[s]) u[s])
    out[t] = exp(G[t]) S^T q[t] + sum over s <= t of exp(G[t] - G[s]) (q[t] . k[s]) u[s]
    S = exp(G[last]) S + sum over s of exp(G[last] - G[s]) k[s] u[s]^T.

Every exponent is at most 0, so nothing overflows. A task is one value head of one sequence.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..codegen import elementary
from ..codegen.code import Code, Matrix
from ..codegen.values import Index, Pointer, Value, Variable
from ..codegen.vector import store_rows, transpose
from ..matmul.microkernel import multiply, storing_in
from .streams import Arguments, Tokens

CHUNK = 16
"""The work within a chunk grows with its square, and 16 rows already fill the microkernel's tiles."""
_NEGLIGIBLE = -60.0
"""A log decay below this counts as -inf. Products with such factors would be subnormal, which is slow."""


def reference(
    q: Any, k: Any, v: Any, log_decay: Any, rate: Any, state: Any
) -> tuple[NDArray[Any], NDArray[Any]]:
    """For one head, with a row for each token. Returns the outputs and the last state."""
    outputs = []
    for query, key, value, g, b in zip(q, k, v, log_decay, rate, strict=True):
        state = np.exp(g) * state
        state = state + np.outer(key, b * (value - key @ state))
        outputs.append(query @ state)
    return np.array(outputs), state


class _Token(NamedTuple):
    q: Pointer
    k: Pointer
    v: Pointer
    log_decay: Value
    rate: Value
    out: Pointer


@dataclass(frozen=True)
class GatedDelta:
    """A row of the input has all queries, keys, values, log decays and rates. Sizes are multiples of 16."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    @property
    def state_floats(self) -> int:
        return self.value_heads * self.key_size * self.value_size

    @property
    def tasks_per_stream(self) -> int:
        return self.value_heads

    def emit(self, code: Code) -> None:
        arguments, emitter = code.arguments(Arguments), _Emitter(code, self)
        for task in code.tasks():
            emitter.task(Tokens(code, arguments, task // self.value_heads), task % self.value_heads)


def _decay(log: Value) -> Value:
    return (log < _NEGLIGIBLE).select(0.0, elementary.exp(log))


class _Emitter:
    def __init__(self, code: Code, shape: GatedDelta) -> None:
        self.code, self.shape = code, shape
        self.width = math.gcd(shape.value_size, 4 * code.lanes)
        """Of a strip of the state, whose sums stay in registers."""
        self.columns = range(0, self.width, code.lanes)

    def task(self, tokens: Tokens, head: Value) -> None:
        code, shape, self.tokens, self.head = self.code, self.shape, tokens, head
        before, after = (
            Matrix(states + head * (shape.key_size * shape.value_size), shape.value_size, code.lanes)
            for states in (tokens.before, tokens.after)
        )
        for row in code.range(0, shape.key_size):  # In the order of memory, which the strips below are not.
            for column in range(0, shape.value_size, code.lanes):
                after[row, column] = before[row, column]
        whole = tokens.count - tokens.count % CHUNK
        for first in code.range(0, whole, CHUNK):
            self.chunk(first, after)
        for number in code.range(whole, tokens.count):
            self.step(self.token(number), after)

    def token(self, number: Index) -> _Token:
        shape, head, row = self.shape, self.head, self.tokens.input(number)
        keys, values = shape.key_heads * shape.key_size, shape.value_heads * shape.value_size
        query = row + head // (shape.value_heads // shape.key_heads) * shape.key_size
        gates, start = row + (2 * keys + values) + head, head * shape.value_size
        out = self.tokens.output(number) + start
        return _Token(query, query + keys, row + (2 * keys + start), gates[0], gates[shape.value_heads], out)

    def step(self, token: _Token, state: Matrix) -> None:
        code, shape, decay = self.code, self.shape, _decay(token.log_decay)
        for left in code.range(0, shape.value_size, self.width):
            strip = state.offset(0, left)
            recalled, read = (
                {column: Variable(code.vector(0.0)) for column in self.columns} for _ in range(2)
            )
            for row in code.range(0, shape.key_size):
                for column, total in recalled.items():
                    total.set(strip[row, column].fma(token.k[row], total))
            updates = {
                column: total.fma(-decay, token.v.load(left + column, code.lanes)) * token.rate
                for column, total in recalled.items()
            }
            for row in code.range(0, shape.key_size):
                key, query = token.k[row], token.q[row]
                for column, total in read.items():
                    strip[row, column] = new = updates[column].fma(key, strip[row, column] * decay)
                    total.set(new.fma(query, total))
            for column, total in read.items():
                token.out[left + column] = total.get()

    def chunk(self, first: Value, state: Matrix) -> None:
        code, key_size, value_size = self.code, self.shape.key_size, self.shape.value_size
        rows, transposed_keys = code.matrix(2 * CHUNK, key_size, skew=True), code.matrix(key_size, CHUNK)
        """`rows` has the keys, then the queries; and so have their products with the state and the keys."""
        read, dots = code.matrix(2 * CHUNK, value_size), code.matrix(2 * CHUNK, CHUNK)
        # logs[t, s] = G[t] - G[s]. It is summed up directly: after a strong decay, the difference would
        # cancel.
        logs, from_start = code.matrix(CHUNK, CHUNK), code.scratch(CHUNK)
        since = {column: Variable(code.vector(0.0)) for column in range(0, CHUNK, code.lanes)}
        total = Variable(code.real(0.0))
        for t in code.range(0, CHUNK):
            token = self.token(first + t)
            for column in range(0, key_size, code.lanes):
                rows[t, column], rows[t + CHUNK, column] = (
                    x.load(column, code.lanes) for x in (token.k, token.q)
                )
            for column, log in since.items():
                log.set((code.lane_numbers(column - t) < 0).select(log + token.log_decay, 0.0))
                logs[t, column] = log.get()
            total.set(total + token.log_decay)
            from_start[t] = _decay(total.get())

        def store_dot(row: Index, column: int, dot: Value) -> None:
            dots[row, column] = dot * _decay(logs[row % CHUNK, column])

        transpose(code, rows, CHUNK, key_size, store_rows(transposed_keys))
        multiply(code, rows, transposed_keys, (2 * CHUNK, CHUNK, key_size), store_dot)
        multiply(code, rows, state, (2 * CHUNK, value_size, key_size), storing_in(read))
        for t in code.range(0, CHUNK):
            self.substitute(t, self.token(first + t), from_start[t], read, dots)

        for column in range(0, CHUNK, code.lanes):
            to_end = _decay(logs[CHUNK - 1, column])
            for row in code.range(0, key_size):
                transposed_keys[row, column] = transposed_keys[row, column] * to_end
        decay = from_start[CHUNK - 1]

        def update(row: Index, column: int, product: Value) -> None:
            state[row, column] = state[row, column].fma(decay, product)

        multiply(code, transposed_keys, read, (key_size, value_size, CHUNK), update)

    def substitute(self, t: Value, token: _Token, decay: Value, read: Matrix, dots: Matrix) -> None:
        """Write the token's output, and replace row t of `read` by u[t]. The rows before it hold theirs."""
        code = self.code
        for left in code.range(0, self.shape.value_size, self.width):
            strip = read.offset(0, left)
            sums = [{x: Variable(strip[row, x] * decay) for x in self.columns} for row in (t, t + CHUNK)]
            for s in code.range(0, t):
                for row, totals in zip((t, t + CHUNK), sums, strict=True):
                    for column, total in totals.items():
                        total.set(strip[s, column].fma(dots.scalar(row, s), total))
            for column in self.columns:
                strip[t, column] = u = (
                    token.v.load(left + column, code.lanes) - sums[0][column]
                ) * token.rate
                token.out[left + column] = u.fma(dots.scalar(t + CHUNK, t), sums[1][column])
