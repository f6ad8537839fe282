"""Decide, with a reason, whether a device takes a node; and run those that it takes."""

import functools
import logging
import os
from abc import ABC, abstractmethod
from typing import Any

from . import arrays
from .bindings import Ggml
from .calibration import HostCalibration
from .choices import Selection
from .costs import pays, tokens_of
from .devices.device import Device, Op, Tensor
from .devices.host import Host
from .memory import MirroredMemory
from .nodes import MOVES, fingerprint, name_of, op_names, read_op, read_tensor
from .plan import GgufPlan
from .structs import FOR_COMPUTE, IS_OUTPUT, ggml_backend_buffer, ggml_tensor
from .workbench import run_on_cpu

log = logging.getLogger("twinyoke")

_MOST_SEQUENCES = 256
_MOST_CACHED = 4096


class Runner(ABC):
    memory: MirroredMemory | None = None
    plan: GgufPlan | None = None

    def __init__(self, ggml: Ggml, device: Device, selection: Selection) -> None:
        self.ggml, self.device, self.selection = ggml, device, selection
        self.threads = os.cpu_count() or 1
        """The count that ggml last set."""
        self.ran: set[int] | None = None
        """If it is a set, the nodes that the device runs are added to it."""

    def why_not(self, node: int) -> str | None:
        raw = ggml_tensor.from_address(node)
        name = name_of(self.ggml, raw)
        if name not in self.device.ops:
            return f"{self.device.name} has no such op"
        if not self.selection.admits(name, raw.name.decode(errors="replace")):
            return "it is not among the ops chosen"
        return self._why_not(read_op(self.ggml, node))

    def takes(self, node: int) -> bool:
        return self.why_not(node) is None

    def context_started(self) -> None:  # noqa: B027
        """llama.cpp is making a context."""

    @abstractmethod
    def _why_not(self, op: Op) -> str | None: ...

    @abstractmethod
    def compute(self, node: int, threads: int) -> None: ...


class HostRunner(Runner):
    """For a device that works in ggml's memory. ggml hands such a device every op that it claims to
    support, so it claims only those that it is also predicted to run faster."""

    def __init__(self, ggml: Ggml, device: Host, selection: Selection, plan: GgufPlan | None = None) -> None:
        super().__init__(ggml, device, selection)
        if plan:
            self.plan, device.thresholds = plan, plan.thresholds
        self._soft_max = ggml.op_names.index("SOFT_MAX") if plan else None
        self.calibration, self._host = HostCalibration(ggml, device), device
        self._probe: int | None = None
        """The queries in a context's trial graph: 0 until it is seen, and None once it is over."""
        self._products: dict[tuple[bytes, int, Selection], bool] = {}
        self._numbers = {ggml.op_names.index(name): name for name in device.ops}

    def takes(self, node: int) -> bool:
        """ggml asks twice about every node of every new graph, so the answers for products are cached."""
        raw = ggml_tensor.from_address(node)
        name = self._numbers.get(raw.op)
        if self.plan and name == "FLASH_ATTN_EXT":
            self.plan.check(self.ggml, node, read_op(self.ggml, node))
        if raw.op == self._soft_max and raw.name.startswith(b"kq_soft_max"):
            self._soft_max = None
            log.warning("twinyoke: the plan is not applied, because flash attention is off")
        if name != "MUL_MAT":
            return name is not None and super().takes(node)
        key = fingerprint(node), self.threads, self.selection
        if (answer := self._products.get(key)) is None:
            if len(self._products) >= _MOST_CACHED:
                self._products.clear()
            answer = self._products[key] = super().takes(node)
        return answer

    def context_started(self) -> None:
        self._probe = 0

    def _why_not(self, op: Op) -> str | None:
        if op.name == "FLASH_ATTN_EXT" and self._is_probe(tokens_of(op)):
            return "llama.cpp may be trying whether its CPU has flash attention"
        if reason := self.device.refuses(op):
            return reason
        if not all(tensor.elements for tensor in (*op.inputs, op.output) if tensor):
            return "it is empty"
        if self._host.always or pays(*self.calibration.seconds(op, self.threads)):
            return None
        return "the cost model predicts no gain at this size"

    def _is_probe(self, queries: int) -> bool:
        """A context starts with a trial graph, of a token for each sequence, and turns flash attention off
        for good if any device but the CPU takes it there. The next graph is longer."""
        if self._probe == 0 and queries <= _MOST_SEQUENCES:
            self._probe = queries
        elif self._probe != queries:
            self._probe = None
        return self._probe is not None

    def compute(self, node: int, threads: int) -> None:
        self._probe = None
        self._host.repeat(fingerprint(node), lambda: read_op(self.ggml, node), threads)
        if self.ran is not None:
            self.ran.add(node)


class DeviceRunner(Runner):
    """For a device with memory of its own."""

    memory: MirroredMemory

    def __init__(self, ggml: Ggml, device: Device, selection: Selection) -> None:
        super().__init__(ggml, device, selection)
        if unknown := sorted(set(device.ops) - op_names(ggml) - MOVES):
            raise ValueError(f"the device {device.name} lists {unknown[0]!r}, which is no op's name in ggml")
        self.memory = MirroredMemory(ggml, device)
        self._announce = functools.cache(
            lambda *cause: log.warning("twinyoke: %s runs on the CPU: %s", *cause)
        )

    def _why_not(self, op: Op) -> str | None:
        if op.output.type not in arrays.WRITABLE:
            return f"its result is of type {op.output.type}"
        for tensor in op.inputs:
            if tensor and not arrays.is_readable(self.ggml, tensor):
                return f"ggml cannot decode {tensor.type}"
        if op.name == "SET_ROWS":
            op.options["window"] = arrays.window_of(op.output)
        if (reason := self.device.refuses(op)) and not isinstance(reason, str):
            return "the device gives no reason"
        return reason or None

    def takes(self, node: int) -> bool:
        """A write to a KV cache on the device is always claimed, since ggml aborts otherwise. If the
        device cannot do it, `compute` runs it with ggml's CPU, on the host's copy."""
        if super().takes(node):
            return True
        root = ggml_tensor.from_address(node).view_src
        if not root or not self.memory.holds(read_tensor(self.ggml, root)):
            return False
        buffer = ggml_backend_buffer.from_address(ggml_tensor.from_address(root).buffer)
        return bool(buffer.usage != FOR_COMPUTE)

    def compute(self, node: int, threads: int) -> None:
        op = read_op(self.ggml, node)
        if not op.output.elements:
            return
        reason = self.why_not(node)
        if op.name == "SET_ROWS" and not (self.memory.holds(op.output) and arrays.window_of(op.output)):
            reason = reason or "the device cannot address its destination"
        if reason:
            self._announce(op.name, reason)
            self._run_on_mirror(node, op, threads)
            self.memory.forget(op.output)
            return
        try:
            self._run(node, op, threads)
        except Exception as error:
            error.add_note(f"(in {op.name}, making {op.output.name})")
            raise
        if self.ran is not None:
            self.ran.add(node)
        if ggml_tensor.from_address(node).flags & IS_OUTPUT:
            self.memory.to_mirror(op.output)  # Unlike a later download, this can return FAILED.

    def _run_on_mirror(self, node: int, op: Op, threads: int) -> None:
        for tensor in (*op.inputs, op.output.root):
            if tensor:
                self.memory.to_mirror(tensor)
        run_on_cpu(self.ggml, node, threads)

    def _run(self, node: int, op: Op, threads: int) -> None:
        op = self._for_device(op)
        self.memory.write(op.output, self._result(op, self._values(op)))

    def _result(self, op: Op, values: list[Any]) -> Any:
        if (result := self.device.run(op, values)) is None:
            raise TypeError("run returned nothing")
        return result

    def _for_device(self, op: Op) -> Op:
        """SET_ROWS changes part of its destination, so the device gets the whole and a window."""
        root = op.output.root
        if op.name != "SET_ROWS" or root is None:
            return op
        return Op(op.name, (*op.inputs[:2], root), root, {"window": arrays.window_of(op.output)})

    def _values(self, op: Op) -> list[Any]:
        return [tensor and self._value(tensor) for tensor in op.inputs]

    def _value(self, tensor: Tensor) -> Any:
        if not tensor.elements:
            return self.device.upload(arrays.blank(tensor), tensor)
        return self.memory.read(tensor)
