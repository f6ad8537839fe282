"""From a shape and a call's resources to LAPACK, or to a program for each stage."""

import functools
from typing import NamedTuple

from twinyoke.devices.host import has_kernels
from twinyoke.planning.cost import CannotRun
from twinyoke.planning.linalg.plan import Plan
from twinyoke.planning.linalg.svd.search import LAPACK, SvdChoice, SvdPlanner, SvdStages, fastest
from twinyoke.planning.linalg.svd.shapes import SvdShape, SvdStage
from twinyoke.planning.program import Program

from ..running import Decision, Resources

Extents = dict[str, tuple[int, int]]


class SvdRoute(NamedTuple):
    lapack: Decision | None
    stages: SvdStages | None
    programs: dict[SvdStage, tuple[Decision, Extents]]
    notes: tuple[str, ...]


@functools.lru_cache(maxsize=1024)
def _search(shape: SvdShape, resources: Resources) -> tuple[SvdChoice, tuple[str, ...]]:
    planner, plan = SvdPlanner(shape, *resources.for_planner), resources.plan
    choice, notes = fastest(planner.search()), planner.notes
    if choice != LAPACK and not has_kernels():
        if plan.rules_out_lapack:
            raise CannotRun("the two-stage SVD needs a processor with AVX2 or NEON")
        choice, _ = _search(shape, resources._replace(plan=Plan(model="lapack")))
        return choice, ("LAPACK computes the SVD, because two stages need a processor with AVX2 or NEON",)
    why = "that is predicted to be faster"
    if plan.accelerators is not None or plan.model == "lapack":
        why = "the plan says so"
    elif planner.failure:
        why += f", or the tasks do not fit ({planner.failure})"
    if idle := planner.usable[choice.accelerators :]:
        notes.append(f"no work goes to {', '.join(device.name for device in idle)}, because {why}")
    if choice.on_host:
        notes.append(f"the host alone runs {' and '.join(map(repr, choice.on_host))}, because {why}")
    return choice, tuple(notes)


def _extents(program: Program) -> Extents:
    extents: Extents = {}
    tasks = (step.task for step in program.steps if step.task)
    for region in {region for task in tasks for region in (task.changes, *task.reads)}:
        rows, columns = extents.get(region.array, (0, 0))
        extents[region.array] = max(rows, region.rows[1]), max(columns, region.columns[1])
    return extents


def laid_out(
    shape: SvdShape,
    resources: Resources,
    choice: SvdChoice,
    notes: tuple[str, ...],
    only_middle: bool = False,
) -> SvdRoute:
    """The programs for `choice`. With `only_middle`, just those from the band to the bidiagonal's SVD."""
    planner = SvdPlanner(shape, *resources.for_planner)
    if choice == LAPACK:
        return SvdRoute(Decision(shape, choice, planner.lapack, (), ()), None, {}, notes)
    stages, programs = planner.stages(choice), {}
    for stage in (stages.chasing, stages.bidiagonal) if only_middle else stages.in_order():
        stage_choice = choice.of(stage)
        program = planner.program(stage, stage_choice.accelerators)
        used = tuple(accelerator.name for accelerator in planner.usable[: stage_choice.accelerators])
        decision = Decision(f"{shape}: {stage.name}", stage_choice, program, used, ())
        programs[stage] = decision, _extents(program)
    return SvdRoute(None, stages, programs, notes)


@functools.lru_cache(maxsize=32)
def route_for(shape: SvdShape, resources: Resources) -> SvdRoute:
    try:
        return laid_out(shape, resources, *_search(shape.rounded(), resources))
    except CannotRun:  # What fits depends on the exact size.
        return laid_out(shape, resources, *_search(shape, resources))
