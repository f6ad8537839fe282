"""Any torch device. Values are torch tensors in row-major order, and a view of one moves nothing."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from twinyoke.devices.torch_device import TorchDevice, usable_device
from twinyoke.planning.machine import Accelerator

from . import operations
from .device import Device, Op, Tensor

DTYPES = {
    "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16,
    "i8": torch.int8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64,
}  # fmt: skip


class OnTorch(Device):
    ops = operations.NAMES

    def __init__(self, name: str) -> None:
        self._device = usable_device(name)
        self.name = str(self._device)
        # Quantized weights arrive as floats. Half precision loses far less than quantizing did.
        self._unpacked = torch.float32 if self._device.type == "cpu" else torch.float16
        self.rounding = torch.finfo(self._unpacked).eps / 2

    def refuses(self, op: Op) -> str | None:
        return operations.refusal(op)

    def upload(self, array: npt.NDArray[Any], tensor: Tensor) -> torch.Tensor:
        copy = torch.from_numpy(np.array(array, order="C"))
        return copy.to(DTYPES.get(tensor.type, self._unpacked)).to(self._device)

    def download(self, value: torch.Tensor, into: npt.NDArray[Any]) -> None:
        np.copyto(into, value.cpu().to(getattr(torch, into.dtype.name)).numpy())

    def run(self, op: Op, inputs: list[torch.Tensor | None]) -> torch.Tensor:
        result = operations.compute(op, inputs)
        if op.name == "VIEW" or op.name in operations.IN_PLACE:
            return result
        storages = [value.untyped_storage().data_ptr() for value in inputs if value is not None]
        is_shared = result.untyped_storage().data_ptr() in storages
        return result.to(DTYPES[op.output.type], copy=is_shared).contiguous()

    def free_bytes(self) -> int:
        return TorchDevice(self._device)._free_bytes() or super().free_bytes()

    def _profile(self) -> Accelerator:
        return TorchDevice(self._device)._profile()
