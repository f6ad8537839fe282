"""What the softmax kernels share to leave out keys whose weights are negligible.

A query drops each key whose score lies more than a cutoff below its running maximum. That maximum never
exceeds the true one, and it depends only on the keys that the query sees. A tile lists the keys that any of
its queries keeps, and visits only those. A dropped key has a weight of exactly zero whether it is listed or
not, so no query's result depends on the other queries of its tile.
"""

import math
import struct
from collections.abc import Callable, Iterator

from ..codegen.code import Code
from ..codegen.values import F32, I32, I64, Index, Value, Variable
from .operands import FLOOR


def cutoff_word(threshold: float) -> int:
    """For a table of words: the bits of the float32 log2(threshold), or 0 to keep every key."""
    if not threshold:
        return 0
    return int(struct.unpack("I", struct.pack("f", math.log2(threshold) or -0.0))[0])


def cutoff_of(word: Value) -> Value:
    return word.equals(0).select(-math.inf, word.to(I32).bits_as(F32))


def floor_of(maximum: Value, cutoff: Value) -> Value:
    """Scores below it are dropped. Those of hidden keys, at -inf, always are. A NaN never is."""
    return (maximum + cutoff).max(FLOOR)


class Picks:
    """A list of indices, made without a branch for each."""

    def __init__(self, code: Code, most: int) -> None:
        self._code, self.indices = code, code.scratch(most + 1, I64)

    def find(self, candidates: Index, is_wanted: Callable[[Value], Value]) -> Value:
        """List the wanted ones among the first `candidates`, and return how many they are."""
        count = Variable(self._code.integer(0))
        unrolled = math.gcd(candidates, 8) if isinstance(candidates, int) else 1
        for first in self._code.range(0, candidates, unrolled):
            for index in (first + step for step in range(unrolled)):
                self.indices[count] = index
                count.set(count + is_wanted(index).convert("zext", I64))
        return count.get()

    def find_lanes(self, candidates: int, are_wanted: Callable[[Value], Value]) -> Value:
        """The same, where `are_wanted` judges a vector of candidates from the index that it is given."""
        code, count = self._code, Variable(self._code.integer(0))
        for first in code.range(0, candidates, code.lanes):
            bits = are_wanted(first).bitmask()
            for lane in range(code.lanes):
                self.indices[count] = first + lane
                count.set(count + ((bits >> lane) & 1))
        return count.get()


def first_then_backwards(code: Code, start: Value, stop: Value, step: int) -> Iterator[tuple[Value, Value]]:
    """Each of range(start, stop, step), with the one that is visited next.

    The largest weights are mostly on the first keys and on the nearest. In this order a running maximum is
    soon the true one.
    """
    count = ((stop - start).max(0) + (step - 1)) // step
    for done in code.range(0, count):
        yield start + done.equals(0).select(0, count - done) * step, start + (count - done - 1) * step
