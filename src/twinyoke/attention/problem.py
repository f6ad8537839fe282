"""One checked call, as the paths receive it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from twinyoke.headplan.kinds import Linear
from twinyoke.headplan.routes import Route


@dataclass(slots=True)
class Problem:
    """Fill the heads of `out` that `routes` name. Kernels trust these shapes: see `api.check_tensors`.

    Here a window has no tail, and a "learned" head's q and k are its log features: see `learned`.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    routes: tuple[Route, ...]
    causal: bool
    scale: float
    key_mask: Tensor | None = None
    softcap: float | None = None
    """Softmax scores s become softcap * tanh(s / softcap)."""
    states: dict[Linear, Tensor] | None = field(default=None)
    """If given, causal linear heads start from the state stored under their kind, and store a new one.

    A state is [batch, key/value heads that the kind reads, value dim + 2, features]; its rows are
    described in `kernels.cpu.attention.linear`.
    """
    lse: Tensor | None = None
    """If given, [batch, heads, queries] to fill with log2 of each denominator; +inf if it has no terms."""

    @property
    def is_whole(self) -> bool:
        """Whether the routes are those of `attend`: every head, in order, with its usual key/value head."""
        heads, kv_heads = self.q.shape[1], self.k.shape[1]
        return [route[:2] for route in self.routes] == [(i, i * kv_heads // heads) for i in range(heads)]


def empty_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


def empty_output(q: Tensor, v: Tensor, heads: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """In q's order of heads and tokens, so that a model joins its heads without a copy."""
    batch, heads, queries = q.shape[0], heads or q.shape[1], q.shape[2]
    if q.stride(1) < q.stride(2):
        return q.new_empty(batch, queries, heads, v.shape[3], dtype=dtype).transpose(1, 2)
    return q.new_empty(batch, heads, queries, v.shape[3], dtype=dtype)
