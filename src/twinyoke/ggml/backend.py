"""The tables of callbacks through which ggml sees a device. No exception may cross them."""

import ctypes
import functools
import mmap
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint8
from ctypes import c_void_p as pointer
from typing import Any

from . import structs
from .callbacks import address_of, guarded, hold_signals
from .devices.device import title
from .devices.host import REPACKED
from .memory import BUFFER_TYPE, MirroredMemory
from .nodes import VIEWS, nodes_of, read_tensor
from .runners import Runner
from .structs import FAILED, SUCCESS, ggml_tensor

NAME = "twinyoke"
_ALIGNMENT = 64
_NAN_BYTE = 0xFF

_alive: list[Any] = []
"""ggml has no way to say that it is done with a table, so none is ever freed."""


class Backend:
    def __init__(self, runner: Runner, on_lost_result: Callable[[], None] = lambda: None) -> None:
        """`on_lost_result` is called when a download fails. ggml's callback for one returns no status."""
        _alive.append(self)
        hold_signals()
        self.runner, self.ggml, self._on_lost_result = runner, runner.ggml, on_lost_result
        self.error: BaseException | None = None
        """The last one raised in a callback."""
        self._is_broken = False
        self._views = {number for number, name in enumerate(self.ggml.op_names) if name in VIEWS}
        self._streams: dict[int, structs.ggml_backend] = {}
        self._threads: dict[int, int] = {}
        self._buffers: dict[int, mmap.mmap] = {}
        self._lock: AbstractContextManager[Any] = threading.RLock() if runner.memory else nullcontext()
        self.description = title(runner.device.name, runner.device.emulated, runner.device.simulated)
        self._name, self._description = _text(NAME), _text(self.description)
        self._guid = _text(f"{NAME:16}")

        self._registry = structs.ggml_backend_reg(structs.API_VERSION)
        self._device = structs.ggml_backend_device(reg=ctypes.addressof(self._registry))
        self.registry, self.device = ctypes.addressof(self._registry), ctypes.addressof(self._device)
        self._get_name = self._callback(pointer, [pointer], lambda _: self._name)
        self._fill_registry()
        self._fill_device()
        if runner.memory:
            self._buffer_type = self._mirrored_buffer_type(runner.memory)
        else:
            self._buffer_type = self.ggml.backend_cpu_buffer_type()

    def _callback(
        self, result: Any, arguments: list[Any], function: Callable[..., Any], on_error: Any = 0
    ) -> int:
        """If a callback that cannot return FAILED raises, every later graph fails instead."""

        def failed(error: BaseException) -> Any:
            self.report(error, lasting=on_error != FAILED)
            return on_error if result else None

        _alive.append(callback := ctypes.CFUNCTYPE(result, *arguments)(guarded(function, failed)))
        return address_of(callback)

    def report(self, error: BaseException, *, lasting: bool = True) -> None:
        if not self._is_broken:
            print(f"twinyoke: the device {self.description} failed:", file=sys.stderr)
            traceback.print_exception(error)
            sys.stderr.flush()
            self.error, self._is_broken = error, lasting

    def _fill_registry(self) -> None:
        table = self._registry.iface
        functions = {b"ggml_backend_set_n_threads": self._callback(None, [pointer, c_int], self._set_threads)}
        table.get_name = self._get_name
        table.get_device_count = self._callback(c_size_t, [pointer], lambda _: 1)
        table.get_device = self._callback(pointer, [pointer, c_size_t], lambda *_: self.device)
        table.get_proc_address = self._callback(
            pointer, [pointer, c_char_p], lambda _, name: functions.get(name)
        )

    def _fill_device(self) -> None:
        table = self._device.iface
        self._kind = structs.GPU if self.runner.memory else structs.ACCELERATOR
        table.get_name = self._get_name
        table.get_description = self._callback(pointer, [pointer], lambda _: self._description)
        table.get_memory = self._callback(None, [pointer] * 3, self._get_memory)
        table.get_type = self._callback(c_int, [pointer], lambda _: self._kind)
        table.get_props = self._callback(None, [pointer] * 2, self._get_props)
        table.init_backend = self._callback(pointer, [pointer] * 2, self._start_stream)
        table.get_buffer_type = self._callback(pointer, [pointer], lambda _: self._buffer_type)
        table.supports_op = self._callback(c_bool, [pointer] * 2, self._supports_op, on_error=True)
        supports_buffer_type = functools.cache(self._supports_buffer_type)
        table.supports_buft = self._callback(c_bool, [pointer] * 2, supports_buffer_type)
        self._stream_table = structs.ggml_backend_i(
            get_name=self._get_name,
            free=self._callback(None, [pointer], self._streams.pop),
            graph_compute=self._callback(c_int, [pointer] * 2, self._compute, on_error=FAILED),
        )

    def _get_memory(self, _: int, free: int, total: int) -> None:
        size = self.runner.device.free_bytes() if self.runner.memory else 0
        c_size_t.from_address(free).value = c_size_t.from_address(total).value = size

    def _get_props(self, _: int, address: int) -> None:
        props = structs.ggml_backend_dev_props(self._name, self._description, type=self._kind)
        props.caps.mmap_support = True
        ctypes.memmove(address, ctypes.addressof(props), ctypes.sizeof(props))
        layout = structs.ggml_backend_dev_props
        self._get_memory(0, address + layout.memory_free.offset, address + layout.memory_total.offset)

    def _start_stream(self, *_: int) -> int:
        stream = structs.ggml_backend(self._guid, self._stream_table, self.device)
        self._streams[ctypes.addressof(stream)] = stream
        self.runner.context_started()
        hold_signals()
        return ctypes.addressof(stream)

    def _set_threads(self, stream: int, count: int) -> None:
        self._threads[stream] = self.runner.threads = max(1, count)

    def _supports_op(self, _: int, node: int) -> bool:
        """If this raises, the op is taken, so that its graph fails rather than go on without the device."""
        return ggml_tensor.from_address(node).op in self._views or self.runner.takes(node)

    def _supports_buffer_type(self, _: int, kind: int) -> bool:
        if self.runner.memory:
            return bool(kind == self._buffer_type)
        return bool(self.ggml.backend_buft_is_host(kind) or self.ggml.buffer_type_name(kind) == REPACKED)

    def _compute(self, stream: int, graph: int) -> int:
        if self._is_broken:
            return FAILED
        hold_signals()
        with self._lock:
            for node in nodes_of(self.ggml, graph):
                raw = ggml_tensor.from_address(node)
                if raw.op not in self._views and raw.flags & structs.IS_COMPUTED:
                    self.runner.compute(node, self._threads.get(stream, self.runner.threads))
        return SUCCESS

    def _mirrored_buffer_type(self, memory: MirroredMemory) -> int:
        fields = structs.ggml_backend_buffer.from_address

        def allocate(kind: int, size: int) -> int | None:
            try:
                mirror = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
            except (OSError, OverflowError):
                return None
            base = ctypes.addressof(ctypes.c_char.from_buffer(mirror))
            self._buffers[base] = mirror
            return int(self.ggml.backend_buffer_init(kind, table, base, size))

        def free(buffer: int) -> None:
            with self._lock:
                memory.release(fields(buffer).context, fields(buffer).size)
                del self._buffers[fields(buffer).context]

        def clear(buffer: int, byte: int) -> None:
            with self._lock:
                memory.release(fields(buffer).context, fields(buffer).size)
                ctypes.memset(fields(buffer).context, byte, fields(buffer).size)

        def upload(buffer: int, tensor: int, source: int, offset: int, size: int) -> None:
            with self._lock:
                lasting = fields(buffer).usage != structs.FOR_COMPUTE
                memory.set(read_tensor(self.ggml, tensor), source, offset, size, lasting=lasting)

        def download(_: int, tensor: int, destination: int, offset: int, size: int) -> None:
            try:
                with self._lock:
                    memory.get(read_tensor(self.ggml, tensor), destination, offset, size)
            except BaseException as error:
                ctypes.memset(destination, _NAN_BYTE, size)
                self.report(error)
                self._on_lost_result()

        transfer = [pointer, pointer, pointer, c_size_t, c_size_t]
        table = structs.ggml_backend_buffer_i(
            free_buffer=self._callback(None, [pointer], free),
            get_base=self._callback(pointer, [pointer], lambda buffer: fields(buffer).context),
            set_tensor=self._callback(None, transfer, upload),
            get_tensor=self._callback(None, transfer, download),
            clear=self._callback(None, [pointer, c_uint8], clear),
        )
        name = _text(BUFFER_TYPE)
        _alive.append(kind := structs.ggml_backend_buffer_type(device=self.device))
        kind.iface.get_name = self._callback(pointer, [pointer], lambda _: name)
        kind.iface.alloc_buffer = self._callback(pointer, [pointer, c_size_t], allocate)
        kind.iface.get_alignment = self._callback(c_size_t, [pointer], lambda _: _ALIGNMENT)
        return ctypes.addressof(kind)


def _text(text: str) -> int:
    _alive.append(buffer := ctypes.create_string_buffer(text.encode(errors="replace")))
    return ctypes.addressof(buffer)
