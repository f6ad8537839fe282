"""What a sparse head costs, from the share of the keys that its kernel would visit on the scoring samples."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from twinyoke.headplan.growth import confine
from twinyoke.headplan.kinds import Head

from .sensitivity import Attended

_SAMPLED_TILES = 24
_FIXED, _PER_VISITED, _MOST = 0.48, 0.9, 1.08
"""A sparse head's time as a share of a dense one's, in int8 on Zen 3: for scoring every key, for visiting
them all one by one, and at most."""


class Density:
    """Sums over samples. A tile of `width` queries visits each key that any of them keeps."""

    def __init__(
        self,
        local_windows: Sequence[int | None],
        heads: int,
        options: Sequence[Head],
        width: int,
        causal: bool = True,
    ) -> None:
        layers = len(local_windows)
        self._skips = torch.tensor(
            [[[confine(x, local).skips_below > 0 for x in options]] for local in local_windows]
        )
        self._thresholds, self._width = [option.skips_below for option in options], width
        self._causal = causal
        self._visited = torch.zeros(layers, heads, len(options), dtype=torch.float64)
        self._keys = torch.zeros(layers, 1, 1, dtype=torch.float64)

    def add(self, attended: Attended) -> None:
        """It is one sequence, without padding."""
        layer, q, k, _, scale, softcap, _ = attended
        if not self._skips[layer].any():
            return
        tokens, grouped = q.shape[2], q[0].unflatten(0, (k.shape[1], -1))
        for end in range(tokens, self._width - 1, -max(self._width, tokens // _SAMPLED_TILES)):
            keys = end if self._causal else tokens
            scores = (grouped[:, :, end - self._width : end] @ k[0, :, None, :keys].mT).flatten(0, 1) * scale
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            if self._causal:
                future = torch.ones(self._width, end, dtype=torch.bool).triu(end - self._width + 1)
                scores = scores.masked_fill(future, -math.inf)
            nearest_to_top = (scores - scores.amax(2, keepdim=True)).amax(1).exp()
            self._visited[layer] += (nearest_to_top[..., None] >= torch.tensor(self._thresholds)).sum(1)
            self._keys[layer] += keys

    def shares(self) -> Tensor:
        """[layers, heads, options]: what to multiply the time of scoring and visiting every key by."""
        sparse = (_FIXED + _PER_VISITED * self._visited / self._keys).clamp(max=_MOST).nan_to_num(_MOST)
        return sparse.where(self._skips, 1.0)
