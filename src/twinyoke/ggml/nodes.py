"""Translate ggml's nodes into the ops that devices take."""

import ctypes
import struct
from typing import NamedTuple

from .bindings import Ggml
from .devices.device import Op, Tensor
from .structs import ggml_backend_buffer, ggml_tensor

VIEWS = frozenset({"NONE", "RESHAPE", "VIEW", "PERMUTE", "TRANSPOSE"})
"""They compute nothing."""
MOVES = frozenset({"VIEW", "WRITE"})
"""What a device does in place of views: read and write part of a tensor."""


class _Signature(NamedTuple):
    inputs: int
    layout: str = ""
    """Of `op_params`, for `struct`."""
    options: str = ""


_NORM = _Signature(1, "f", "eps")
_GATED = _Signature(2, "4xi", "swapped")
_SIGNATURES = {
    "MUL_MAT": _Signature(2, "4xi", "hint"),
    "FLASH_ATTN_EXT": _Signature(6, "3f", "scale max_bias softcap"),
    "SOFT_MAX": _Signature(3, "2f", "scale max_bias"),
    "ROPE": _Signature(
        3,
        "4x4i6f16xi",
        "dims mode exact_ramp context base freq_scale ext_factor attn_factor beta_fast beta_slow offset",
    ),
    "NORM": _NORM,
    "RMS_NORM": _NORM,
    "L2_NORM": _NORM,
    "GROUP_NORM": _Signature(1, "if", "groups eps"),
    "SCALE": _Signature(1, "2f", "scale bias"),
    "CLAMP": _Signature(1, "2f", "low high"),
    "LEAKY_RELU": _Signature(1, "f", "slope"),
    "CONCAT": _Signature(2, "i", "axis"),
    "CPY": _Signature(1),
    **dict.fromkeys(("REGLU", "GEGLU", "SWIGLU", "GEGLU_ERF", "GEGLU_QUICK"), _GATED),
}


def op_names(ggml: Ggml) -> frozenset[str]:
    return frozenset({*ggml.op_names, *ggml.unary_names, *ggml.glu_names}) - {"UNARY", "GLU", *VIEWS}


def name_of(ggml: Ggml, node: ggml_tensor) -> str:
    """UNARY and GLU nodes are named for their activation, such as SILU or SWIGLU."""
    name = ggml.op_names[node.op]
    if name == "UNARY":
        return ggml.unary_names[int(node.op_params[0])]
    return ggml.glu_names[int(node.op_params[0])] if name == "GLU" else name


def read_tensor(ggml: Ggml, address: int) -> Tensor:
    raw = ggml_tensor.from_address(address)
    traits, buffer = ggml.traits[raw.type], raw.buffer
    return Tensor(
        raw.name.decode(errors="replace"),
        traits.type_name.decode(),
        tuple(raw.ne[::-1]),
        tuple(raw.nb[::-1]),
        traits.blck_size,
        traits.type_size,
        raw.data or 0,
        ggml.buffer_type_name(ggml_backend_buffer.from_address(buffer).buft) if buffer else "",
        read_tensor(ggml, raw.view_src) if raw.view_src else None,
    )


def read_op(ggml: Ggml, address: int) -> Op:
    node = ggml_tensor.from_address(address)
    name, sources = name_of(ggml, node), node.src[:]
    signature = _SIGNATURES.get(name) or _Signature(
        max((i + 1 for i, source in enumerate(sources) if source), default=0)
    )
    values = struct.unpack_from(signature.layout, node.op_params)
    return Op(
        name,
        tuple([read_tensor(ggml, source) if source else None for source in sources[: signature.inputs]]),
        read_tensor(ggml, address),
        dict(zip(signature.options.split(), values, strict=True)),
    )


def fingerprint(address: int) -> bytes:
    """A cache key: nodes with equal keys read as the same op. It is ten times quicker than `read_op`."""
    node = ggml_tensor.from_address(address)
    sources = [bytes(ggml_tensor.from_address(source)) for source in node.src[:] if source]
    return b"".join([bytes(node), *sources])


def nodes_of(ggml: Ggml, graph: int) -> list[int]:
    count = ggml.graph_n_nodes(graph)
    return list((ctypes.c_void_p * count).from_address(ggml.graph_nodes(graph))) if count else []
