"""Weighted sums of values in plain torch ops, kept in range by an exponent of their own."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from twinyoke.headplan.kinds import Linear
from twinyoke.headplan.kinds.linear import directions, input_scales
from twinyoke.kernels.cpu.attention.operands import FLOOR
from twinyoke.kernels.cpu.codegen.vector import LOG2_E


class Sums(NamedTuple):
    """`sums` * 2^`exponent`. Values carry a last column of ones, whose sum is the denominator."""

    sums: Tensor
    exponent: Tensor

    def plus(self, other: "Sums") -> "Sums":
        exponent = torch.maximum(self.exponent, other.exponent)
        mine, theirs = (self.exponent - exponent).exp2(), (other.exponent - exponent).exp2()
        return Sums(self.sums * mine + other.sums * theirs, exponent)

    def normalised(self) -> tuple[Tensor, Tensor]:
        """Queries' outputs, and log2 of their denominators in a column: +inf where there are no terms."""
        numerator, denominator = self.sums[..., :-1], self.sums[..., -1:]
        blind = denominator == 0
        denominator = denominator.masked_fill(blind, 1)
        return numerator / denominator, (denominator.log2() + self.exponent).masked_fill(blind, math.inf)


def relative(exponents: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """2^exponents over its largest along `dim`, and the log2 of that divisor, which cancels in the end."""
    top = exponents.detach().amax(dim, keepdim=True).clamp(min=FLOOR)
    return (exponents - top).exp2(), top


def absorb(log_k: Tensor, v: Tensor) -> Sums:
    """The state of these keys: sums [..., value dim + 1, features], with an exponent for each feature."""
    features, offsets = relative(log_k, -2)
    return Sums(v.mT @ features, offsets)


def read(log_q: Tensor, state: Sums) -> Sums:
    features, exponent = relative(log_q + state.exponent, -1)
    return Sums(features @ state.sums.mT, exponent)


def _directions(features: int, dim: int, seed: int) -> Tensor:
    return torch.tensor(directions(features, dim, seed), device="cpu")


# An operator, so that torch.compile does not trace into NumPy's random numbers.
torch.library.define("twinyoke::directions", "(SymInt features, SymInt dim, SymInt seed) -> Tensor")
torch.library.impl("twinyoke::directions", "default", _directions)
torch.library.register_fake(
    "twinyoke::directions",
    lambda features, dim, seed: torch.empty(features, dim, dtype=torch.float64, device="cpu"),
)


def log2_features(kind: Linear, q: Tensor, k: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    if kind.feature_map == "elu":
        q, k = (torch.where(x > 0, x.clamp(min=0).log1p(), x) for x in (q, k))
    if kind.feature_map != "favor":
        return q * LOG2_E, k * LOG2_E
    omega = torch.ops.twinyoke.directions(kind.feature_count(q.shape[3]), q.shape[3], kind.seed)
    omega = omega.to(q.dtype).to(q.device).T
    q_scale, k_scale = input_scales(scale)
    q, k = q * q_scale, k * k_scale
    # The query's norm is a factor of both numerator and denominator, so it is left out.
    return q @ omega * LOG2_E, (k @ omega - k.square().sum(3, keepdim=True) / 2) * LOG2_E
