"""Tenstorrent's layout: zero-padded tiles of 32 x 32, each stored as four row-major faces of 16 x 16."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from twinyoke.planning.tensix import SIDE, tiles_of

FACE = 16
_MANTISSA_BITS = 7


@dataclass(frozen=True)
class Tiled:
    shape: tuple[int, ...]
    faces: torch.Tensor
    """[outer, inner, tile row, tile column, face row, face column, 16, 16]"""
    exponents: torch.Tensor | None = None
    """In bfloat8_b, one for each row of a face. `faces` then holds a sign and 7 bits in each byte."""

    @staticmethod
    def of(x: torch.Tensor, dtype: torch.dtype | None) -> "Tiled":
        """A dtype of None is bfloat8_b."""
        rows, columns = x.shape[2:]
        counts = tiles_of(rows), tiles_of(columns)
        faces = torch.zeros(*x.shape[:2], *counts, 2, 2, FACE, FACE, dtype=dtype or torch.float32)
        used = _used(faces, rows, columns)
        padding = 0, math.prod(used.shape[5:]) - columns, 0, math.prod(used.shape[2:5]) - rows
        used.copy_((F.pad(x, padding) if any(padding) else x).reshape(used.shape))
        if dtype:
            return Tiled(tuple(x.shape), faces)
        exponents = (faces.abs().amax(-1, keepdim=True).view(torch.int32) >> 23).to(torch.uint8)
        magnitudes = (faces.abs() / _quantum(exponents)).round().clamp(max=2**_MANTISSA_BITS - 1)
        return Tiled(tuple(x.shape), (magnitudes + 128 * (faces < 0)).to(torch.uint8), exponents)

    @property
    def bytes(self) -> int:
        return self.faces.nbytes + (0 if self.exponents is None else self.exponents.nbytes)

    def padded(self) -> torch.Tensor:
        return self._corner(SIDE * self.faces.shape[2], SIDE * self.faces.shape[3])

    def logical(self) -> torch.Tensor:
        """A row-major copy, without the padding."""
        return self._corner(*self.shape[2:])

    def _corner(self, rows: int, columns: int) -> torch.Tensor:
        faces = self.faces
        if self.exponents is not None:
            faces = ((faces & 127) * _quantum(self.exponents)).copysign(127.5 - faces)
        copy = _used(faces, rows, columns).clone(memory_format=torch.contiguous_format)
        return copy.flatten(5).flatten(2, 4)[:, :, :rows, :columns].contiguous()


def _used(faces: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """A view in row-major order. A thin tensor is nearly all padding, which this leaves out."""
    ordered = faces.permute(0, 1, 2, 4, 6, 3, 5, 7)
    return ordered[:, :, :, : -(-rows // FACE), :rows, :, : -(-columns // FACE), :columns]


def _quantum(exponents: torch.Tensor) -> torch.Tensor:
    """The value of the lowest of the seven bits, when the top one is the largest value's leading one."""
    return torch.exp2(exponents.float() - (127 + _MANTISSA_BITS - 1))
