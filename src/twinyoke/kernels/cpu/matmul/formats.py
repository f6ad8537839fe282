"""ggml's block formats, and how to read a block of several rows into vectors that hold a row in each lane.

Every format is read as groups of unsigned bytes u, where a weight is scale * (u - zero) - minimum.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..codegen.values import F16, F32, I8, I16, I32, Pointer, Value

_INTERLEAVED_ROWS = 8
"""On x86, ggml stores the blocks of 8 rows together, taking 8 bytes from each in turn."""
_NIBBLES, _LOW_BITS = 0x0F0F0F0F, 0x01010101


class Group(NamedTuple):
    words: list[Value]
    """Each lane of each holds four consecutive bytes."""
    scale: Value
    minimum: Value | None = None


@dataclass(frozen=True)
class BlockFormat:
    block: int
    block_bytes: int
    group: int
    """Weights that share a scale."""
    zero: int
    bits: int
    has_minimum: bool
    read: Callable[[Sequence[Pointer]], Iterator[Group]]
    """Takes the address of each row's block; or, if interleaved, of every eighth's."""
    interleaved: int = 1
    """How many rows have their blocks stored together."""


def _joined(parts: Sequence[Value]) -> Value:
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [low.shuffle(high, range(2 * (low.lanes or 1))) for low, high in pairs]
    return parts[0]


def _words(rows: Sequence[Pointer], offset: int, count: int = 4) -> list[Value]:
    """`count` words of each row, transposed. Loads do the part that crosses 128-bit lanes."""
    lanes = len(rows)

    def unpacked(a: Value, b: Value, pattern: tuple[int, ...]) -> Value:
        return a.shuffle(b, [base + i % 4 + i // 4 * lanes for base in range(0, lanes, 4) for i in pattern])

    words = []
    for start in range(offset, offset + 4 * count, 16):
        a, b, c, d = (_joined([(row + start).view(I32).load(0, 4) for row in rows[i::4]]) for i in range(4))
        for pattern in ((0, 4, 1, 5), (2, 6, 3, 7)):
            first, second = unpacked(a, b, pattern), unpacked(c, d, pattern)
            words += [unpacked(first, second, (0, 1, 4, 5)), unpacked(first, second, (2, 3, 6, 7))]
    return words


def _interleaved_words(blocks: Sequence[Pointer], offset: int, count: int) -> list[Value]:
    words = []
    for start in range(offset, offset + 32 * count, 64):
        both = _joined([(block + start).view(I32).load(0, 16) for block in blocks])
        words += [both.shuffle(both, range(first, 16 * len(blocks), 2)) for first in range(2)]
    return words


def _interleaved_halves(blocks: Sequence[Pointer], offset: int) -> Value:
    return _joined([(block + offset).view(F16).load(0, 8) for block in blocks]).to(F32)


def _half(word: Value) -> Value:
    return word.to(I16).bits_as(F16).to(F32)


def _real(integers: Value) -> Value:
    return integers.convert("sitofp", F32)


def _nibbles(words: Sequence[Value], half: int) -> list[Value]:
    return [(word >> 4 * half) & _NIBBLES for word in words]


def _q8_0(rows: Sequence[Pointer]) -> Iterator[Group]:
    yield Group([word.apply("xor", -0x7F7F7F80) for word in _words(rows, 2, 8)], _half(_words(rows, 0)[0]))


def _q4_0(rows: Sequence[Pointer]) -> Iterator[Group]:
    words = _words(rows, 2)
    yield Group(_nibbles(words, 0) + _nibbles(words, 1), _half(_words(rows, 0)[0]))


def _q4_0_interleaved(blocks: Sequence[Pointer]) -> Iterator[Group]:
    """Its nibbles are signed."""
    words = [word.apply("xor", -0x77777778) for word in _interleaved_words(blocks, 16, 4)]
    yield Group(_nibbles(words, 0) + _nibbles(words, 1), _interleaved_halves(blocks, 0))


def _q5_0(rows: Sequence[Pointer]) -> Iterator[Group]:
    head, words = _words(rows, 0), _words(rows, 6)
    fifth = (head[0] >> 16) | (head[1] << 16)
    low = _nibbles(words, 0) + _nibbles(words, 1)
    # The product copies four bits to places 7 apart, which leaves each at bit 4 of a separate byte.
    spread = [(((fifth >> 4 * i) & 15) * 0x02040810) & 0x10101010 for i in range(8)]
    yield Group([a | b for a, b in zip(low, spread, strict=True)], _half(head[0]))


def _six_bit_pairs(scales: Value, minima: Value, rest: Value) -> list[tuple[Value, Value]]:
    """Three bytes hold two pairs of (scale, minimum): entries i and i + 4 of the 8 that 12 bytes hold."""
    later = (rest & 15) | ((scales >> 2) & 48), ((rest >> 4) & 15) | ((minima >> 2) & 48)
    return [(scales & 63, minima & 63), later]


def _k_quants(rows: Sequence[Pointer], fifth_bits: bool) -> Iterator[Group]:
    halves, *packed = _words(rows, 0)
    block_scale, minimum_scale = _half(halves), _half(halves >> 16)
    fifth = _words(rows, 16, 8) if fifth_bits else []
    for pair in range(4):
        both = _words(rows, 16 + 4 * len(fifth) + 32 * pair, 8)
        for index in (2 * pair, 2 * pair + 1):
            words = _nibbles(both, index % 2)
            if fifth:
                words = [a | (((b >> index) & _LOW_BITS) << 4) for a, b in zip(words, fifth, strict=True)]
            scale, minimum = _six_bit_pairs(*(word >> 8 * (index % 4) for word in packed))[index // 4]
            yield Group(words, block_scale * _real(scale), minimum_scale * _real(minimum))


def _q4_k_interleaved(blocks: Sequence[Pointer]) -> Iterator[Group]:
    """Here 12 bytes hold one group's scales for the 8 rows."""
    block_scale, minimum_scale = _interleaved_halves(blocks, 0), _interleaved_halves(blocks, 16)
    lanes = _INTERLEAVED_ROWS * len(blocks)
    by_half = [lane + lanes * (lane // 4 % 2) for lane in range(lanes)]
    for pair in range(4):
        both = _interleaved_words(blocks, 128 + 256 * pair, 8)
        for index in (2 * pair, 2 * pair + 1):
            packed = _joined([(block + 32 + 12 * index).view(I8).load(0, 16) for block in blocks])
            places = [[lane // 8 * 16 + first + lane % 4 for lane in range(lanes)] for first in (0, 4, 8)]
            earlier, later = _six_bit_pairs(*(packed.shuffle(packed, order).to(I32) for order in places))
            scale, minimum = (_real(a.shuffle(b, by_half)) for a, b in zip(earlier, later, strict=True))
            yield Group(_nibbles(both, index % 2), block_scale * scale, minimum_scale * minimum)


def _q6_k(rows: Sequence[Pointer]) -> Iterator[Group]:
    scales, block_scale = _words(rows, 192), _half(_words(rows, 194)[3] >> 16)
    for index in range(16):
        half, quarter, part = index // 8, index // 2 % 4, index % 2
        low = _nibbles(_words(rows, 64 * half + 32 * (quarter % 2) + 16 * part), quarter // 2)
        high = _words(rows, 128 + 32 * half + 16 * part)
        words = [a | (((b >> 2 * quarter) & 0x03030303) << 4) for a, b in zip(low, high, strict=True)]
        signed_byte = (scales[index // 4] << 24 - 8 * (index % 4)).apply("ashr", 24)
        yield Group(words, block_scale * _real(signed_byte))


BLOCK_FORMATS = {
    "q8_0": BlockFormat(32, 34, 32, 128, 8, False, _q8_0),
    "q4_0": BlockFormat(32, 18, 32, 8, 4, False, _q4_0),
    "q5_0": BlockFormat(32, 22, 32, 16, 5, False, _q5_0),
    "q4_K": BlockFormat(256, 144, 32, 0, 4, True, lambda rows: _k_quants(rows, False)),
    "q5_K": BlockFormat(256, 176, 32, 0, 5, True, lambda rows: _k_quants(rows, True)),
    "q6_K": BlockFormat(256, 210, 16, 32, 6, False, _q6_k),
    "q4_0 interleaved": BlockFormat(32, 18, 32, 8, 4, False, _q4_0_interleaved, _INTERLEAVED_ROWS),
    "q4_K interleaved": BlockFormat(256, 144, 32, 0, 4, True, _q4_k_interleaved, _INTERLEAVED_ROWS),
}
