"""Exact attention."""

from dataclasses import dataclass

from .head import DenseInputs, Head, Tensor


@dataclass(frozen=True)
class Full(Head):
    """Exact softmax attention over every key; if causal, every key up to the query's own."""

    kernel = "softmax"
    codes = (0,)
    is_exact = True

    def reference(self, inputs: DenseInputs) -> Tensor:
        return inputs.scores

    def cost(self, dim: int, context: int) -> list[int]:
        return [2 * context]  # A window that is not causal reaches half its size each way.

    def encode(self) -> tuple[int, int, int]:
        return 0, 0, 0

    @classmethod
    def decode(cls, code: int, first: int, second: int) -> Head:
        return cls()
