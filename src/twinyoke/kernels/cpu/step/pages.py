"""The paged KV cache as kernels see it, and the row program's step that writes a token into it.

A page holds PAGE tokens of one key/value head: keys as [word of the dimension, token], then values as
[word of the tokens, dimension]. A word is one float or four bytes, so both lie as the microkernels read them.
An int8 page ends with a scale for each key and each value. Nothing in a page depends on a later token.

Heads that keep the same tokens form a pool, and their pages for the same tokens lie together in one block. A
sequence's page table is [page, pool], and holds the addresses of the blocks.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..codegen.code import Code, Matrix, Word
from ..codegen.values import F32, I8, I32, I64, Index, Pointer, Value
from ..codegen.vector import reduce
from ..matmul.dots import zero_point
from ..matmul.quantize import VALUES, WEIGHTS, quantize, row_words
from ..matmul.rotation import rotate, rotation_matrix
from ..target import Target

PAGE = 64


class Home(NamedTuple):
    """Where one key/value head's pages are."""

    pool: Word
    offset: Word
    """Bytes from the start of a block."""


class Token(NamedTuple):
    """Where one token goes."""

    blocks: Word
    """The address of its page's row in the page table."""
    place: Word
    """Within the page."""
    is_real: Word


class Page(NamedTuple):
    keys: Matrix
    values: Matrix
    key_scales: Pointer
    value_scales: Pointer


@dataclass(frozen=True)
class PageFormat:
    dim: int
    """The head size, padded with zeros to a multiple of 16."""
    is_int8: bool

    @property
    def packing(self) -> int:
        """Elements in a word."""
        return 4 if self.is_int8 else 1

    @property
    def size(self) -> int:
        """In bytes."""
        return 2 * PAGE * (self.dim + 4 if self.is_int8 else 4 * self.dim)

    def query_words(self, target: Target) -> int:
        return row_words(target, self.dim) if self.is_int8 else self.dim

    def at(self, code: Code, address: Value) -> Page:
        start, words = code.pointer(address, I32 if self.is_int8 else F32), PAGE * self.dim // self.packing
        scales = start.view(F32) + 2 * words
        return Page(
            Matrix(start, PAGE, code.lanes),
            Matrix(start + words, self.dim, code.lanes),
            scales,
            scales + PAGE,
        )

    def read(
        self, pages: NDArray[np.uint8], target: Target
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """From [..., size] bytes to the [..., PAGE, dim] keys and values that `Append` was given."""
        outer, dim = pages.shape[:-1], self.dim
        if not self.is_int8:
            keys, values = np.split(pages.view(np.float32), 2, -1)
            return keys.reshape(*outer, dim, PAGE).swapaxes(-1, -2), values.reshape(*outer, PAGE, dim)
        stored_keys, stored_values, scales = np.split(pages, [PAGE * dim, 2 * PAGE * dim], -1)
        key_scales, value_scales = np.split(scales.copy().view(np.float32)[..., None], 2, -2)
        signed = (stored_keys - np.uint8(zero_point(target))).view(np.int8)
        rotated = (
            signed.reshape(*outer, dim // 4, PAGE, 4).swapaxes(-2, -3).reshape(*outer, PAGE, dim) * key_scales
        )
        bytes_of_values = stored_values.view(np.int8).reshape(*outer, PAGE // 4, dim, 4).swapaxes(-1, -2)
        inverse = np.linalg.inv(rotation_matrix(dim)).astype(np.float32)
        return rotated @ inverse, bytes_of_values.reshape(*outer, PAGE, dim) * value_scales


@dataclass(frozen=True)
class Append:
    """Each field but the first two is a slot. Padding is stored as zeros, whatever it holds.

    A value that is not finite makes its key NaN instead. It then reaches only the queries that see the token.
    """

    format: PageFormat
    heads: int
    keys: int
    values: int
    """[heads, dim] in scratch. They are overwritten."""
    token: int
    homes: int

    def emit(self, code: Code, slots: list[Pointer]) -> None:
        dim, token = (
            self.format.dim,
            Token(*(slots[self.token].view(I64)[i] for i in range(len(Token._fields)))),
        )
        with code.when(token.is_real.equals(0)):
            for column in code.range(0, self.heads * dim, code.lanes):
                slots[self.keys][column] = slots[self.values][column] = code.vector(0.0)
        for head in code.range(0, self.heads):
            pool, offset = (slots[self.homes].view(I64)[head * len(Home._fields) + i] for i in range(2))
            page = self.format.at(code, code.pointer(token.blocks, I64)[pool] + offset)
            key, value = (slots[slot] + head * dim for slot in (self.keys, self.values))
            if self.format.is_int8:
                self._bytes(code, key, value, page, token.place)
            else:
                self._floats(code, key, value, page, token.place)

    def _floats(self, code: Code, key: Pointer, value: Pointer, page: Page, place: Value) -> None:
        poison = code.vector(0.0)
        for first in range(0, self.format.dim, code.lanes):
            part = value.load(first, code.lanes)
            poison += part - part
            page.values[place, first] = (part - part).equals(0.0).select(part, 0.0)
        key[0] += reduce(poison, Value.__add__)
        _scatter(code, key, self.format.dim, page.keys.at(0, place), PAGE)

    def _bytes(self, code: Code, key: Pointer, value: Pointer, page: Page, place: Value) -> None:
        dim = self.format.dim
        rounded = code.scratch(dim // 4, I32)
        key_scale = quantize(code, rotate(code, key, dim), dim, rounded, WEIGHTS)
        _scatter(code, rounded, dim // 4, page.keys.at(0, place), PAGE)
        value_scale = quantize(code, value, dim, rounded, VALUES)
        # Byte by byte, since another thread may be writing the other tokens of a word.
        _scatter(code, rounded.view(I8), dim, page.values.at(place // 4).view(I8) + place % 4, 4)
        is_finite = value_scale.equals(value_scale)
        page.key_scales[place] = is_finite.select(key_scale, math.nan)
        page.value_scales[place] = is_finite.select(value_scale, 0.0)


def _scatter(code: Code, source: Pointer, count: int, into: Pointer, stride: Index) -> None:
    unrolled = math.gcd(count, 16)
    for first in code.range(0, count, unrolled):
        for index in range(unrolled):
            (into + first * stride)[index * stride] = (source + first)[index]
