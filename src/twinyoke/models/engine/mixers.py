"""The modules of hybrids that mix tokens through a state, in terms of a convolution and the delta rule.

Only a trace uses these definitions. Other calls, and the check of a captured model, run the module's own
code.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from ..subclassing import stock_class
from .intercepting import current_interceptor


class Recurrences(Protocol):
    """`place` is the number of the block. Tensors are of one token."""

    def convolution(self, place: int, x: Tensor, weight: Tensor) -> Tensor: ...

    def delta_rule(
        self, place: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor
    ) -> Tensor: ...


def _convolved(recurrences: Recurrences, place: int, conv: Any, x: Tensor) -> Tensor:
    result = recurrences.convolution(place, x, conv.weight)
    return result if conv.bias is None else result + conv.bias


def _unit_rows(x: Tensor) -> Tensor:
    return x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt()


def _gated_delta_net(net: Any, x: Tensor, recurrences: Recurrences) -> Any:
    if hasattr(net, "in_proj_qkvz"):  # Qwen3-Next stores these by head.
        *parts, gate, b, a = net.fix_query_key_value_ordering(net.in_proj_qkvz(x), net.in_proj_ba(x))
        mixed = torch.cat([part.flatten() for part in parts])
    else:
        mixed, gate, b, a = (getattr(net, f"in_proj_{name}")(x) for name in ("qkv", "z", "b", "a"))
    mixed = ACT2FN[net.activation](_convolved(recurrences, net.layer_idx, net.conv1d, mixed.flatten()))
    q, k, v = mixed.split([net.key_dim, net.key_dim, net.value_dim])
    q, k = (_unit_rows(part.view(-1, net.head_k_dim)) for part in (q, k))
    log_decay = -net.A_log.exp() * F.softplus(a.flatten() + net.dt_bias)
    operands = q * net.head_k_dim**-0.5, k, v.view(-1, net.head_v_dim), log_decay, b.flatten().sigmoid()
    out = recurrences.delta_rule(net.layer_idx, *operands)
    return net.out_proj(net.norm(out, gate.reshape(out.shape)).view(1, 1, -1))


def _short_convolution(module: Any, x: Tensor, recurrences: Recurrences) -> Any:
    before, after, values = module.in_proj(x).flatten().chunk(3)
    mixed = after * _convolved(recurrences, module.layer_idx, module.conv, before * values)
    return module.out_proj(mixed.view(1, 1, -1))


_DEFINITIONS: dict[str, Callable[[Any, Tensor, Recurrences], Tensor]] = {
    "Lfm2ShortConv": _short_convolution,
    "Lfm2MoeShortConv": _short_convolution,
    "Qwen3NextGatedDeltaNet": _gated_delta_net,
    "Qwen3_5GatedDeltaNet": _gated_delta_net,
    "Qwen3_5MoeGatedDeltaNet": _gated_delta_net,
}


def is_mixer(module: Any) -> bool:
    return stock_class(module).__name__ in _DEFINITIONS


def mix(module: Any, x: Tensor, recurrences: Recurrences) -> Tensor:
    """`x` is [1, 1, hidden size], and zero for padding."""
    return _DEFINITIONS[stock_class(module).__name__](module, x, recurrences)


@contextmanager
def as_yardstick() -> Iterator[None]:
    """transformers warns that its code for these modules is slow. That misleads if it runs only for a
    check."""
    log = logging.getLogger("transformers.integrations.hub_kernels")

    def is_news(record: logging.LogRecord) -> bool:
        return "reference PyTorch implementation" not in record.getMessage()

    log.addFilter(is_news)
    try:
        yield
    finally:
        log.removeFilter(is_news)


def members(stock: Any) -> dict[str, Any]:
    @functools.wraps(stock.forward)
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        if (interceptor := current_interceptor()) is None:
            return stock.forward(module, *args, **kwargs)
        x = args[0] if args else kwargs["hidden_states"]
        return interceptor.mixer(module, x, lambda: stock.forward(module, *args, **kwargs))

    return {"forward": forward}
