"""The angles of ggml's ROPE, and the dimensions that it pairs."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

NEOX = 2
"""The mode that pairs dimension i with i + dims / 2. Mode 0 pairs neighbours."""


def _pair_that_turns(turns: float, context: int, dims: int, base: float) -> float:
    """The index, as a real number, of the pair of dimensions that rotates `turns` times over the context."""
    if not (context and turns):
        return -math.inf if turns else math.inf
    return dims * math.log(context / (turns * 2 * math.pi)) / (2 * math.log(base))


def cos_and_sin(
    positions: Tensor, factors: Tensor | None, options: Mapping[str, Any]
) -> tuple[Tensor, Tensor]:
    """Each is [positions, pairs].

    With YaRN, slow dimensions are interpolated by `freq_scale`, fast ones are not, and a ramp joins them.
    """
    dims, base, slowed = options["dims"], options["base"], options["freq_scale"]
    pairs = torch.arange(dims // 2, dtype=torch.float32, device="cpu")  # Other devices may lack float64.
    ratio = torch.tensor(base ** (-2 / dims), dtype=torch.float32, device="cpu")  # Rounded as ggml rounds it.
    frequencies, magnitude = (ratio.double() ** pairs).float(), options["attn_factor"]
    kept = torch.zeros_like(pairs)
    if options["ext_factor"]:
        low = _pair_that_turns(options["beta_fast"], options["context"], dims, base)
        high = _pair_that_turns(options["beta_slow"], options["context"], dims, base)
        if not options["exact_ramp"]:
            low, high = float(torch.tensor(low).floor()), float(torch.tensor(high).ceil())
        low, high = max(low, 0.0), min(high, dims - 1.0)
        kept = (1 - ((pairs - low) / max(0.001, high - low)).clamp(0, 1)) * options["ext_factor"]
        magnitude *= 1 + 0.1 * math.log(1 / slowed)
    frequencies = (frequencies * (slowed * (1 - kept) + kept)).to(positions.device)
    if factors is not None:
        frequencies = frequencies / factors.flatten()[: dims // 2]
    angles = positions[:, None] * frequencies
    return angles.cos() * magnitude, angles.sin() * magnitude


def paired(options: Mapping[str, Any]) -> tuple[slice, slice]:
    """The first and the second dimension of each pair."""
    start, stop = options["offset"], options["offset"] + options["dims"]
    if options["mode"] == NEOX:
        middle = start + options["dims"] // 2
        return slice(start, middle), slice(middle, stop)
    return slice(start, stop, 2), slice(start + 1, stop, 2)
