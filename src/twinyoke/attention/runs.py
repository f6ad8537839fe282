"""Causal attention in runs of queries, each run with kinds of its own: see `headplan.growth`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from twinyoke.headplan.growth import Run


def attend_runs(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, runs: Sequence[Run],
    scale: float, mask: Tensor | None, *others: Any,
) -> Tensor:  # fmt: skip
    """Causal attention over a whole sequence, with one call for each run. `attend` is as `attend_checked`."""
    outputs = []
    for start, stop, kinds in runs:
        inputs = q[:, :, start:stop], k[:, :, :stop], v[:, :, :stop]
        key_mask = None if mask is None else mask[:, :stop]
        outputs.append(attend(*inputs, kinds, True, scale, key_mask, *others))
    return join_runs(outputs)


def join_runs(outputs: Sequence[Tensor]) -> Tensor:
    """In memory as [batch, tokens, heads, dim], so that a model joins its heads without another copy."""
    if len(outputs) == 1:
        return outputs[0]
    return torch.cat([out.transpose(1, 2) for out in outputs], 1).transpose(1, 2)
