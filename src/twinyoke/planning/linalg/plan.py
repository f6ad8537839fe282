"""`Plan`, and what the Cholesky and SVD searches share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..cost import ITEM_BYTES, CannotRun, Work, check_lowest, price
from ..graph import Region, Task
from ..machine import Accelerator, DType, Host, Machine
from ..placement import Places
from ..program import Program, Step
from ..report import check_count
from .tilings import MODELS, Model, Workers

MAX_REFINEMENT = 64
MAX_ACCELERATORS = 64
_LIMITS = {
    "refinement": (1, MAX_REFINEMENT),
    "accelerators": (0, MAX_ACCELERATORS),
    "band": (1, 256),
    "depth": (0, 16),
}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What to fix about how a problem is run. The planner chooses whatever is left as None.

    `lowest_precision` lets an accelerator that lacks the matrix's precision multiply in a lower one, down
    to this. The result is then only as accurate as that precision.

    `band` and `depth`, of divide and conquer, are for the SVD alone.
    """

    model: Literal["lapack"] | Model | None = None
    refinement: int | None = None
    accelerators: int | None = None
    lowest_precision: DType | None = None
    band: int | None = None
    depth: int | None = None

    def __post_init__(self) -> None:
        if self.model not in (None, "lapack", *MODELS):
            raise ValueError(f"the model must be one of lapack, {', '.join(MODELS)}, not {self.model!r}")
        for name, (least, most) in _LIMITS.items():
            if (count := getattr(self, name)) is not None:
                check_count(name, count, least, most)
                object.__setattr__(self, name, int(count))  # NumPy's integers could overflow.
        if self.model == "lapack" and (self.accelerators or (self.refinement or 1) > 1):
            raise ValueError("the lapack model is one call on the host: no refinement, and no accelerators")
        if self.model == "lapack" and self.has_stages:
            raise ValueError("the lapack model is one call on the host: no band, and no depth")
        check_lowest(self.lowest_precision)

    @property
    def has_stages(self) -> bool:
        return self.band is not None or self.depth is not None

    @property
    def rules_out_lapack(self) -> bool:
        asks_for_tiles = self.model or self.refinement or self.accelerators or self.has_stages
        return self.model != "lapack" and bool(asks_for_tiles)


class Planner:
    """A host, and those of the accelerators that can multiply in `dtype`, or as low as the plan allows."""

    def __init__(self, dtype: DType, host: Host, accelerators: Sequence[Accelerator], plan: Plan) -> None:
        self.host, self.plan = host, plan
        self.usable, self.notes = list[Accelerator](), list[str]()
        for accelerator in accelerators:
            try:
                used = price(accelerator, Work("matmul", dtype, 1, 1), plan.lowest_precision).precision
            except CannotRun as reason:
                hint = "no such precision was allowed (see lowest_precision, or --lowest-precision)"
                self.notes.append(f"{accelerator.name} gets no work: {reason}; {hint}")
                continue
            self.usable.append(accelerator)
            if used != dtype:
                self.notes.append(f"{accelerator.name} multiplies in {used}, not {dtype}, as allowed")
        if (plan.accelerators or 0) > (count := len(self.usable)):
            cause = "".join(f"; {note}" for note in self.notes)
            raise CannotRun(f"the plan has accelerators={plan.accelerators}, with {count} usable{cause}")

    def accelerator_counts(self) -> list[int]:
        plan, most = self.plan, len(self.usable)
        if plan.accelerators is not None:
            return [plan.accelerators]
        counts = sorted({0, most, *(2**power for power in range(most.bit_length()))})
        # Naming a model when there are accelerators asks for them to be used, so 0 is left out.
        return counts[1:] if plan.model and most and plan.refinement != 1 else counts

    def places(self, accelerators: int) -> Places:
        return Places(self.host, self.usable[:accelerators], self.plan.lowest_precision)

    def workers(self, accelerators: int, dtype: DType) -> Workers:
        room = min((device.memory_bytes for device in self.usable[:accelerators]), default=math.inf)
        return Workers(self.host.units, accelerators or self.host.units, room / ITEM_BYTES[dtype])

    def lapack_program(self, works: Sequence[Work], rows: int, columns: int) -> Program:
        """One LAPACK call on a matrix, which takes the time of all of `works`."""
        prices, matrix = [price(self.host, work) for work in works], Region("matrix", (0, rows), (0, columns))
        seconds, lane = sum(part.seconds for part in prices), prices[0].lane
        step = Step("compute", (), lane, seconds, region=matrix, task=Task("lapack", works[0], matrix))
        return Program([step], {lane: 1})


def repeated_accelerators(machine: Machine, plan: Plan) -> tuple[Accelerator, ...]:
    """The machine's accelerators, with the last one as often as the plan needs."""
    accelerators = machine.accelerators
    for number in range(len(accelerators), plan.accelerators or 0) if accelerators else ():
        last = machine.accelerators[-1]
        accelerators += (last.model_copy(update={"name": f"{last.name} #{number + 1}"}),)
    return accelerators


def describe_accelerators(count: int) -> str:
    return {0: "host only", 1: "1 accelerator"}.get(count, f"{count} accelerators")


def check_dtype(dtype: DType) -> None:
    if dtype not in ("float32", "float64", "complex64", "complex128"):
        raise ValueError(f"dtype must be float32, float64, complex64 or complex128, not {dtype!r}")
