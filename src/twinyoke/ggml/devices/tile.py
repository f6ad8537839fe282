"""An emulator of an accelerator that stores only tiles. It has no strides, so every view is a copy.

Values are rounded as they are stored. Sums are taken in float32.
"""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from . import operations
from .device import Device, Op, Tensor
from .on_torch import DTYPES
from .tiles import Tiled

ROUNDING = {"bfloat16": 2.0**-8, "bfloat8_b": 2.0**-6, "float32": 2.0**-24}
"""bfloat8_b holds quantized weights only, and the rest is bfloat16. float32 tests the layout alone."""


class Tile(Device):
    ops = operations.NAMES - {"FLASH_ATTN_EXT"}
    emulated = True

    def __init__(self, storage: str = "bfloat16") -> None:
        if storage not in ROUNDING:
            raise ValueError(f"the device tile stores {', '.join(ROUNDING)}, not {storage!r}")
        self.name, self.storage, self.rounding = f"tile:{storage}", storage, ROUNDING[storage]

    def refuses(self, op: Op) -> str | None:
        if op.name == "EXP" and self.storage != "float32":
            return "rounding its input to bfloat16 changes it by up to 28%, and can hide an overflow"
        return operations.refusal(op)

    def _tiled(self, x: torch.Tensor, tensor: Tensor) -> Tiled:
        native = DTYPES.get(tensor.type, torch.float32)
        if self.storage == "float32" or not native.is_floating_point:
            return Tiled.of(x, native)
        return Tiled.of(x, None if self.storage == "bfloat8_b" and tensor.block > 1 else torch.bfloat16)

    def upload(self, array: npt.NDArray[Any], tensor: Tensor) -> Tiled:
        return self._tiled(torch.from_numpy(np.array(array, order="C")), tensor)

    def download(self, value: Tiled, into: npt.NDArray[Any]) -> None:
        np.copyto(into, value.logical().to(getattr(torch, into.dtype.name)).numpy())

    def run(self, op: Op, inputs: list[Tiled | None]) -> Tiled:
        logical = [value.logical() if value else None for value in inputs]
        return self._tiled(operations.compute(op, logical), op.output)
