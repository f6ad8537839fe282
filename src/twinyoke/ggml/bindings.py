"""The ggml in this process: its functions, its names for ops and types, and whether we know it."""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import os
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t
from ctypes import c_void_p as pointer
from typing import Any

from twinyoke.kernels.cpu.threads import Team, team_of

from . import structs
from .devices.host import REPACKED

PACKAGE_VERSION, COMMIT = "0.3.38", "f5e6915"
"""The llama-cpp-python that is pinned, and the llama.cpp inside it."""
_OPS, _UNARY_OPS, _GLU_OPS, _TYPES = 101, 22, 7, 44
_OP_NAMES_DIGEST = "8ea882ffbe735ee6"

_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "commit": (c_char_p,),
    "op_name": (c_char_p, c_int),
    "unary_op_name": (c_char_p, c_int),
    "glu_op_name": (c_char_p, c_int),
    "get_type_traits": (pointer, c_int),
    "tensor_overhead": (c_size_t,),
    "init": (pointer, structs.ggml_init_params),
    "free": (None, pointer),
    "new_tensor_4d": (pointer, pointer, c_int, c_int64, c_int64, c_int64, c_int64),
    "mul_mat": (pointer, pointer, pointer, pointer),
    "flash_attn_ext": (pointer, *[pointer] * 5, c_float, c_float, c_float),
    "quantize_chunk": (c_size_t, c_int, pointer, pointer, c_int64, c_int64, c_int64, pointer),
    "new_graph_custom": (pointer, pointer, c_size_t, c_bool),
    "graph_add_node": (None, pointer, pointer),
    "graph_n_nodes": (c_int, pointer),
    "graph_nodes": (pointer, pointer),
    "backend_register": (None, pointer),
    "backend_unload": (None, pointer),
    "backend_load_all": (None,),
    "backend_dev_by_type": (pointer, c_int),
    "backend_dev_backend_reg": (pointer, pointer),
    "backend_dev_description": (c_char_p, pointer),
    "backend_dev_init": (pointer, pointer, c_char_p),
    "backend_reg_get_proc_address": (pointer, pointer, c_char_p),
    "backend_free": (None, pointer),
    "backend_graph_compute": (c_int, pointer, pointer),
    "backend_cpu_buffer_type": (pointer,),
    "backend_buft_name": (c_char_p, pointer),
    "backend_buft_is_host": (c_bool, pointer),
    "backend_buft_alloc_buffer": (pointer, pointer, c_size_t),
    "backend_buffer_init": (pointer, pointer, structs.ggml_backend_buffer_i, pointer, c_size_t),
    "backend_buffer_free": (None, pointer),
    "backend_buffer_get_base": (pointer, pointer),
    "backend_tensor_alloc": (c_int, pointer, pointer, pointer),
    "backend_tensor_set": (None, pointer, pointer, c_size_t, c_size_t),
}


class Ggml:
    """`ggml.op_name(...)` calls `ggml_op_name`, and so on for the functions listed above."""

    def __init__(self, path: str) -> None:
        """`path` is of a library that is loaded already, and is ggml or is linked to it."""
        try:
            self.library = ctypes.CDLL(path)
            for name, (result, *arguments) in _FUNCTIONS.items():
                setattr(self, name, ctypes.CFUNCTYPE(result, *arguments)((f"ggml_{name}", self.library)))
        except (OSError, AttributeError):
            raise _unknown(
                "its functions are not all there: it is another version, or is linked statically"
            ) from None
        # A build made without git does not know its commit. The other checks must do then.
        if not (commit := self.commit().decode()).startswith((COMMIT, "unknown")):
            raise _unknown(f"it is from commit {commit}")
        if not self.backend_dev_by_type(structs.CPU):
            self.backend_load_all()
        self.cpu_device = self.backend_dev_by_type(structs.CPU)
        if not self.cpu_device:
            raise ValueError("this ggml has no CPU backend")
        self._cpu_registry = self.backend_dev_backend_reg(self.cpu_device)
        if difference := self._differs():
            raise _unknown(difference)
        self.op_names = _names(self.op_name, _OPS)
        if hashlib.sha256(" ".join(self.op_names).encode()).hexdigest()[:16] != _OP_NAMES_DIGEST:
            raise _unknown("it has other ops")
        self.unary_names = _names(self.unary_op_name, _UNARY_OPS)
        self.glu_names = _names(self.glu_op_name, _GLU_OPS)
        self.traits = [
            structs.ggml_type_traits.from_address(self.get_type_traits(number)) for number in range(_TYPES)
        ]
        self.types = {
            traits.type_name.decode(): number for number, traits in enumerate(self.traits) if traits.blck_size
        }
        self.buffer_type_name = functools.cache(lambda address: self.backend_buft_name(address).decode())

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"ggml_{name} is not bound")

    def _differs(self) -> str | None:
        """How ggml's structs differ from ours, if they do. ggml adds callbacks without raising its API
        version, so the known field after each of the CPU backend's tables of callbacks is checked too."""
        registry = self._cpu_registry
        if (version := structs.ggml_backend_reg.from_address(registry).api_version) != structs.API_VERSION:
            return f"its backend API has version {version}"
        backend, kind = self.backend_dev_init(self.cpu_device, None), self.backend_cpu_buffer_type()
        buffer = self.backend_buft_alloc_buffer(kind, 64)
        is_same = (
            structs.ggml_backend_device.from_address(self.cpu_device).reg == registry
            and structs.ggml_backend.from_address(backend).device == self.cpu_device
            and structs.ggml_backend_buffer.from_address(buffer).buft == kind
            and self.tensor_overhead() == 32 + ctypes.sizeof(structs.ggml_tensor)
        )
        self.backend_buffer_free(buffer)
        self.backend_free(backend)
        return None if is_same else "its structs are laid out differently"

    def cpu_function(self, name: str, result: Any, *arguments: Any) -> Any:
        address = self.backend_reg_get_proc_address(self._cpu_registry, name.encode())
        return ctypes.CFUNCTYPE(result, *arguments)(address)

    def repacked_buffer_type(self) -> int | None:
        extras = self.cpu_function("ggml_backend_dev_get_extra_bufts", ctypes.POINTER(pointer), pointer)
        kinds = _until_null(extras(self.cpu_device))
        return next((kind for kind in kinds if self.buffer_type_name(kind) == REPACKED), None)

    def cpu_features(self) -> list[bytes]:
        """What the CPU backend was compiled with."""
        features = self.cpu_function("ggml_backend_get_features", ctypes.POINTER(c_char_p), pointer)
        return _until_null(features(self._cpu_registry))

    def team(self) -> Team | None:
        """ggml's OpenMP threads. Its CPU backend may be a plug-in, and not linked to the main library."""
        if team := team_of(self.library):
            return team
        if hasattr(os, "RTLD_NOLOAD"):  # Windows has neither this flag nor that library.
            with contextlib.suppress(OSError):
                return team_of(ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD))
        return None


def _names(name_of: Any, count: int) -> list[str]:
    return [name_of(number).decode() for number in range(count)]


def _until_null(array: Any) -> list[Any]:
    entries = (array[index] for index in itertools.count())
    return list(itertools.takewhile(lambda entry: entry is not None, entries))


def _unknown(cause: str) -> ValueError:
    return ValueError(
        f"this ggml is not the one that twinyoke knows, from llama-cpp-python {PACKAGE_VERSION} "
        f"(llama.cpp {COMMIT}, as shared libraries): {cause}"
    )


@functools.cache
def llama_cpp() -> Any:
    try:
        import llama_cpp
    except ImportError:
        raise ValueError(
            "llama-cpp-python is not installed: install twinyoke with its extra [llama]"
        ) from None
    except (OSError, RuntimeError, AttributeError) as error:
        raise ValueError(f"llama-cpp-python cannot load its library: {error}") from None
    if llama_cpp.__version__ != PACKAGE_VERSION:
        raise _unknown(f"it is from llama-cpp-python {llama_cpp.__version__}")
    return llama_cpp


@functools.cache
def in_process() -> Ggml:
    """The ggml that llama-cpp-python has loaded."""
    return Ggml(llama_cpp().llama_cpp._lib._name)
