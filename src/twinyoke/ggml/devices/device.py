"""What a device is told of an op, and what it must do. docs/llama-cpp/devices.md lists the ops."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy.typing as npt

from twinyoke.arrays import memory
from twinyoke.kernels.cpu.codegen.rows import DType
from twinyoke.planning import load_machine
from twinyoke.planning.machine import Accelerator

FLOATS: dict[str, DType] = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
"""ggml's float types, and their names in the kernels."""


class Tensor(NamedTuple):
    """Only `name`, `type` and `shape` are public."""

    name: str
    type: str
    """ggml's name for it, such as "f32" or "q4_K"."""
    shape: tuple[int, ...]
    """Four extents, outermost first as in NumPy: the reverse of ggml's `ne`."""
    strides: tuple[int, ...]
    """In bytes. Along a row, they lead from block to block."""
    block: int
    block_bytes: int
    address: int
    buffer_type: str
    root: Tensor | None
    """The tensor whose memory this one is a view of."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def blocks(self) -> tuple[int, ...]:
        return (*self.shape[:3], self.shape[3] // self.block)

    @property
    def dense_bytes(self) -> int:
        return self.elements // self.block * self.block_bytes

    @property
    def span(self) -> int:
        """The bytes from its first to its last, gaps included."""
        last = sum((extent - 1) * stride for extent, stride in zip(self.blocks, self.strides, strict=True))
        return last + self.block_bytes if self.elements else 0

    @property
    def has_dense_rows(self) -> bool:
        return self.strides[3] == self.block_bytes

    @property
    def is_contiguous(self) -> bool:
        return all(
            extent == 1 or stride == math.prod(self.blocks[axis + 1 :]) * self.block_bytes
            for axis, (extent, stride) in enumerate(zip(self.blocks, self.strides, strict=True))
        )


class Window(NamedTuple):
    """Part of a tensor, counted in elements of its row-major order: the arguments of `torch.as_strided`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Op(NamedTuple):
    name: str
    inputs: tuple[Tensor | None, ...]
    output: Tensor
    options: dict[str, Any]

    def input(self, index: int) -> Tensor:
        tensor = self.inputs[index]
        assert tensor
        return tensor


def title(name: str, emulated: bool, simulated: bool) -> str:
    return f"{name}, simulated" if simulated else f"{name}, emulated" if emulated else name


class Device(ABC):
    """A place with memory of its own. Whatever `upload` and `run` return is the device's own business."""

    name: str = "unnamed"
    ops: Collection[str] = ()
    """The names of the ops that it has at all."""
    rounding: float = 2.0**-24
    """The relative error with which it stores a number. `diff` allows for it."""
    emulated: bool = False
    simulated: bool = False
    """Its real kernels run on a simulator. Such a device is `emulated` too."""
    machine: str = "wormhole-n300"
    """The profile, by name or path, that `report` predicts with."""

    def refuses(self, op: Op) -> str | None:
        """Why it cannot run this case of one of its `ops`, or None if it can."""
        return None

    @abstractmethod
    def upload(self, array: npt.NDArray[Any], tensor: Tensor) -> Any:
        """A copy of `array`, which has any strides and belongs to the host."""

    @abstractmethod
    def download(self, value: Any, into: npt.NDArray[Any]) -> None:
        """Fill `into`, which has the value's shape and any strides."""

    @abstractmethod
    def run(self, op: Op, inputs: list[Any]) -> Any:
        """A new value. Only WRITE and SET_ROWS may change an input: their destination, which they return."""

    def free_bytes(self) -> int:
        return memory.free_bytes()

    def _transfers(self) -> Counter[str]:
        """Those that `run` has made for itself, counted as in `MirroredMemory.moved`."""
        return Counter()

    def _detours(self) -> Counter[tuple[str, str]]:
        """How often `run` has had the host move elements, by op and reason."""
        return Counter()

    def _profile(self) -> Accelerator:
        if accelerators := load_machine(self.machine).accelerators:
            return accelerators[0]
        raise ValueError(f"the profile {self.machine}, which {self.name} names, has no accelerator")
