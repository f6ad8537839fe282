"""Choose a computation model, a refinement level and a number of accelerators."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .cost import ITEM_BYTES, CannotRun, Work, check_lowest, price
from .graph import Region, Task
from .lowering import lower
from .machine import Accelerator, DType, Host, Machine
from .placement import Places, by_owner, in_rounds
from .profiles import as_used, host_of, load_machine
from .program import Program, Step
from .report import Report, check_count
from .simulator import Schedule, simulate
from .tilings import MODELS, Factorization, Model, TiledProblem, Workers

MAX_REFINEMENT = 64
MAX_ACCELERATORS = 64
_LIMITS = {
    "refinement": (1, MAX_REFINEMENT),
    "accelerators": (0, MAX_ACCELERATORS),
    "band": (1, 256),
    "depth": (0, 16),
}
LEVELS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_FINEST = (48, MAX_REFINEMENT)
"""Levels that take seconds to simulate. Only the best choice tries them, and only while it improves."""
_SECONDS_TO_PLAN_A_STEP = 2e-5
_WORTHWHILE = 0.01
"""A gain, as a share of the time, below which the search stops refining."""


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


def usable_accelerators(
    accelerators: Sequence[Accelerator], dtype: DType, plan: Plan
) -> tuple[list[Accelerator], list[str]]:
    """The accelerators that can multiply in this type, or as low as the plan allows; and notes on them."""
    usable, notes = [], []
    for accelerator in accelerators:
        try:
            used = price(accelerator, Work("matmul", dtype, 1, 1), plan.lowest_precision).precision
        except CannotRun as reason:
            hint = "no such precision was allowed (see lowest_precision, or --lowest-precision)"
            notes.append(f"{accelerator.name} gets no work: {reason}; {hint}")
            continue
        usable.append(accelerator)
        if used != dtype:
            notes.append(f"{accelerator.name} multiplies in {used}, not {dtype}, as allowed")
    if (plan.accelerators or 0) > len(usable):
        cause = "".join(f"; {note}" for note in notes)
        raise CannotRun(f"the plan has accelerators={plan.accelerators}, with {len(usable)} usable{cause}")
    return usable, notes


def accelerator_counts(plan: Plan, most: int) -> list[int]:
    if plan.accelerators is not None:
        return [plan.accelerators]
    counts = sorted({0, most, *(2**power for power in range(most.bit_length()))})
    # Naming a model when there are accelerators asks for them to be used, so the host alone is left out.
    return counts[1:] if plan.model and most and plan.refinement != 1 else counts


def repeated_accelerators(machine: Machine, plan: Plan) -> tuple[Accelerator, ...]:
    """The machine's accelerators, with the last one as often as the plan needs."""
    accelerators = machine.accelerators
    for number in range(len(accelerators), plan.accelerators or 0) if accelerators else ():
        last = machine.accelerators[-1]
        accelerators += (last.model_copy(update={"name": f"{last.name} #{number + 1}"}),)
    return accelerators


def workers_at(places: Places, dtype: DType) -> Workers:
    room = min((device.memory_bytes for device in places.accelerators), default=math.inf)
    threads = places.host.units
    return Workers(threads, len(places.accelerators) or threads, room / ITEM_BYTES[dtype])


def lapack_program(host: Host, works: Sequence[Work], rows: int, columns: int) -> Program:
    """One LAPACK call on a matrix, which takes the time of all of `works`."""
    prices, matrix = [price(host, work) for work in works], Region("matrix", (0, rows), (0, columns))
    seconds, lane = sum(part.seconds for part in prices), prices[0].lane
    step = Step("compute", (), lane, seconds, region=matrix, task=Task("lapack", works[0], matrix))
    return Program([step], {lane: 1})


def describe_accelerators(count: int) -> str:
    return {0: "host only", 1: "1 accelerator"}.get(count, f"{count} accelerators")


def check_dtype(dtype: DType) -> None:
    if dtype not in ("float32", "float64", "complex64", "complex128"):
        raise ValueError(f"dtype must be float32, float64, complex64 or complex128, not {dtype!r}")


class CholeskyChoice(NamedTuple):
    model: Literal["lapack"] | Model
    refinement: int = 1
    accelerators: int = 0
    offload_panels: bool = False

    def __str__(self) -> str:
        if self.model == "lapack":
            return "one LAPACK call"
        panels = ", panels included" if self.offload_panels else ""
        where = describe_accelerators(self.accelerators)
        return f"{self.model}, refinement {self.refinement}, {where}{panels}"


LAPACK = CholeskyChoice("lapack")


@dataclass(frozen=True)
class CholeskyCandidate:
    model: Literal["lapack"] | Model
    refinement: int
    accelerators: int
    offload_panels: bool
    seconds: float
    bound: str
    bytes_moved: int


class CholeskyPlanner:
    """Plans for one problem, on a host and those of the accelerators that can help."""

    def __init__(
        self, problem: TiledProblem, host: Host, accelerators: tuple[Accelerator, ...], plan: Plan
    ) -> None:
        self.problem, self.host, self.plan = problem, host, plan
        if plan.has_stages:
            raise ValueError("a plan's band and depth are for the SVD alone")
        self.usable, self.notes = usable_accelerators(accelerators, problem.dtype, plan)

    def program(self, choice: CholeskyChoice) -> Program:
        problem = self.problem
        if choice.model == "lapack":
            return lapack_program(self.host, [problem.whole], problem.size, problem.size)
        places = Places(self.host, self.usable[: choice.accelerators], self.plan.lowest_precision)
        graph = problem.graph(choice.model, choice.refinement, workers_at(places, problem.dtype))
        if choice.model == "overlap":
            return lower(graph, by_owner(graph, places, choice.offload_panels), places)
        return lower(graph, in_rounds(graph, places), places)

    def _series(self) -> Iterator[CholeskyChoice]:
        """Every choice that the plan leaves open, apart from the refinement."""
        plan = self.plan
        for count in accelerator_counts(plan, len(self.usable)):
            for model in MODELS:
                if plan.model in (None, model):
                    yield CholeskyChoice(model, 1, count)
            places, panel = Places(self.host, self.usable), Work("factor", self.problem.dtype, 1, 1)
            works = (panel, panel._replace(op="triangular"))
            able = count and all(places.can(place, work) for place in range(count) for work in works)
            if able and plan.model in (None, "overlap"):
                yield CholeskyChoice("overlap", 1, count, True)

    def is_small(self, tried: dict[CholeskyChoice, Schedule]) -> bool:
        """Whether LAPACK finishes in less than a thread's start-up time, so that tiles cannot pay off."""
        return LAPACK in tried and tried[LAPACK].seconds <= self.host.startup

    def search(self, *, sweep: bool = False) -> dict[CholeskyChoice, Schedule]:
        """The choices tried. Unless `sweep` is set, it skips those that cannot repay their planning."""
        plan, size = self.plan, self.problem.size
        tried: dict[CholeskyChoice, Schedule] = {}
        if not plan.rules_out_lapack:
            tried[LAPACK] = simulate(self.program(LAPACK))
            if self.is_small(tried) and not sweep:
                return tried
        # Refinement 1 has no product to offload.
        fewest = 2 if size > 1 else 1
        failure = None
        for series in self._series():
            if series.model == "blocked" and not (sweep or plan.model):
                continue  # Blocked has overlap's tiles and more barriers, so it cannot win.
            levels = [r for r in LEVELS if (fewest if series.accelerators else 1) <= r <= max(size, 1)]
            best, setbacks = math.inf, 0
            for level in [plan.refinement] if plan.refinement else levels:
                choice = series._replace(refinement=level)
                try:
                    schedule = tried[choice] = simulate(self.program(choice))
                except CannotRun as reason:
                    failure = reason
                    continue
                setbacks = 0 if schedule.seconds < best * (1 - _WORTHWHILE) else setbacks + 1
                best = min(best, schedule.seconds)
                if not sweep and (setbacks >= 2 or _is_slow_to_plan(schedule, best)):
                    break
        if not tried:
            hint = (
                "" if plan.refinement == MAX_REFINEMENT else f"; try a refinement of up to {MAX_REFINEMENT}"
            )
            raise CannotRun(f"no plan that was tried fits: {failure}{hint}")
        for reached, level in itertools.pairwise((LEVELS[-1], *_FINEST)) if not plan.refinement else ():
            schedule = tried[choice := fastest(tried)]
            if choice.refinement == reached and (sweep or not _is_slow_to_plan(schedule, schedule.seconds)):
                choice = choice._replace(refinement=level)
                tried[choice] = simulate(self.program(choice))
        if failure and not (self.usable and any(choice.accelerators for choice in tried)):
            self.notes.append(f"some plans cannot run: {failure}")
        return tried


def _is_slow_to_plan(schedule: Schedule, seconds: float) -> bool:
    return len(schedule.program.steps) * _SECONDS_TO_PLAN_A_STEP > max(_WORTHWHILE * seconds, 0.003)


def fastest(tried: dict[CholeskyChoice, Schedule]) -> CholeskyChoice:
    return min(tried, key=lambda choice: tried[choice].seconds)


def plan_cholesky(
    n: int,
    *,
    dtype: DType = "float64",
    machine: Machine | str | os.PathLike[str] | None = None,
    plan: Plan | None = None,
) -> Report[CholeskyCandidate]:
    """Predict a Cholesky factorization of order `n` in every way that `plan` leaves open.

    If `plan` asks for more accelerators than `machine` has, its last one is repeated.
    """
    check_count("n", n, 1, 10**8)
    check_dtype(dtype)
    machine, plan = load_machine(machine), plan or Plan()
    accelerators, host = repeated_accelerators(machine, plan), as_used(host_of(machine))
    problem = Factorization(int(n), dtype)
    planner = CholeskyPlanner(problem, host, accelerators, plan)
    tried = planner.search(sweep=True)
    candidates = {
        choice: CholeskyCandidate(*choice, schedule.seconds, schedule.bound(), schedule.program.bytes_moved)
        for choice, schedule in tried.items()
    }
    notes = planner.notes
    if not machine.host:
        notes.append(f"{machine.name} describes no host, so this machine's stands in")
    if (needed := 2 * n * n * ITEM_BYTES[dtype]) > host.memory_bytes:
        notes.append(f"input and output take {needed / 1e9:,.1f} GB, more than the host's memory")
    choice = fastest(tried)
    if choice.model != "lapack" and planner.is_small(tried):
        choice = LAPACK
        notes.append("LAPACK is chosen because a problem this small does not repay loading the kernels")
    if choice.refinement == MAX_REFINEMENT and not plan.refinement:
        notes.append(f"refinement {MAX_REFINEMENT} is the limit, and a finer one might be faster still")
    return Report(str(problem), machine, list(candidates.values()), candidates[choice], notes, tried[choice])
