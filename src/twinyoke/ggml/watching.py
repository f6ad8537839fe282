"""Check each thing that a device does, as it does it.

Each op is also run by ggml's CPU, on the very inputs that the device had, so an error is never inherited.
Each transfer of a strided array is also made in row-major order, which tells its faults from an op's.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from twinyoke.arrays import Array

from . import arrays
from .bindings import Ggml
from .choices import Selection
from .devices.device import Device, Op, Tensor
from .devices.host import REPACKED, Host
from .memory import MirroredMemory
from .nodes import read_op
from .runners import DeviceRunner, HostRunner
from .workbench import run_on_cpu

FindingKind: TypeAlias = Literal["rounding", "op", "upload", "download", "transfer", "overwrite", "boundary"]

_SUMS = ("MUL_MAT", "SOFT_MAX", "NORM", "RMS_NORM", "L2_NORM", "SUM_ROWS")
_PRODUCT_ERROR, _OTHER_ERROR = 0.025, 0.002
"""ggml's CPU rounds too: it quantizes the activations of a product, and looks GELU up in float16."""


@dataclass(frozen=True)
class Finding:
    kind: FindingKind
    tensor: str
    op: str | None
    error: float
    """Relative, in the 2-norm."""
    limit: float
    detail: str


def error_of(actual: Array, expected: Array) -> float:
    """Infinities and NaN must be in the same places."""
    with np.errstate(all="ignore"):
        a, b = actual.astype(np.float64), expected.astype(np.float64)
        if not (finite := np.isfinite(a) & np.isfinite(b)).all():
            if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
                return math.inf
            a, b = a[finite], b[finite]
        distance = float(np.linalg.norm((a - b).ravel()))
        return distance and distance / (float(np.linalg.norm(b.ravel())) or math.ulp(0))


class CheckLog:
    def __init__(self, device: Device) -> None:
        self.slack = 4 * device.rounding
        self.fault: Finding | None = None
        """The first. Nothing is checked after it."""
        self.worst: Finding | None = None
        """The largest of the differences that rounding explains."""
        self.checked = 0

    def judge(self, finding: Finding) -> None:
        self.checked += 1
        if not finding.error <= finding.limit:
            self.fault = self.fault or finding
        elif finding.error > (self.worst.error if self.worst else 0.0):
            self.worst = replace(finding, kind="rounding", detail="")

    def judge_op(
        self, op: Op, actual: Array, expected: Array, exact_product: Callable[[], Array | None]
    ) -> None:
        """A product is right, too, if it is about as near the exact one as ggml's is."""
        error = error_of(actual, expected)
        limit = self.slack + (_PRODUCT_ERROR if op.name in Host.ops else _OTHER_ERROR)
        if op.name == "MUL_MAT" and not error <= limit and (exact := exact_product()) is not None:
            error, limit = error_of(actual, exact), max(limit, 2 * error_of(expected, exact))
        detail = "ggml's CPU gets another result from the same inputs"
        if op.name in _SUMS and (width := op.input(0).shape[3]) % 32:
            detail += f"; it sums rows of {width}, which tiles of 32 would pad"
        self.judge(Finding("op", op.output.name, op.name, error, limit, detail))


def _exact_product(ggml: Ggml, op: Op) -> Array | None:
    """With unquantized activations. Only for quantized weights, whose host copy is always up to date."""
    weights, x = op.input(0), op.input(1)
    if weights.block == 1 or weights.shape[:2] != (1, 1):
        return None
    product: Array = (
        arrays.decoded(ggml, x, x.address) @ arrays.decoded(ggml, weights, weights.address)[0, 0].T
    )
    return product


def _layout(array: Array) -> str:
    strides = [stride for stride, extent in zip(array.strides, array.shape, strict=True) if extent > 1]
    if strides == sorted(strides, reverse=True):
        return "strided"
    return "permuted" if array.shape[3] > 1 and strides[-1] == min(strides) else "transposed"


class WatchedMemory(MirroredMemory):
    def __init__(self, ggml: Ggml, device: Device, log: CheckLog) -> None:
        super().__init__(ggml, device)
        self.log = log
        self.lent: dict[int, tuple[Tensor, Array, Array]] = {}
        """By address: the array that an upload was given, and what it held."""

    def download_contiguous(self, tensor: Tensor, value: Any) -> Array:
        self.device.download(value, array := arrays.blank(tensor))
        return array

    def _upload(self, tensor: Tensor, array: Array) -> Any:
        if self.log.fault:
            return super()._upload(tensor, array)
        # The device gets a private copy with the same strides, so any change to it is the device's doing.
        span = sum((extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True))
        buffer = np.zeros(span + array.itemsize, np.uint8)
        private = np.ndarray(array.shape, array.dtype, buffer, 0, array.strides)
        private[...] = array
        value = super()._upload(tensor, private)
        if tensor.block == 1:
            self.lent[tensor.address] = tensor, private, array.copy()
        error, limit = error_of(self.download_contiguous(tensor, value), array), max(self.log.slack, 2.0**-11)
        finding = Finding("transfer", tensor.name, None, error, limit, "it comes back changed, in any layout")
        if not array.flags.c_contiguous and not error <= self.log.slack:
            plain = self.download_contiguous(tensor, self.device.upload(array.copy(), tensor))
            if error_of(plain, array) <= self.log.slack:
                detail = f"it is {_layout(array)} on the host, and arrives right only from a contiguous copy"
                finding = replace(finding, kind="upload", detail=detail)
        self.log.judge(finding)
        return value

    def _download(self, tensor: Tensor, value: Any, into: Array) -> None:
        super()._download(tensor, value, into)
        if not into.flags.c_contiguous and not self.log.fault:
            detail = f"it is {_layout(into)} on the host, and arrives right only in a contiguous array"
            error = error_of(into, self.download_contiguous(tensor, value))
            self.log.judge(Finding("download", tensor.name, None, error, 0.0, detail))

    def _run_move(self, op: Op, inputs: list[Any]) -> Any:
        if self.log.fault or op.input(0).block > 1:
            return super()._run_move(op, inputs)
        expected = self.download_contiguous(op.input(0), inputs[0])
        shape, strides, offset = op.options["window"]
        size = expected.itemsize
        byte_strides = [stride * size for stride in strides]
        part = np.ndarray(shape, expected.dtype, expected, offset * size, byte_strides)
        if op.name == "WRITE":
            part[...] = self.download_contiguous(op.input(1), inputs[1])
        value = super()._run_move(op, inputs)
        error = error_of(self.download_contiguous(op.output, value), part if op.name == "VIEW" else expected)
        self.log.judge(
            Finding("op", op.output.name, op.name, error, self.log.slack, "other elements were moved")
        )
        return value

    def try_every_layout(self) -> None:
        """Transfers a tensor in every order of its axes: another model or split may need any of them."""
        values = np.arange(2 * 3 * 5 * 7, dtype=np.float32).reshape(2, 3, 5, 7)
        for order, gaps in itertools.product(itertools.permutations(range(4)), (slice(None), slice(1, 5))):
            source, into = (array[..., gaps].transpose(order) for array in (values, np.zeros_like(values)))
            tensor = Tensor("a test tensor", "f32", source.shape, source.strides, 1, 4, 0, "", None)
            self._download(tensor, self._upload(tensor, source), into)


class WatchedDevice(DeviceRunner):
    memory: WatchedMemory

    def __init__(self, ggml: Ggml, device: Device, selection: Selection) -> None:
        super().__init__(ggml, device, selection)
        self.log = CheckLog(device)
        self.memory = WatchedMemory(ggml, device, self.log)

    def _run(self, node: int, op: Op, threads: int) -> None:
        memory, given = self.memory, self._for_device(op)
        if self.log.fault:
            return super()._run(node, op, threads)
        values = self._values(given)
        read_only = given.inputs[:2] if op.name == "SET_ROWS" else given.inputs
        kept = [
            (tensor, value, memory.download_contiguous(tensor, value))
            for tensor, value in zip(read_only, values, strict=False)
            if tensor and tensor.block == 1
        ]
        self._run_on_mirror(node, op, threads)
        expected = arrays.decoded(self.ggml, given.output, given.output.address).copy()
        result = self._result(given, values)
        actual = memory.download_contiguous(given.output, result)

        for tensor, value, before in kept:
            owner, lent, original = memory.lent.get((tensor.root or tensor).address, (tensor, before, before))
            for after, earlier, whose in (
                (lent, original, "host"),
                (memory.download_contiguous(tensor, value), before, "device"),
            ):
                if not np.array_equal(after, earlier, equal_nan=True):
                    detail = f"the op that makes {op.output.name} changed this input, which the {whose} owns"
                    error = error_of(after, earlier) or math.inf
                    self.log.judge(Finding("overwrite", owner.name, op.name, error, 0.0, detail))
        self.log.judge_op(op, actual, expected, lambda: _exact_product(self.ggml, op))
        memory.write(given.output, result)


class WatchedHost(HostRunner):
    def __init__(self, ggml: Ggml, device: Host, selection: Selection) -> None:
        super().__init__(ggml, device, selection)
        self.log = CheckLog(device)

    def compute(self, node: int, threads: int) -> None:
        op = read_op(self.ggml, node)
        result = arrays.stored(op.output, op.output.address)
        run_on_cpu(self.ggml, node, threads)
        expected = result.copy()
        result[...] = np.nan
        super().compute(node, threads)
        actual = result.copy()
        self.log.judge_op(op, actual, expected, lambda: self._precise_product(node, op, threads))
        result[...] = actual

    def _precise_product(self, node: int, op: Op, threads: int) -> Array | None:
        """Only ggml can read repacked weights. For K-quants it gives 256 activations one scale, which an
        outlier ruins; so it is shown 32 of them at a time."""
        if op.input(0).buffer_type != REPACKED:
            return _exact_product(self.ggml, op)
        x, result = (arrays.stored(tensor, tensor.address) for tensor in (op.input(1), op.output))
        whole, total = x.copy(), np.zeros_like(result)
        for part in range(8):
            x[...] = whole * (np.arange(x.shape[3]) // 32 % 8 == part)
            run_on_cpu(self.ggml, node, threads)
            total += result
        x[...] = whole
        return total
