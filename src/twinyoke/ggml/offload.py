"""What offloading the ops of a ggml graph costs. ggml runs its splits one after another, so times add."""

from collections.abc import Collection, Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field

from twinyoke.planning.cost import CannotRun, Work, price, rate_at, transfer_seconds
from twinyoke.planning.machine import Link, Positive, Processor

_MARGIN = 1.1
"""A predicted gain below this is within the error of the rates."""
_BySize = Annotated[dict[int, Positive], Field(min_length=1)]


class Rates(BaseModel, frozen=True, allow_inf_nan=False, defer_build=True):
    """Operations a second on one thread, by the number of tokens, for one kind of op."""

    format: Literal[1]
    ours: _BySize
    ggml: _BySize
    call: Positive
    """Seconds in Python for each op."""

    def seconds(self, operations: float, tokens: int, threads: int, streaming: float) -> tuple[float, float]:
        """(ggml's, ours). `streaming` is the time to fetch the weights: ggml computes meanwhile, and we wait.

        Leaving ggml's split and starting the next is taken to cost as much as the call.
        """
        theirs, ours = (operations / rate_at(rate, tokens) / threads for rate in (self.ggml, self.ours))
        return max(theirs, streaming), ours + streaming + 2 * self.call


def pays(theirs: float, ours: float) -> bool:
    return theirs > _MARGIN * ours


def op_seconds(processor: Processor, operations: float, tokens: int, size: float) -> float:
    """On all its units. `operations` are those of products; other ops are bound by their `size` in bytes."""
    moving = min(engine.launch for engine in processor.engines) + size / processor.memory_bandwidth
    for dtype in ("float32", "bfloat16", "float16") if operations else ():
        try:
            return max(
                moving, price(processor, Work("matmul", dtype, operations / processor.units, tokens)).seconds
            )
        except CannotRun:
            continue
    return moving


class Read(NamedTuple):
    producer: int
    tensor: str
    bytes: int


class Step(NamedTuple):
    on_cpu: float
    on_device: float
    reads: tuple[Read, ...]


def pass_seconds(steps: Sequence[Step], offloaded: Collection[int], link: Link | None) -> float:
    """A tensor crosses the link once, however many steps read it on the other side."""
    total = sum(step.on_device if index in offloaded else step.on_cpu for index, step in enumerate(steps))
    crossing = {
        read
        for index, step in enumerate(steps)
        for read in step.reads
        if (read.producer in offloaded) != (index in offloaded)
    }
    return total + (sum(transfer_seconds(link, read.bytes) for read in crossing) if link else 0.0)
