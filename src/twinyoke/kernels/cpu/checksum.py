"""Checksums of memory, at the speed that it can be read. They detect change; they resist no adversary."""

from dataclasses import dataclass
from typing import NamedTuple

from .codegen.code import Code, Word
from .codegen.values import I8, I32, Value, Variable

PIECE_BYTES = 1 << 18
SUM_WORDS = 128
"""The size of one piece's checksum, in 32-bit words."""


class Arguments(NamedTuple):
    address: Word
    size: Word
    sums: Word


def _mix(state: Value, word: Value) -> Value:
    """One-to-one in either argument, so a change of one word always shows."""
    state = (state + word) * 0x2C1B3C6D
    return state.apply("xor", state >> 15)


@dataclass(frozen=True)
class Checksum:
    """A task sums one piece."""

    def emit(self, code: Code) -> None:
        args = code.arguments(Arguments)
        block, places = 4 * SUM_WORDS, range(0, SUM_WORDS, code.lanes)
        for task in code.tasks():
            start = code.pointer(args.address, I8) + task * PIECE_BYTES
            size = (args.size - task * PIECE_BYTES).min(PIECE_BYTES)
            states = [Variable(code.lane_numbers(place)) for place in places]
            for offset in code.range(0, size - (block - 1), block):
                for state, place in zip(states, places, strict=True):
                    state.set(_mix(state, (start + offset).view(I32).load(place, code.lanes)))
            for offset in code.range(size // block * block, size):
                states[0].set(_mix(states[0], start[offset].to(I32)))
            for state, place in zip(states, places, strict=True):
                code.pointer(args.sums, I32)[task * SUM_WORDS + place] = state
