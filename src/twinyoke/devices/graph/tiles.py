"""Tenstorrent's layout: zero-padded tiles of 32 x 32, each stored as four row-major faces of 16 x 16."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

SIDE, FACE = 32, 16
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
        padded = F.pad(x.to(dtype or torch.float32), (0, -x.shape[3] % SIDE, 0, -x.shape[2] % SIDE))
        split = padded.unflatten(3, (-1, 2, FACE)).unflatten(2, (-1, 2, FACE))
        faces = split.permute(0, 1, 2, 5, 3, 6, 4, 7).clone(memory_format=torch.contiguous_format)
        if dtype:
            return Tiled(tuple(x.shape), faces)
        exponents = (faces.abs().amax(-1, keepdim=True).view(torch.int32) >> 23).to(torch.uint8)
        magnitudes = (faces.abs() / _step(exponents)).round().clamp(max=2**_MANTISSA_BITS - 1)
        return Tiled(tuple(x.shape), (magnitudes + 128 * (faces < 0)).to(torch.uint8), exponents)

    @property
    def bytes(self) -> int:
        return self.faces.nbytes + (0 if self.exponents is None else self.exponents.nbytes)

    def padded(self) -> torch.Tensor:
        faces = self.faces
        if self.exponents is not None:
            faces = ((faces & 127) * _step(self.exponents)).copysign(127.5 - faces)
        rows = faces.permute(0, 1, 2, 4, 6, 3, 5, 7).clone(memory_format=torch.contiguous_format)
        return rows.flatten(5).flatten(2, 4)

    def logical(self) -> torch.Tensor:
        """A row-major copy, without the padding."""
        return self.padded()[:, :, : self.shape[2], : self.shape[3]].contiguous()


def _step(exponents: torch.Tensor) -> torch.Tensor:
    """The largest value's leading one is the top bit of the seven."""
    return torch.exp2(exponents.float() - (127 + _MANTISSA_BITS - 1))
