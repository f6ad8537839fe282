"""ggml's structs, as the pinned llama.cpp lays them out. A test checks each field against its headers."""

from ctypes import Structure, c_bool, c_char, c_char_p, c_int, c_int64, c_size_t, c_uint8, c_void_p
from typing import Any

API_VERSION = 3
SUCCESS, FAILED = 0, -1
CPU, GPU, ACCELERATOR = 0, 1, 3
"""Kinds of device."""
FOR_COMPUTE = 2
"""A buffer's usage."""
IS_OUTPUT, IS_COMPUTED = 2, 16
"""A tensor's flags."""


def _slots(names: str) -> list[tuple[str, Any]]:
    return [(name, c_void_p) for name in names.split()]


class ggml_tensor(Structure):
    _fields_ = (
        ("type", c_int), ("buffer", c_void_p), ("ne", c_int64 * 4), ("nb", c_size_t * 4), ("op", c_int),
        ("op_params", c_uint8 * 64), ("flags", c_int), ("src", c_void_p * 10), ("view_src", c_void_p),
        ("view_offs", c_size_t), ("data", c_void_p), ("name", c_char * 64), ("extra", c_void_p),
        ("padding", c_char * 8),
    )  # fmt: skip


class ggml_type_traits(Structure):
    _fields_ = (
        ("type_name", c_char_p), ("blck_size", c_int64), ("blck_size_interleave", c_int64),
        ("type_size", c_size_t), ("is_quantized", c_bool), *_slots("to_float from_float_ref"),
    )  # fmt: skip


class ggml_init_params(Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class ggml_backend_buffer_type_i(Structure):
    _fields_ = _slots(
        "get_name alloc_buffer alloc_buffer_n get_alignment get_max_size get_alloc_size get_alloc_size_n "
        "is_host"
    )


class ggml_backend_buffer_type(Structure):
    _fields_ = (("iface", ggml_backend_buffer_type_i), *_slots("device context"))


class ggml_backend_buffer_i(Structure):
    _fields_ = _slots(
        "free_buffer get_base init_tensor memset_tensor set_tensor get_tensor set_tensor_2d get_tensor_2d "
        "cpy_tensor clear reset set_tensor_n get_tensor_n cpy_tensor_n"
    )


class ggml_backend_buffer(Structure):
    _fields_ = (
        ("iface", ggml_backend_buffer_i),
        *_slots("buft context"),
        ("size", c_size_t),
        ("usage", c_int),
    )


class ggml_backend_i(Structure):
    _fields_ = _slots(
        "get_name free set_tensor_async get_tensor_async set_tensor_2d_async get_tensor_2d_async "
        "cpy_tensor_async synchronize graph_plan_create graph_plan_free graph_plan_update graph_plan_compute "
        "graph_compute event_record event_wait graph_optimize"
    )


class ggml_backend(Structure):
    _fields_ = (("guid", c_void_p), ("iface", ggml_backend_i), *_slots("device context"))


class ggml_backend_dev_caps(Structure):
    _fields_ = tuple(
        (name, c_bool) for name in ("async", "host_buffer", "buffer_from_host_ptr", "events", "mmap_support")
    )


class ggml_backend_dev_props(Structure):
    _fields_ = (
        *_slots("name description"), ("memory_free", c_size_t), ("memory_total", c_size_t), ("type", c_int),
        ("device_id", c_void_p), ("caps", ggml_backend_dev_caps),
    )  # fmt: skip


class ggml_backend_device_i(Structure):
    _fields_ = _slots(
        "get_name get_description get_memory get_type get_props init_backend get_buffer_type "
        "get_host_buffer_type buffer_from_host_ptr supports_op supports_buft offload_op event_new event_free "
        "event_synchronize"
    )


class ggml_backend_device(Structure):
    _fields_ = (("iface", ggml_backend_device_i), *_slots("reg context"))


class ggml_backend_reg_i(Structure):
    _fields_ = _slots("get_name get_device_count get_device get_proc_address")


class ggml_backend_reg(Structure):
    _fields_ = (("api_version", c_int), ("iface", ggml_backend_reg_i), ("context", c_void_p))
