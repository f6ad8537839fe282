"""What the benchmarks share: where they run, how large they are, and the measure of error."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sizes:
    tokens: int = 4096
    """For attention. Fused operators and models get half."""
    order: int = 4000
    svd_order: int = 1500


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype
    sizes: Sizes
    torch_compile: bool

    @property
    def tolerance(self) -> float:
        return 1e-4 if self.dtype == torch.float32 else 3e-2

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape) * scale).to(self.device, self.dtype)


def relative_error(result: Any, expected: Any) -> float:
    found, wanted = (torch.as_tensor(array).cpu().double() for array in (result, expected))
    return float((found - wanted).norm() / wanted.norm()) if found.shape == wanted.shape else torch.inf
