"""Our CPU kernels as a device. It works on ggml's own memory, so nothing is ever uploaded."""

import platform
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from twinyoke.kernels.cpu.matmul.panels import Stack
from twinyoke.kernels.cpu.matmul.weight import FORMATS, Weight, matmul_jobs
from twinyoke.kernels.cpu.replay import Replayer
from twinyoke.kernels.cpu.target import host_byte_target, host_target
from twinyoke.kernels.cpu.threads import Job, Team

from . import host_attention
from .device import FLOATS, Device, Op, Tensor

REPACKED = "CPU_REPACK"
"""The buffer type in which ggml interleaves the rows of some weights."""


class Host(Device):
    """It takes addresses from the op, and writes the result where the op says."""

    name = "host"
    ops = frozenset({"MUL_MAT", "FLASH_ATTN_EXT"})

    def __init__(self, team: Team | None = None, *, always: bool = False) -> None:
        """With `always`, it takes whatever it can run, and the cost model is not asked."""
        target = host_target()
        if target is None:
            raise ValueError("the device host needs a CPU with AVX2 or NEON")
        self.target, self.byte_target, self.always = target, host_byte_target(), always
        self.thresholds: Callable[[Op], Sequence[float]] = lambda op: ()
        """For each head of an attention op. A plan replaces it."""
        self._team = team
        self._idle: list[Replayer] = []

    def refuses(self, op: Op) -> str | None:
        if not all(tensor.has_dense_rows for tensor in (*op.inputs, op.output) if tensor):
            return "its rows are not contiguous"
        if op.input(op.name == "MUL_MAT").type != "f32":
            return "its activations are not f32"
        return self._refuses_product(op) if op.name == "MUL_MAT" else host_attention.refuses(op)

    def _refuses_product(self, op: Op) -> str | None:
        weights = op.input(0)
        if op.options["hint"]:
            return "ggml has a fast transform for this matrix"
        if weights.type in FLOATS:
            return None
        if weights.type not in FORMATS:
            return f"there is no kernel for {weights.type} weights"
        if self.byte_target is None:
            return "this CPU has no instruction for dot products of bytes"
        if weights.buffer_type == REPACKED and (_format(weights) not in FORMATS or not _is_x86()):
            return f"ggml has repacked these {weights.type} weights in a layout that no kernel reads"
        return None

    def upload(self, array: npt.NDArray[Any], tensor: Tensor) -> npt.NDArray[Any]:
        return array

    def download(self, value: npt.NDArray[Any], into: npt.NDArray[Any]) -> None:
        np.copyto(into, value)

    def run(self, op: Op, inputs: list[Any]) -> None:
        self.repeat(op[:3] + tuple(op.options.items()), lambda: op, 1)

    def repeat(self, key: Hashable, read: Callable[[], Op], count: int) -> None:
        """Run an op on `count` threads. Reading and planning it take longer than a small product, so they
        are skipped for a key that has been seen."""

        def plan(workspace: Callable[[int], int]) -> list[Job]:
            op = read()
            if op.name == "MUL_MAT":
                return self._multiply(op, count, workspace)
            return host_attention.jobs(op, self.target, count, workspace, self.thresholds(op))

        try:
            replayer = self._idle.pop()
        except IndexError:
            replayer = Replayer(self._team)
        replayer.run((key, count), plan, count)
        self._idle.append(replayer)

    def _multiply(self, op: Op, count: int, workspace: Callable[[int], int]) -> list[Job]:
        weights, x = op.input(0), op.input(1)
        target = self.target if weights.type in FLOATS else self.byte_target
        assert target
        weight = Weight(FORMATS[_format(weights)], target, weights.shape, _stack(weights))
        return matmul_jobs(_stack(x), x.shape, weight, _stack(op.output), count, workspace)


def _format(weights: Tensor) -> str:
    if weights.type in FLOATS:
        return FLOATS[weights.type]
    return f"{weights.type} interleaved" if weights.buffer_type == REPACKED else weights.type


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def _stack(tensor: Tensor) -> Stack:
    return Stack(tensor.address, *tensor.strides[:3])
