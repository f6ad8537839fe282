"""What a graph is lowered to: launches of kernels, and the memory between them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.codegen.code import round_up

from .graph import Mixing, Product

TOKEN_PLACES = "token places"
"""The name of the input that has a `pages.Token` for each row."""
OUTPUT = "output"


@dataclass(eq=False)
class Buffer:
    """Memory with a row for each token. A named one is an input or the output, and any other is workspace."""

    words: int
    name: str = ""

    @staticmethod
    def of_floats(count: int) -> Buffer:
        """Rows are an odd number of cache lines, so that a column does not crowd into a few cache sets."""
        return Buffer(round_up(count, 16) | 16)


class Constant(NamedTuple):
    """Memory that all tokens share."""

    address: int
    keep: object


class RowStage(NamedTuple):
    kernel: jit.Kernel
    slots: list[Buffer | Constant]

    @property
    def buffers(self) -> list[Buffer]:
        return [slot for slot in self.slots if isinstance(slot, Buffer)]


class KernelStage(NamedTuple):
    """For attention, `x` has the queries."""

    node: Product | Mixing
    x: Buffer
    out: Buffer
    choices: Buffer | None = None
    """Of an `ExpertProduct`."""

    @property
    def buffers(self) -> list[Buffer]:
        return [self.x, self.out, *([self.choices] if self.choices else [])]


Stage: TypeAlias = RowStage | KernelStage
