"""All that a problem's launches depend on. Problems of one geometry share their prepared launches."""

from typing import NamedTuple

import torch
from torch import Tensor

from twinyoke.headplan.routes import Route
from twinyoke.kernels.gpu.language import Strided

from ..problem import Problem

KEYS_PER_SHARE = 512
"""The fewest that a program of a decode step takes. Fewer would not repay the launch that merges them."""


class Geometry(NamedTuple):
    routes: tuple[Route, ...]
    causal: bool
    scale: float
    softcap: float | None
    dtype: torch.dtype
    device: torch.device
    batches: int
    heads: int
    queries: int
    dim: int
    keys: int
    value_dim: int
    mask: str | None
    """The name of the key mask among a call's values, if there is one."""
    strides: tuple[tuple[str, tuple[int, ...]], ...]
    """Of each [batch, heads, tokens, columns] tensor, by its name among a call's values."""

    def strided(self, name: str) -> Strided:
        columns = self.dim if name in ("q", "k", "dq", "dk") else self.value_dim
        return Strided(name, *dict(self.strides)[name], columns)  # type: ignore[call-arg]


def geometry_of(problem: Problem, tensors: dict[str, Tensor], keys: int) -> Geometry:
    q = problem.q
    return Geometry(
        problem.routes, problem.causal, float(problem.scale), float(problem.softcap or 0) or None,
        q.dtype, q.device, *q.shape, keys, problem.v.shape[3], None if problem.key_mask is None else "mask",
        tuple([(name, x.stride()) for name, x in tensors.items()]),
    )  # type: ignore[call-arg]  # fmt: skip
