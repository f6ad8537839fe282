"""Make a device that holds whole tensors, in any layout, look like the flat memory that ggml expects.

Each of ggml's buffers is a range of host memory, the mirror, whose pages cost nothing until they are
touched. A tensor that is no view is on the device, in the mirror, or in both. Views are windows on it.
Whatever the device cannot express, such as part of a tensor's bytes, goes through the mirror.
"""

import bisect
import ctypes
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinyoke.arrays import Array

from . import arrays
from .bindings import Ggml
from .devices.device import Device, Op, Tensor, Window

BUFFER_TYPE = "twinyoke"


@dataclass
class _Slot:
    tensor: Tensor
    value: Any
    is_mirrored: bool


class MirroredMemory:
    def __init__(self, ggml: Ggml, device: Device) -> None:
        self.ggml, self.device = ggml, device
        self.moved: Counter[str] = Counter()
        """Uploads and downloads, and their bytes."""
        self._slots: dict[int, _Slot] = {}
        self._starts: list[int] = []

    def set(self, tensor: Tensor, source: int, offset: int, size: int, *, lasting: bool) -> None:
        """ggml's `set_tensor`. `lasting` tensors outlive the memory that they are loaded from."""
        is_whole = tensor.root is None and size == tensor.span
        if is_whole and tensor.type in arrays.WRITABLE:
            array = arrays.decoded(self.ggml, tensor, source)
            self._keep(tensor, self._upload(tensor, array.copy("K") if lasting else array), False)
            return
        if not is_whole:
            self.to_mirror(tensor)
        self.forget(tensor)
        ctypes.memmove(tensor.address + offset, source, size)
        if is_whole and arrays.is_readable(self.ggml, tensor):
            self.read(tensor)  # The mirror keeps the quantized blocks, which floats cannot restore.

    def get(self, tensor: Tensor, destination: int, offset: int, size: int) -> None:
        """ggml's `get_tensor`. It copies raw bytes, so a transposed view keeps its strides."""
        slot = self._slot(tensor.root or tensor)
        is_direct = tensor.root is None or self._window("VIEW", tensor)
        if slot and not slot.is_mirrored and size == tensor.span and is_direct:
            self._download_to(tensor, self.read(tensor), destination)
        else:
            self.to_mirror(tensor)
            ctypes.memmove(destination, tensor.address + offset, size)

    def read(self, tensor: Tensor) -> Any:
        if (root := tensor.root) is None:
            if slot := self._slot(tensor):
                return slot.value
            return self._keep(tensor, self._upload_mirrored(tensor), True)
        if _is_all_of(tensor, root):
            return self.read(root)
        if window := self._window("VIEW", tensor):
            return self._run_move(Op("VIEW", (root,), tensor, {"window": window}), [self.read(root)])
        self.to_mirror(tensor)
        return self._upload_mirrored(tensor)

    def write(self, tensor: Tensor, value: Any) -> None:
        root = tensor.root or tensor
        if not self.holds(root):  # An op that works in place, on a tensor of the host's.
            self._download_to(tensor, value, tensor.address)
        elif _is_all_of(tensor, root):
            self._keep(root, value, False)
        elif window := self._window("WRITE", tensor):
            op = Op("WRITE", (root, tensor), root, {"window": window})
            self._keep(root, self._run_move(op, [self.read(root), value]), False)
        else:
            self.to_mirror(root)
            self._download_to(tensor, value, tensor.address)
            self.forget(root)

    def holds(self, tensor: Tensor) -> bool:
        return (tensor.root or tensor).buffer_type == BUFFER_TYPE

    def to_mirror(self, tensor: Tensor) -> None:
        """Bring the mirror's copy of the tensor up to date."""
        slot = self._slot(tensor.root or tensor)
        if slot and not slot.is_mirrored:
            self._download_to(slot.tensor, slot.value, slot.tensor.address)
            slot.is_mirrored = True

    def forget(self, tensor: Tensor) -> None:
        """Drop the device's copy, so that the next read uploads the mirror's."""
        root = tensor.root or tensor
        self.release(root.address, root.span)

    def release(self, address: int, size: int) -> None:
        """Drop whatever overlaps a range. ggml reuses memory without notice once a tensor is dead."""
        first = bisect.bisect_left(self._starts, address)
        stop = bisect.bisect_left(self._starts, address + size)
        if first and self._starts[first - 1] + self._slots[self._starts[first - 1]].tensor.span > address:
            first -= 1
        for start in self._starts[first:stop]:
            del self._slots[start]
        del self._starts[first:stop]

    def _slot(self, root: Tensor) -> _Slot | None:
        slot = self._slots.get(root.address)
        return slot if slot and _is_all_of(root, slot.tensor) else None

    def _keep(self, root: Tensor, value: Any, is_mirrored: bool) -> Any:
        self.forget(root)
        self._slots[root.address] = _Slot(root, value, is_mirrored)
        bisect.insort(self._starts, root.address)
        return value

    def _window(self, name: str, view: Tensor) -> Window | None:
        return arrays.window_of(view) if name in self.device.ops else None

    def _upload_mirrored(self, tensor: Tensor) -> Any:
        array = arrays.decoded(self.ggml, tensor, tensor.address)
        return self._upload(tensor, array if array.flags.owndata else array.copy("K"))

    def _download_to(self, tensor: Tensor, value: Any, address: int) -> None:
        into = arrays.stored(tensor, address)
        if tensor.type == "bf16":
            self._download(tensor, value, floats := arrays.blank(tensor))
            np.copyto(into, arrays.bf16_bits(floats))
        else:
            self._download(tensor, value, into)

    def _upload(self, tensor: Tensor, array: Array) -> Any:
        self.moved.update(uploads=1, bytes_up=array.nbytes)
        return self.device.upload(array, tensor)

    def _download(self, tensor: Tensor, value: Any, into: Array) -> None:
        self.moved.update(downloads=1, bytes_down=into.nbytes)
        self.device.download(value, into)

    def _run_move(self, op: Op, inputs: list[Any]) -> Any:
        """`watching.py` overrides this, to check the result."""
        return self.device.run(op, inputs)


def _is_all_of(tensor: Tensor, root: Tensor) -> bool:
    axes = zip(tensor.shape, tensor.strides, root.strides, strict=True)
    is_alike = (tensor.address, tensor.type, tensor.shape) == (root.address, root.type, root.shape)
    return is_alike and all(extent == 1 or a == b for extent, a, b in axes)
