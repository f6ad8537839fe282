"""Make tensors and run single nodes, outside any model."""

import ctypes
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from twinyoke.arrays import Array

from .arrays import NATIVE, bf16_bits
from .bindings import Ggml
from .nodes import read_tensor
from .structs import IS_COMPUTED, SUCCESS, ggml_init_params, ggml_tensor

_CONTEXT_BYTES = 1 << 16


class Workbench(ExitStack):
    """A context manager. Tensors are addresses, and all are freed on leaving it."""

    def __init__(self, ggml: Ggml, threads: int = 1) -> None:
        super().__init__()
        self.ggml, self._threads = ggml, threads

    def __enter__(self) -> Self:
        ggml = self.ggml
        self.context = ggml.init(ggml_init_params(_CONTEXT_BYTES, None, True))
        self.callback(ggml.free, self.context)
        self._cpu = ggml.backend_dev_init(ggml.cpu_device, None)
        self.callback(ggml.backend_free, self._cpu)
        set_threads = ggml.cpu_function("ggml_backend_set_n_threads", None, ctypes.c_void_p, ctypes.c_int)
        set_threads(self._cpu, self._threads)
        return self

    def allocated(self, tensor: int, buffer_type: int | None = None) -> int:
        ggml = self.ggml
        size = read_tensor(ggml, tensor).span
        buffer = ggml.backend_buft_alloc_buffer(buffer_type or ggml.backend_cpu_buffer_type(), size + 64)
        if not buffer:
            raise MemoryError(f"ggml cannot allocate {size} bytes")
        self.callback(ggml.backend_buffer_free, buffer)
        ggml.backend_tensor_alloc(buffer, tensor, ggml.backend_buffer_get_base(buffer))
        return tensor

    def tensor(self, kind: str, values: Array, buffer_type: int | None = None) -> int:
        """`values` has four dimensions, and is quantized if need be."""
        ggml = self.ggml
        described = ggml.new_tensor_4d(self.context, ggml.types[kind], *values.shape[::-1])
        tensor = self.allocated(described, buffer_type)
        content: Any = np.ascontiguousarray(values, NATIVE.get(kind, "float32"))
        if kind == "bf16":
            content = bf16_bits(content)
        elif kind not in NATIVE:
            floats, content = content, np.empty(read_tensor(ggml, tensor).span, np.uint8)
            rows = floats.size // floats.shape[3]
            ggml.quantize_chunk(
                ggml.types[kind], floats.ctypes.data, content.ctypes.data, 0, rows, floats.shape[3], None
            )
        ggml.backend_tensor_set(tensor, content.ctypes.data, 0, content.nbytes)
        return tensor

    def graph(self, node: int) -> int:
        graph: int = self.ggml.new_graph_custom(self.context, 1, False)
        self.ggml.graph_add_node(graph, node)
        ggml_tensor.from_address(node).flags |= IS_COMPUTED
        return graph

    def compute(self, graph: int) -> None:
        """With ggml's CPU backend."""
        if self.ggml.backend_graph_compute(self._cpu, graph) != SUCCESS:
            raise RuntimeError("ggml's CPU backend failed")


def run_on_cpu(ggml: Ggml, node: int, threads: int) -> None:
    with Workbench(ggml, threads) as bench:
        bench.compute(bench.graph(node))
