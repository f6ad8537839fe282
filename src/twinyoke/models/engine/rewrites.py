"""aten ops in terms of those that a row program computes. `NotImplemented` leaves a call as it is."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .intercepting import aten


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    if len(shape) != 1:
        return NotImplemented
    mean = x.mean(-1, keepdim=True)
    centred = x - mean
    inverse = (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
    result = centred * inverse if weight is None else centred * inverse * weight
    return result if bias is None else result + bias, mean, inverse


def _mean(x: Tensor, dims: Any, keepdim: bool = False, dtype: None = None) -> Any:
    total = x.sum(dims, keepdim)
    return total * (total.numel() / x.numel())


def _power(x: Tensor, exponent: float) -> Any:
    powers = {2: lambda: x * x, 3: lambda: x * x * x, 0.5: x.sqrt, -0.5: x.rsqrt}
    return powers[exponent]() if exponent in powers else NotImplemented


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim, keepdim=True)


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else x.clamp_min(low)
    return x if high is None else x.clamp_max(high)


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.native_layer_norm.default: _layer_norm,
    aten.mean.dim: _mean,
    aten._softmax.default: _softmax,
    aten.clamp.default: _clamp,
    aten.pow.Tensor_Scalar: _power,
    aten.rsub.Scalar: lambda x, other: -x + other,
    aten.bmm.default: lambda a, b: a * b if a.shape[-1] == 1 else NotImplemented,  # RoPE's outer product.
}
