"""Attention that skips keys by their content."""

import math
from dataclasses import dataclass
from numbers import Real

from .full import Full
from .head import DenseInputs, Head, Tensor

_MANTISSA_BITS = 53


@dataclass(frozen=True)
class Sparse(Head):
    """Softmax attention in which a query may leave out any key whose weight is below `threshold` times its
    largest weight.

    Every key is still scored, so flat attention loses nothing and a far key that matters is always found.
    What a query leaves out depends on no later token and on no other row of the batch. Exact attention meets
    this definition, and runs wherever there is no kernel that skips.
    """

    threshold: float

    kernel = "softmax"
    codes = (5,)

    def __post_init__(self) -> None:
        if isinstance(self.threshold, bool) or not isinstance(self.threshold, Real):
            raise TypeError(f"Sparse's threshold must be a number, not {self.threshold!r}")
        if not 0 <= self.threshold <= 1:
            raise ValueError(f"Sparse's threshold must be from 0 to 1, not {self.threshold}")
        if type(self.threshold) is not float:
            object.__setattr__(self, "threshold", float(self.threshold))

    def reference(self, inputs: DenseInputs) -> Tensor:
        """With no key left out."""
        return inputs.scores

    def cost(self, dim: int, context: int) -> list[int]:
        """Every score is computed. What skipping saves depends on the input."""
        return Full().cost(dim, context)

    def encode(self) -> tuple[int, int, int]:
        mantissa, exponent = math.frexp(self.threshold)
        return 5, int(mantissa * 2**_MANTISSA_BITS), _MANTISSA_BITS - exponent

    @classmethod
    def decode(cls, code: int, first: int, second: int) -> Head:
        return cls(math.ldexp(first, -second))

    @property
    def skips_below(self) -> float:
        return self.threshold

    def without_skipping(self) -> Head:
        return Full()

    def widened(self, keys: int, checked: int) -> Head:
        """The most weight that can be left out, the threshold times the number of keys, stays as checked."""
        return Sparse(self.threshold * checked / (checked + keys))
