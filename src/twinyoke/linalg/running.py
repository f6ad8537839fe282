"""From a call's `devices=` and `plan=` to programs, and running those."""

import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from twinyoke.arrays import Array
from twinyoke.devices.torch_device import Attached, TorchDevice
from twinyoke.planning.cost import CannotRun
from twinyoke.planning.linalg.cholesky import CholeskyChoice, CholeskyPlanner, fastest
from twinyoke.planning.linalg.plan import Plan
from twinyoke.planning.linalg.svd.search import SvdChoice
from twinyoke.planning.linalg.tilings import TiledProblem
from twinyoke.planning.machine import Accelerator, Host, Machine
from twinyoke.planning.profiles import host_of, local_machine
from twinyoke.planning.program import Program
from twinyoke.planning.simulator import Slot
from twinyoke.planning.threads import blas_threads
from twinyoke.runtime import recording
from twinyoke.runtime.executor import execute

from .operands import is_tensor

Result = TypeVar("Result")

_DEFAULT_PLAN = Plan()


class Resources(NamedTuple):
    machine: Machine
    threads: int
    accelerators: tuple[Accelerator, ...]
    plan: Plan

    @property
    def for_planner(self) -> tuple[Host, tuple[Accelerator, ...], Plan]:
        return _host(self.machine, self.threads), self.accelerators, self.plan


class Decision(NamedTuple):
    problem: object
    choice: CholeskyChoice | SvdChoice
    program: Program
    used: tuple[str, ...]
    """The names of the accelerators in use, indexed by the program's places."""
    notes: tuple[str, ...]


@functools.lru_cache(maxsize=16)
def _host(machine: Machine, threads: int) -> Host:
    return host_of(machine).with_units(threads)


@functools.lru_cache(maxsize=1024)
def _search(problem: TiledProblem, resources: Resources) -> tuple[CholeskyChoice, float, tuple[str, ...]]:
    planner = CholeskyPlanner(problem, *resources.for_planner)
    tried = planner.search()
    choice = fastest(tried)
    if idle := planner.usable[choice.accelerators :]:
        names = ", ".join(device.name for device in idle)
        plan, why = resources.plan, "that is predicted to be faster"
        if plan.accelerators is not None or plan.model == "lapack" or plan.refinement == 1:
            why = "the plan says so"
        elif any(note.startswith("some plans cannot run") for note in planner.notes):
            why = "no tile fits there"
        planner.notes.append(f"no work goes to {names}, because {why}")
    return choice, tried[choice].seconds, tuple(planner.notes)


def predicted_seconds(problem: TiledProblem, resources: Resources) -> float:
    """The time of the best plan for the problem's rounded size."""
    return _search(problem.rounded(), resources)[1]


@functools.lru_cache(maxsize=64)
def _decide(problem: TiledProblem, resources: Resources) -> Decision:
    planner = CholeskyPlanner(problem, *resources.for_planner)
    try:
        choice, _, notes = _search(problem.rounded(), resources)
        program = planner.program(choice)
    except CannotRun:  # What fits a device depends on the exact size.
        choice, _, notes = _search(problem, resources)
        program = planner.program(choice)
    used = tuple(device.name for device in planner.usable[: choice.accelerators])
    return Decision(problem, choice, program, used, notes)


@functools.lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    recording.log.warning("twinyoke: %s", message)


def announce(message: str) -> None:
    """Report a fallback: log a warning the first time, and add a note to the recording every time."""
    _warn_once(message)
    recording.note(message, logging.DEBUG)


def as_plan(plan: Plan | str | None) -> Plan:
    if not isinstance(plan, Plan | str | None):
        raise TypeError(f"plan must be a Plan or the name of a model, not {plan!r}")
    return Plan(model=plan) if isinstance(plan, str) else plan or _DEFAULT_PLAN  # type: ignore[arg-type]


def as_list(devices: Any) -> Sequence[Any]:
    return devices if isinstance(devices, Sequence) and not isinstance(devices, str) else [devices]


class Setup:
    def __init__(self, devices: Any, plan: Plan | str | None) -> None:
        plan = as_plan(plan)
        self.devices: dict[str, Attached] = {}
        profiles: list[Accelerator] = []
        if devices is not None:
            seen: Counter[str] = Counter()
            for given in as_list(devices):
                device = Attached(given if isinstance(given, TorchDevice) else TorchDevice(given))
                seen[name := device.profile.name] += 1
                name += f" #{seen[name]}" if seen[name] > 1 else ""
                self.devices[name] = device
                profiles.append(device.profile.model_copy(update={"name": name}))
        self.resources = Resources(local_machine(), blas_threads(), tuple(profiles), plan)

    def decide(self, problem: TiledProblem) -> Decision:
        decision = _decide(problem, self.resources)
        for message in decision.notes:
            announce(message)
        return decision

    def run(
        self,
        decision: Decision,
        arrays: Mapping[str, Array],
        settings: Mapping[str, Mapping[str, Any]],
        operations: Mapping[str, Callable[..., None]] | None = None,
    ) -> None:
        devices = [self.devices[name] for name in decision.used]
        run = functools.partial(execute, decision.program, arrays, devices, settings, operations=operations)
        recording.observe(decision.problem, decision.choice, decision.program, run)

    def call(self, decision: Decision, function: Callable[[], Result]) -> Result:
        """Run `function`, which is one LAPACK call, and add it to the recording if there is one."""
        if recording.current.get() is None:
            return function()
        results = []

        def timed(_: object) -> list[Slot]:
            start = time.perf_counter()
            results.append(function())
            return [Slot(0, 0, start, time.perf_counter())]

        recording.observe(decision.problem, decision.choice, decision.program, timed)
        return results[0]


def setup_for(devices: Any, plan: Plan | str | None, matrix: Any) -> Setup:
    """If `matrix` is a tensor on an accelerator, `devices` defaults to that accelerator."""
    if is_tensor(matrix) and not (matrix.is_cpu or matrix.is_meta):
        announce(f"a tensor on {matrix.device} is copied to the host, and the result back")
        devices = [matrix.device] if devices is None else devices
    return Setup(devices, plan)
