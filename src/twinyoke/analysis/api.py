"""Analyse a program, and say what to offload."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from twinyoke.planning.cost import check_lowest
from twinyoke.planning.linalg.plan import MAX_ACCELERATORS, MAX_REFINEMENT
from twinyoke.planning.machine import DType, Machine, OpClass
from twinyoke.planning.profiles import load_machine
from twinyoke.planning.report import check_count

from .llvm.module import Function
from .llvm.sources import read_entry
from .offload.processors import device_choices, host_side
from .offload.split import Split
from .polytopes.counting import TooIntricate
from .polytopes.effort import limited
from .program import ProgramFacts
from .reporting import report
from .results import Analysis
from .tracing.program import Arguments, trace
from .tracing.settings import Settings

_ISL_OPERATIONS = 30_000_000
"""The most isl operations that each stage of the analysis may take."""
_WORTHWHILE = 0.01
"""More accelerators are used only if they save more than this fraction of the time."""


def analyze(
    program: str | os.PathLike[str] | Callable[..., Any],
    *,
    entry: str | None = None,
    values: Mapping[str, Any] | None = None,
    include: Sequence[str | os.PathLike[str]] = (),
    define: Sequence[str] = (),
    machine: Machine | str | os.PathLike[str] | None = None,
    accelerators: int | None = None,
    device_memory: float | None = None,
    lowest_precision: DType | None = None,
    refinement: int | None = None,
    time_limit: float = 10.0,
) -> Analysis:
    """`program` is a C, C++, LLVM IR or Python file, or a numba function. Only a Python file is run.

    `values` gives sizes by name, as `--set` does. `accelerators` and `device_memory`, in bytes for each, are
    the budget. Recursion over halves is unfolded into `refinement` parts. The search for the best set of
    tasks stops after `time_limit` seconds.
    """
    check_lowest(lowest_precision)
    if accelerators is not None:
        check_count("accelerators", accelerators, 0, MAX_ACCELERATORS)
    if refinement is not None:
        check_count("refinement", refinement, 1, MAX_REFINEMENT)
    for name, value in (("the device's memory", device_memory), ("the time limit", time_limit)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be a positive number, not {value}")
    if isinstance(include, str | os.PathLike) or isinstance(define, str):
        raise TypeError("include and define are lists, as in define=['N=100']")
    profile, settings = load_machine(machine), Settings(values or {})
    function, arguments = _read(program, entry, settings, [os.fspath(folder) for folder in include], define)
    host, assumed = host_side(profile)
    levels = None if refinement is None else (int(refinement) - 1).bit_length()
    limit = len(profile.accelerators) if accelerators is None else int(accelerators)

    def decide(known: ProgramFacts) -> Analysis:
        choices, deadline, splits = list(device_choices(profile, limit)), time.monotonic() + time_limit, []
        for index, (accelerator, number) in enumerate(choices):
            seconds = max(0.0, deadline - time.monotonic()) / (len(choices) - index)
            splits.append(Split(known, accelerator, number, lowest_precision, device_memory, seconds))
        splits = splits or [Split(known)]
        on_host = sum(known.host_seconds)
        enough = (1 + _WORTHWHILE) * (on_host + min(split.selection.change for split in splits))
        good = [split for split in splits if on_host + split.selection.change <= enough] or splits
        best = min(good, key=lambda split: (split.number, split.selection.change))
        notes = _notes(known, settings, assumed)
        least = best.schedule.seconds
        if any(split.selection.bound < split.selection.change for split in splits):
            least = max(0.0, on_host + min(split.selection.bound for split in splits))
            notes.append(
                f"the search stopped at its limit of {time_limit:g} s with the best set so far; "
                f"no set takes less than {least:.3g} s"
            )
        return report(best, profile, lowest_precision, least, notes)

    try:
        with limited(_ISL_OPERATIONS):
            traced = trace(function, settings, arguments)
        try:
            with limited(_ISL_OPERATIONS):
                return decide(ProgramFacts(traced, host, levels, coarse=False))
        except TooIntricate:
            with limited(_ISL_OPERATIONS):
                return decide(ProgramFacts(traced, host, levels, coarse=True))
    except (TooIntricate, RecursionError) as error:
        cause = "its calls are nested too deeply" if isinstance(error, RecursionError) else error
        raise ValueError(f"cannot analyse {function.name}, as {cause}: choose a part with --entry") from None


def _read(
    program: object, entry: str | None, settings: Settings, include: Sequence[str], define: Sequence[str]
) -> tuple[Function, Arguments | None]:
    path = Path(program) if isinstance(program, str | os.PathLike) else None
    if path and path.suffix.lower() != ".py":
        return read_entry(path, entry, include, define), None
    from . import numba_functions  # numba takes a while to import.

    if include or define:
        raise ValueError("-I and -D are for C and C++, not for Python")
    function = numba_functions.function_in(path, entry) if path else program
    return numba_functions.read_function(function, settings)


def _notes(program: ProgramFacts, settings: Settings, assumed: set[OpClass]) -> list[str]:
    notes = [f"--set {name} was not needed" for name in settings.unused]
    used = {work.op for piece in program.pieces for work in program.works.on_host(piece.item)}
    if any(op.startswith("loop") for op in used & assumed):
        notes.append("the host's profile has no rates for plain loops, so those of a recent core are assumed")
    if routines := sorted(op for op in used & assumed if not op.startswith("loop")):
        notes.append(f"the host's profile has no rate for {', '.join(routines)}, so it is assumed")
    if any(piece.is_folded and "matmul" in program.kinds.flops(piece.item) for piece in program.pieces):
        notes.append(
            f"recursion is unfolded into {2**program.levels} parts, which still hold products: "
            "a larger --refinement can offload more"
        )
    if program.footprints.coarse or program.has_coarse_flows:
        bounded = "bytes" if program.footprints.coarse else "the bytes that pass between tasks"
        notes.append(
            "the subscripts are too intricate to follow, so each stands for all between its least and its "
            f"greatest value: operations are exact, and {bounded} are at their most"
        )
    return notes
