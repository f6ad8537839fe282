"""ggml's ops in plain torch, on four-dimensional tensors. Arithmetic is in float32."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .alibi import slopes
from .device import Op, Window
from .rope import NEOX, cos_and_sin, paired

_SCORES_AT_ONCE = 1 << 24
_WEIGHTS_AT_ONCE = 1 << 22


def _quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "ABS": torch.abs, "SGN": torch.sign, "NEG": torch.neg, "STEP": lambda x: (x > 0).float(),
    "TANH": torch.tanh, "ELU": F.elu, "RELU": F.relu, "SIGMOID": torch.sigmoid, "SILU": F.silu,
    "GELU": partial(F.gelu, approximate="tanh"), "GELU_ERF": F.gelu, "GELU_QUICK": _quick_gelu,
    "HARDSWISH": F.hardswish, "HARDSIGMOID": F.hardsigmoid, "EXP": torch.exp, "SOFTPLUS": F.softplus,
    "SQR": torch.square, "SQRT": torch.sqrt, "LOG": torch.log,
}  # fmt: skip
GATES = {
    "REGLU": "RELU",
    "GEGLU": "GELU",
    "SWIGLU": "SILU",
    "GEGLU_ERF": "GELU_ERF",
    "GEGLU_QUICK": "GELU_QUICK",
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "ADD": torch.add,
    "SUB": torch.sub,
    "MUL": torch.mul,
    "DIV": torch.div,
}


def repeated(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """ggml broadcasts by repeating the whole, where one extent divides the other."""
    counts = [1 if size <= 1 else wanted // size for size, wanted in zip(x.shape, shape, strict=True)]
    return x.repeat(counts) if max(counts) > 1 else x


def _mul_mat(weights: Tensor, x: Tensor) -> Tensor:
    """Consecutive matrices of `x` share one of the weights, so they are stacked into one product."""
    (outer, inner, tokens, depth), (a, b, rows, _) = x.shape, weights.shape
    stacked = x.float().reshape(a, outer // a, b, inner // b * tokens, depth).transpose(1, 2).flatten(2, 3)
    parts = weights.split(1 + _WEIGHTS_AT_ONCE // (1 + depth), dim=2)
    product = torch.cat([stacked @ piece.float().mT for piece in parts], dim=3)
    return torch.unflatten(product, 2, (outer // a, -1)).transpose(1, 2).reshape(outer, inner, tokens, rows)


def _soft_max(x: Tensor, mask: Tensor | None, sinks: Tensor | None, scale: float, max_bias: float) -> Tensor:
    scores = x.float() * scale
    if mask is not None:
        added = repeated(mask[:, :, : x.shape[2]].float(), x.shape)
        if max_bias > 0:
            added = added * torch.tensor(slopes(x.shape[1], max_bias), device=x.device)[:, None, None]
        scores = scores + added
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().reshape(1, -1, 1, 1).expand(*x.shape[:3], 1)], dim=3)
    sees_nothing = scores.amax(3, keepdim=True) == -math.inf
    return scores.softmax(3).masked_fill(sees_nothing, 0.0)[..., : x.shape[3]]


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    kv_rows: None,
    scale: float,
    max_bias: float,
    softcap: float,
) -> Tensor:
    chunk, parts = max(1, _SCORES_AT_ONCE // (q.shape[0] * q.shape[1] * k.shape[2])), []
    for first in range(0, q.shape[2], chunk):
        scores = _mul_mat(k, q[:, :, first : first + chunk]) * scale
        scores = torch.tanh(scores / softcap) * softcap if softcap else scores
        weights = _soft_max(scores, None if mask is None else mask[:, :, first:], sinks, 1.0, max_bias)
        parts.append(_mul_mat(v.mT, weights))
    return torch.cat(parts, dim=2).transpose(1, 2)


def _rope(x: Tensor, positions: Tensor, factors: Tensor | None, **options: Any) -> Tensor:
    cos, sin = (table[:, None] for table in cos_and_sin(positions.flatten()[: x.shape[1]], factors, options))
    first, second = paired(options)
    out = x.to(torch.float32, copy=True)
    a, b = out[..., first], out[..., second]
    out[..., first], out[..., second] = a * cos - b * sin, a * sin + b * cos
    return out


def _group_norm(x: Tensor, groups: int, eps: float) -> Tensor:
    parts = x.float().split(-(-x.shape[1] // groups), dim=1)
    return torch.cat([F.layer_norm(group, group.shape[1:], eps=eps) for group in parts], dim=1)


def _gated(name: str, x: Tensor, other: Tensor | None, swapped: bool) -> Tensor:
    if other is None:
        x, other = x.split(x.shape[3] // 2, dim=3)[:2][:: -1 if swapped else 1]
    return _UNARY[GATES[name]](x.float()) * other.float()


def _outer_indices(x: Tensor) -> tuple[Tensor, Tensor]:
    outer, inner = (torch.arange(extent, device=x.device) for extent in x.shape[:2])
    return outer[:, None, None], inner[:, None]


def _get_rows(x: Tensor, indices: Tensor) -> Tensor:
    return x[*_outer_indices(x), indices[0].long()]


def part(root: Tensor, window: Window) -> Tensor:
    return root.as_strided(window.shape, window.strides, root.storage_offset() + window.offset)


def _set_rows(rows: Tensor, indices: Tensor, root: Tensor, window: Window) -> Tensor:
    places = repeated(indices[0].long(), rows.shape[:3])
    part(root, window)[*_outer_indices(rows), places] = rows.to(root.dtype)
    return root


def _write(root: Tensor, value: Tensor, window: Window) -> Tensor:
    part(root, window).copy_(value)
    return root


_OTHERS: dict[str, Callable[..., Tensor]] = {
    "MUL_MAT": lambda weights, x, hint: _mul_mat(weights, x),
    "SOFT_MAX": _soft_max,
    "FLASH_ATTN_EXT": _attention,
    "ROPE": _rope,
    "NORM": lambda x, eps: F.layer_norm(x.float(), x.shape[3:], eps=eps),
    "RMS_NORM": lambda x, eps: x * torch.rsqrt(x.float().square().mean(3, keepdim=True) + eps),
    "L2_NORM": lambda x, eps: F.normalize(x.float(), dim=3, eps=eps),
    "GROUP_NORM": _group_norm,
    "SCALE": lambda x, scale, bias: x.float() * scale + bias,
    "CLAMP": lambda x, low, high: x.float().clamp(low, high),
    "LEAKY_RELU": lambda x, slope: F.leaky_relu(x.float(), slope),
    "SUM_ROWS": lambda x: x.float().sum(3, keepdim=True),
    "CONCAT": lambda a, b, axis: torch.cat([a, b], dim=3 - axis),
    "GET_ROWS": _get_rows,
    "SET_ROWS": _set_rows,
    "VIEW": part,
    "WRITE": _write,
}
COPIES = ("CPY", "CONT", "DUP")
IN_PLACE = ("SET_ROWS", "WRITE")
NAMES = frozenset({*_UNARY, *GATES, *_BINARY, *_OTHERS, *COPIES})


def refusal(op: Op) -> str | None:
    if op.name == "ROPE" and op.options["mode"] not in (0, NEOX):
        return "it rotates by several positions at once, as for images"
    if op.name == "FLASH_ATTN_EXT" and op.inputs[5]:
        return "it picks its keys from the cache by a list"
    return None


def compute(op: Op, inputs: list[Tensor | None]) -> Tensor:
    """The result has any strides and dtype, and may be a view of an input."""
    first: Any = inputs[0]
    if op.name in _OTHERS:
        return _OTHERS[op.name](*inputs, **op.options)
    if op.name in _UNARY:
        return _UNARY[op.name](first.float())
    if op.name in GATES:
        return _gated(op.name, first, inputs[1], op.options["swapped"])
    if op.name in _BINARY:
        second: Any = inputs[1]
        return _BINARY[op.name](first.float(), repeated(second.float(), first.shape))
    reshaped: Tensor = first.reshape(op.output.shape)
    return reshaped
