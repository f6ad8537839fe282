"""For Cholesky and triangular solves: choose a computation model, a refinement and the accelerators."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..cost import ITEM_BYTES, CannotRun, Work
from ..lowering import lower
from ..machine import Accelerator, DType, Host, Machine
from ..placement import Places, by_owner, in_rounds
from ..profiles import as_used, host_of, load_machine
from ..program import Program
from ..report import Report, check_count
from ..simulator import Schedule, simulate
from .plan import MAX_REFINEMENT, Plan, Planner, check_dtype, describe_accelerators, repeated_accelerators
from .tilings import MODELS, Factorization, Model, TiledProblem

LEVELS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_FINEST = (48, MAX_REFINEMENT)
"""Levels that take seconds to simulate. Only the best choice tries them, and only while it improves."""
_SECONDS_TO_PLAN_A_STEP = 2e-5
_WORTHWHILE = 0.01
"""A gain, as a share of the time, below which the search stops refining."""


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


class CholeskyPlanner(Planner):
    def __init__(self, problem: TiledProblem, host: Host, devices: Sequence[Accelerator], plan: Plan) -> None:
        if plan.has_stages:
            raise ValueError("a plan's band and depth are for the SVD alone")
        super().__init__(problem.dtype, host, devices, plan)
        self.problem = problem

    def program(self, choice: CholeskyChoice) -> Program:
        problem = self.problem
        if choice.model == "lapack":
            return self.lapack_program([problem.whole], problem.size, problem.size)
        places = self.places(choice.accelerators)
        workers = self.workers(choice.accelerators, problem.dtype)
        graph = problem.graph(choice.model, choice.refinement, workers)
        if choice.model == "overlap":
            return lower(graph, by_owner(graph, places, choice.offload_panels), places)
        return lower(graph, in_rounds(graph, places), places)

    def _series(self) -> Iterator[CholeskyChoice]:
        """Every choice that the plan leaves open, apart from the refinement."""
        plan = self.plan
        for count in self.accelerator_counts():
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
