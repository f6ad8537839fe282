"""A short causal convolution of each channel: out[t] = sum over j of weight[j] * x[t - (taps - 1) + j].

The state is the last `taps` inputs, oldest first, as [tap, channel]. A task is some channels of one sequence.
"""

import math
from dataclasses import dataclass

from ..codegen.code import Code, Matrix
from ..codegen.values import F32
from .rows import load_strided
from .streams import Arguments, Tokens


@dataclass(frozen=True)
class CausalConvolution:
    """Its `Arguments` are followed by the address of the weights, as [channel, tap]."""

    channels: int
    """A multiple of 16."""
    taps: int

    @property
    def state_floats(self) -> int:
        return self.taps * self.channels

    @property
    def tasks_per_stream(self) -> int:
        return self.channels // math.gcd(self.channels, 256)

    def emit(self, code: Code) -> None:
        arguments, taps, width = code.arguments(Arguments), self.taps, self.channels // self.tasks_per_stream
        stored, weights = code.pointer(code.word(), F32), code.matrix(taps, width)
        for task in code.tasks():
            tokens, first = (
                Tokens(code, arguments, task // self.tasks_per_stream),
                task % self.tasks_per_stream * width,
            )
            before, recent = (
                Matrix(x + first, self.channels, code.lanes) for x in (tokens.before, tokens.after)
            )
            for column in code.range(0, width, code.lanes):
                for tap in range(taps):
                    weights[tap, column] = load_strided(
                        stored + ((first + column) * taps + tap), taps, code.lanes
                    )
                    recent[tap, column] = before[tap, column]
            for token in code.range(0, tokens.count):
                x, out = tokens.input(token) + first, tokens.output(token) + first
                for column in code.range(0, width, code.lanes):
                    total = code.vector(-0.0)
                    for tap in range(taps):
                        value = recent[tap + 1, column] if tap + 1 < taps else x.load(column, code.lanes)
                        recent[tap, column] = value
                        total = value.fma(weights[tap, column], total)
                    out[column] = total
