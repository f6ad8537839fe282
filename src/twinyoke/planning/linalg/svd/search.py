"""Choose between LAPACK and two stages; and the band, the depth, the model and what to offload."""

import dataclasses
import functools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from twinyoke.arrays import MAX_ELEMENTS
from twinyoke.planning.cost import CannotRun, real_type
from twinyoke.planning.graph import Graph
from twinyoke.planning.lowering import lower
from twinyoke.planning.machine import SVD_CLASSES, Accelerator, DType, Host, Machine
from twinyoke.planning.placement import Places, by_owner
from twinyoke.planning.profiles import as_used, host_of, load_machine, with_assumed
from twinyoke.planning.program import Program, in_turn
from twinyoke.planning.report import Report, check_count
from twinyoke.planning.simulator import Schedule, simulate

from ..plan import MAX_REFINEMENT, Plan, Planner, check_dtype, describe_accelerators, repeated_accelerators
from ..tilings import Model
from .banding import MODELS, Banding
from .chasing import Chasing
from .compressing import Compressing, Expanding, levels
from .dividing import Dividing, ValuesOnly
from .restoring import Unbanding, Unchasing
from .shapes import QR_FIRST_RATIO, SvdShape, SvdStage

BANDS = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_WIDEST_ON_HOST = 96
_LEAVES = (12, 100)
"""The sizes between which depths are compared. In larger leaves BLAS starts threads, which then spin."""
_MARGIN = 1.2
"""LAPACK is kept unless this much is gained: near the break-even size, predictions err by as much."""
_LEAST_STARTS = 8
"""Two stages take longer than starting this many threads, however small the matrix."""


class SvdChoice(NamedTuple):
    model: Literal["lapack"] | Model
    band: int = 0
    depth: int | None = None
    refinement: int = 1
    qr_first: bool = False
    accelerators: int = 0
    on_host: tuple[str, ...] = ()
    """The stages with products that are faster without the accelerators."""

    def __str__(self) -> str:
        if self.model == "lapack":
            return "one LAPACK call"
        depth = "" if self.depth is None else f", depth {self.depth}"
        steps = f"QR first, {self.model}" if self.qr_first else self.model
        where = describe_accelerators(self.accelerators)
        return f"{steps}, band {self.band}{depth}, refinement {self.refinement}, {where}"

    def of(self, stage: SvdStage) -> "SvdChoice":
        is_offloaded = stage.has_products and stage.name not in self.on_host
        return self if is_offloaded else self._replace(accelerators=0)


LAPACK = SvdChoice("lapack")


class SvdStages(NamedTuple):
    compressing: list[Compressing]
    banding: Banding
    chasing: Chasing
    bidiagonal: ValuesOnly | Dividing
    restoring: tuple[Unchasing, Unbanding] | None
    expanding: list[Expanding]

    def in_order(self) -> list[SvdStage]:
        middle = self.banding, self.chasing, self.bidiagonal, *(self.restoring or ())
        return [*self.compressing, *middle, *self.expanding]


@dataclass(frozen=True)
class SvdCandidate:
    model: Literal["lapack"] | Model
    band: int
    depth: int | None
    refinement: int
    qr_first: bool
    accelerators: int
    on_host: tuple[str, ...]
    seconds: float
    stages: dict[str, float]
    bound: str = ""
    """The bottleneck. It is set only for the chosen candidate."""


class SvdPlanner(Planner):
    def __init__(self, shape: SvdShape, host: Host, accelerators: Sequence[Accelerator], plan: Plan) -> None:
        if plan.model == "recursive":
            raise ValueError(f"the SVD's models are lapack, {', '.join(MODELS)}; recursive is for Cholesky")
        super().__init__(shape.dtype, host, accelerators, plan)
        self.shape = shape
        self.host, missing = with_assumed(host, SVD_CLASSES, shape.dtype)
        if missing:
            self.notes.append(
                f"the profile of {host.name} has no rates for the SVD's {', '.join(missing)}, so they are "
                "assumed from its matmul rate; `twinyoke calibrate` measures this machine's"
            )
        self.failure: CannotRun | None = None
        self._predicted: dict[tuple[SvdStage, int], float] = {}

    def _fitted(self, band: int) -> int:
        return max(1, min(band, self.shape.rows - 1))

    def stages(self, choice: SvdChoice) -> SvdStages:
        assert choice.model != "lapack"
        shape, dtype, size = self.shape, self.shape.dtype, self.shape.rows
        compressing, band = levels(shape) if choice.qr_first else [], self._fitted(choice.band)
        columns = size if compressing else shape.columns
        cache = min(engine.buffer_bytes or 1 << 20 for engine in self.host.engines)
        banding = Banding(dtype, size, columns, band, choice.model, choice.refinement)
        chasing = Chasing(dtype, size, band, bool(shape.left), cache)
        if choice.depth is None:
            return SvdStages(compressing, banding, chasing, ValuesOnly(real_type(dtype), size), None, [])
        vectors = shape.left, min(shape.right, columns)
        restoring = Unchasing(dtype, size, band, shape.left), Unbanding(dtype, size, columns, band, vectors)
        expanding = [level.undone(shape.right) for level in reversed(compressing)]
        dividing = Dividing(real_type(dtype), size, choice.depth)
        return SvdStages(compressing, banding, chasing, dividing, restoring, expanding)

    def program(self, stage: SvdStage, accelerators: int) -> Program:
        return _lower(stage, stage.graph(self.workers(accelerators, stage.dtype)), self.places(accelerators))

    @functools.cached_property
    def lapack(self) -> Program:
        return self.lapack_program(self.shape.lapack_calls, self.shape.rows, self.shape.columns)

    def _seconds(self, stage: SvdStage, count: int) -> float:
        if isinstance(stage, Unbanding) and not count:
            # Wider bands give similar groups of reflectors, so they reuse the prediction for 32.
            stage = dataclasses.replace(stage, band=min(32, stage.band))
        if (stage, count) not in self._predicted:
            places, workers = self.places(count), self.workers(count, stage.dtype)
            try:
                seconds = stage.predict(workers, lambda graph: simulate(_lower(stage, graph, places)).seconds)
            except CannotRun as reason:
                self.failure, seconds = reason, math.inf
            self._predicted[stage, count] = seconds
        return self._predicted[stage, count]

    def _priced(self, choice: SvdChoice, must_offload: bool) -> tuple[SvdChoice, dict[str, float]]:
        """Time each stage with and without the accelerators. Returns the faster assignment, and its times."""
        stages = self.stages(choice).in_order()
        times, alone = defaultdict[str, float](float), defaultdict[str, float](float)
        for stage in stages:
            count = choice.of(stage).accelerators
            times[stage.name] += self._seconds(stage, count)
            alone[stage.name] += self._seconds(stage, 0) if count and not must_offload else math.inf
        on_host = tuple(name for name in times if alone[name] < times[name])
        is_idle = all(stage.name in on_host for stage in stages if stage.has_products)
        choice = choice._replace(accelerators=0) if is_idle else choice._replace(on_host=on_host)
        return choice, {name: min(times[name], alone[name]) for name in times}

    def depths(self) -> Sequence[int | None]:
        if not self.shape.left:
            return [None]
        if self.plan.depth is not None:
            return [min(self.plan.depth, max(0, self.shape.rows.bit_length() - 1))]
        deepest, shallowest = (max(0, math.ceil(math.log2(self.shape.rows / leaf))) for leaf in _LEAVES)
        return range(shallowest, max(deepest, shallowest + 1))

    def _variations(self, choice: SvdChoice, sweep: bool) -> Iterator[Callable[[SvdChoice], list[SvdChoice]]]:
        """The settings that are varied in turn, each from the best so far. The band comes last."""
        plan, shape, count = self.plan, self.shape, choice.accelerators
        units = count or self.host.units
        factors = (1, 2, 4) if count else (1 / 4, 1 / 2, 1, 2)
        open_strips = sorted({min(math.ceil(factor * units), MAX_REFINEMENT) for factor in factors})
        strips = [plan.refinement] if plan.refinement else open_strips
        models = [plan.model] if plan.model else MODELS if sweep else MODELS[:1]
        widest = max(BANDS[0], min(shape.rows // 4, BANDS[-1] if count or sweep else _WIDEST_ON_HOST))
        bands = [plan.band] if plan.band else [band for band in BANDS if band <= widest]
        bands = [self._fitted(band) for band in bands]
        yield lambda best: [best._replace(depth=depth) for depth in self.depths()]
        yield lambda best: [best._replace(qr_first=qr_first) for qr_first in self._qr_first_options()]
        yield lambda best: [best._replace(refinement=refinement) for refinement in strips]
        yield lambda best: [best._replace(model=model, band=band) for model in models for band in bands]

    def _qr_first_options(self) -> list[bool]:
        """The values of `qr_first` worth trying. By operation count, it pays from an aspect ratio of 5/3."""
        ratio = self.shape.columns / self.shape.rows
        return [False] if ratio <= 1.25 else [True] if ratio >= QR_FIRST_RATIO else [True, False]

    def search(self, *, sweep: bool = False) -> dict[SvdChoice, dict[str, float]]:
        """The choices tried, with the time of each stage. `sweep` adds unlikely ones, for the report."""
        plan, shape = self.plan, self.shape
        tried: dict[SvdChoice, dict[str, float]] = {}
        if not plan.rules_out_lapack:
            if shape.lapack_workspace <= MAX_ELEMENTS:
                tried[LAPACK] = {"LAPACK": self.lapack.steps[0].seconds}
                if plan.model or (tried[LAPACK]["LAPACK"] < _LEAST_STARTS * self.host.startup and not sweep):
                    return tried
            elif plan.model:
                raise CannotRun(f"{shape} is too large for LAPACK, whose workspace is counted in 32 bits")
        counts = self.accelerator_counts()
        for count in counts:
            best = SvdChoice(
                plan.model or MODELS[0],
                self._fitted(plan.band or max(BANDS[0], min(32, shape.rows // 32 * 8))),
                self.depths()[0],
                plan.refinement or min(MAX_REFINEMENT, count or self.host.units),
                self._qr_first_options()[0],
                count,
            )
            for vary in self._variations(best, sweep):
                priced = {option: self._priced(option, 0 not in counts) for option in vary(best)}
                # Capped, so that a stage that fits only a later band does not hide the other stages' times.
                best = min(priced, key=lambda option: sum(min(t, 1e9) for t in priced[option][1].values()))
                tried.update((option, t) for option, t in priced.values() if sum(t.values()) < math.inf)
        if not tried:
            raise CannotRun(f"no plan that was tried fits: {self.failure}")
        return tried


def _lower(stage: SvdStage, graph: Graph, places: Places) -> Program:
    if not graph.tasks:
        return Program([], {})
    return lower(graph, by_owner(graph, places, False, stage.host_shares), places)


def fastest(tried: dict[SvdChoice, dict[str, float]]) -> SvdChoice:
    return min(tried, key=lambda choice: sum(tried[choice].values()) / (_MARGIN if choice == LAPACK else 1))


def plan_svd(
    rows: int,
    columns: int | None = None,
    *,
    dtype: DType = "float64",
    compute_uv: bool = True,
    full_matrices: bool = False,
    machine: Machine | str | os.PathLike[str] | None = None,
    plan: Plan | None = None,
) -> Report[SvdCandidate]:
    """Predict an SVD, stage by stage, for each band width and depth that `plan` leaves open.

    If `plan` asks for more accelerators than `machine` has, its last one is repeated.
    """
    columns = rows if columns is None else columns
    check_count("columns", columns, 1, MAX_ELEMENTS)
    check_count("rows", rows, 1, MAX_ELEMENTS)
    shape = SvdShape.of((int(rows), int(columns)), dtype, compute_uv, full_matrices)
    if (other := max(shape.rows, shape.right)) * shape.columns > MAX_ELEMENTS:
        size = f"{shape.columns} x {other}"
        raise ValueError(f"a matrix of {size} is too large: the limit is {MAX_ELEMENTS:,} elements")
    check_dtype(dtype)
    machine, plan = load_machine(machine), plan or Plan()
    host = as_used(host_of(machine))
    planner = SvdPlanner(shape, host, repeated_accelerators(machine, plan), plan)
    tried = planner.search(sweep=True)
    choice = fastest(planner.search())
    schedule, notes = _schedule(planner, choice), planner.notes
    candidates = {key: SvdCandidate(*key, sum(times.values()), times) for key, times in tried.items()}
    candidates[choice] = dataclasses.replace(candidates[choice], bound=schedule.bound())
    if not machine.host:
        notes.append(f"{machine.name} describes no host, so this machine's stands in")
    if (needed := shape.peak_bytes(choice != LAPACK)) > host.memory_bytes:
        notes.append(f"it takes {needed / 1e9:,.1f} GB, more than the host's memory")
    if plan.depth is not None and not compute_uv:
        notes.append("the depth has no effect, because values alone are found by dqds")
    if shape.lapack_workspace > MAX_ELEMENTS:
        notes.append("LAPACK cannot run, because its workspace is counted in 32 bits")
    if choice == LAPACK and any(other.seconds < candidates[choice].seconds for other in candidates.values()):
        notes.append("LAPACK is chosen because the predicted gain is too small to be sure of")
    return Report(str(shape), machine, list(candidates.values()), candidates[choice], notes, schedule)


def _schedule(planner: SvdPlanner, choice: SvdChoice) -> Schedule:
    if choice == LAPACK:
        return simulate(planner.lapack)
    stages = planner.stages(choice).in_order()
    return simulate(in_turn([planner.program(stage, choice.of(stage).accelerators) for stage in stages]))
