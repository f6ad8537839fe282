"""Self-attention with its projections, for people who build their own models."""

import os
from numbers import Real
from typing import Literal

import torch
from torch import Tensor, nn

from twinyoke.headplan.kinds import Head, Linear, Window
from twinyoke.planning.report import check_count

from .api import attend
from .learned import FeatureMap

_STATE_FORMAT = 1


class MixedAttention(nn.Module):
    """The first heads are `Window(window, sinks, tail)`, the others `Linear(feature_map, features, seed)`.

    Args:
        width: of the input and the output; `heads` divides it.
        window_share: of the heads, rounded to the nearest count. "auto" takes the split that the planner
            predicts to be fastest for `tokens` tokens on `machine`, by default this one.
        kv_heads: fewer key/value heads, for grouped-query attention.

    The split and the seed of the features are in the state dict, so a checkpoint computes the same anywhere.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        window_share: float | Literal["auto"] = 0.25,
        window: int = 128,
        sinks: int = 0,
        tail: int = 0,
        feature_map: Literal["favor", "elu", "learned"] = "favor",
        features: int | None = None,
        seed: int = 0,
        causal: bool = True,
        kv_heads: int | None = None,
        bias: bool = True,
        tokens: int = 4096,
        machine: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        kv_heads = heads if kv_heads is None else kv_heads
        for name, count in (("width", width), ("heads", heads), ("kv_heads", kv_heads)):
            check_count(name, count, 1, 2**20)
        if width % heads or heads % kv_heads:
            raise ValueError(
                f"kv_heads must divide heads, and heads width: they are {kv_heads}, {heads} and {width}"
            )
        self._heads, self._dim, self.causal = heads, width // heads, causal
        if feature_map == "learned" and features is None:
            features = tail or self._dim
        self._window, self._linear = Window(window, sinks, tail), Linear(feature_map, features, seed)
        learned = {self._window.learned_features, self._linear.learned_features} - {0}
        if len(learned) > 1:
            raise ValueError(f"tails and learned heads need as many features, not {tail} and {features}")
        self.feature_map = FeatureMap(heads, self._dim, learned.pop()) if learned else None
        if tail and not causal:
            raise ValueError("only a causal window can have a tail")
        if window_share == "auto":
            if tail or (feature_map, features or self._dim) != ("favor", self._dim):
                raise ValueError(
                    "window_share='auto' plans for windows with no tail and the default linear heads: "
                    "with tail, feature_map or features, give a share from 0 to 1"
                )
            from twinyoke.planning import plan_attention

            plan = plan_attention(
                heads=heads, dim=self._dim, tokens=tokens, window=window, causal=causal, machine=machine
            )
            self._window_heads = plan.chosen.window_heads
        elif isinstance(window_share, Real) and 0 <= float(window_share) <= 1:
            self._window_heads = int(window_share * heads + 0.5)
        else:
            raise ValueError(f"window_share must be from 0 to 1, or 'auto', not {window_share!r}")
        self.q_proj = nn.Linear(width, width, bias)
        self.k_proj, self.v_proj = (nn.Linear(width, kv_heads * self._dim, bias) for _ in range(2))
        self.out_proj = nn.Linear(width, width, bias)

    @property
    def heads(self) -> list[Head]:
        return [self._window if head < self._window_heads else self._linear for head in range(self._heads)]

    def forward(self, x: Tensor, key_mask: Tensor | None = None) -> Tensor:
        """`x` is [batch, tokens, width]; `key_mask` is boolean [batch, tokens], True for real tokens."""
        if x.ndim != 3 or x.shape[2] != self._heads * self._dim:
            raise ValueError(f"x must be [batch, tokens, {self._heads * self._dim}], not {list(x.shape)}")
        q, k, v = (
            projection(x).unflatten(2, (-1, self._dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        out = attend(q, k, v, self.heads, causal=self.causal, key_mask=key_mask, feature_map=self.feature_map)
        result: Tensor = self.out_proj(out.transpose(1, 2).flatten(2))
        return result

    def redraw_features(self, seed: int | None = None) -> None:
        """By default the new seed follows from the old, so all processes of a training run draw alike."""
        seed = (self._linear.seed * 1664525 + 1013904223) % 2**32 if seed is None else seed
        self._linear = Linear(self._linear.feature_map, self._linear.features, seed)

    def get_extra_state(self) -> Tensor:
        """A tensor, which safetensors can hold."""
        return torch.tensor([_STATE_FORMAT, self._window_heads, self._linear.seed], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        if state.dtype != torch.int64 or state.shape != (3,) or state[0] != _STATE_FORMAT:
            raise ValueError(
                f"MixedAttention's extra state must be 3 int64 of format {_STATE_FORMAT}, not {state}"
            )
        _, window_heads, seed = state.tolist()
        check_count("the stored number of window heads", window_heads, 0, self._heads)
        self.redraw_features(seed)
        self._window_heads = window_heads

    def extra_repr(self) -> str:
        return f"{self._window_heads} x {self._window}, {self._heads - self._window_heads} x {self._linear}"
