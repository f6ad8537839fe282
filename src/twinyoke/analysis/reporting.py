"""Build the `Analysis` result from a split program."""

from collections import defaultdict

from twinyoke.planning.machine import DType, Machine

from .data.flows import OUTSIDE
from .offload.calls import calls_for
from .offload.reasons import reason_for
from .offload.split import Split
from .program import ProgramFacts
from .results import Analysis, Flow, Footprint, Loop, Task, Total
from .tasks.pieces import Part


def report(split: Split, machine: Machine, lowest: DType | None, least: float, notes: list[str]) -> Analysis:
    program = split.program
    root, footprints, unknowns = program.root, program.footprints, program.counts.unknowns(program.root)
    ids = {part: number for number, part in enumerate(program.top.walk())}

    def id_of(piece: int) -> int | None:
        return None if piece == OUTSIDE else ids[program.pieces[piece]]

    holders = {inner: ids[part] for part in ids for inner in part.inner}
    calls = dict(calls_for(program.top, split, lowest))
    tasks = [_task(split, part, ids[part], holders.get(part), calls.get(part)) for part in ids]
    seconds, host_seconds = split.schedule.seconds, sum(program.host_seconds)
    lowered = {(step.task.work.dtype, step.precision) for step in split.schedule.program.steps if step.task}
    notes = notes + [
        f"products of {dtype} are computed in {used}, as allowed, and are only as accurate as that"
        for dtype, used in sorted((dtype, used) for dtype, used in lowered if used)
    ]
    return Analysis(
        entry=root.name,
        machine=machine.name,
        source=machine.source,
        exact=not (unknowns or footprints.coarse or program.has_coarse_flows),
        total=tasks[0].total,
        arrays=[
            Footprint(
                array=array.name,
                bytes_read=footprints.distinct_bytes(root, array, "read"),
                bytes_written=footprints.distinct_bytes(root, array, "written"),
                bytes=footprints.distinct_bytes(root, array, "read", "written"),
            )
            for array in sorted(footprints.data(root), key=lambda array: array.number)
        ],
        loops=[
            Loop(function=function, line=line, runs=round(runs), passes=round(passes))
            for (function, line), (runs, passes) in program.counts.passes(root).items()
        ],
        tasks=sorted(tasks, key=lambda task: -task.host_seconds),
        flows=[
            Flow(
                array=flow.array.name,
                writer=id_of(flow.writer),
                readers=[id_of(reader) for reader in sorted(flow.readers)],
                bytes=flow.bytes,
                is_moved=len({piece in split.offloaded for piece in (flow.writer, *flow.readers)}) > 1,
            )
            for flow in program.flows
        ],
        refinement=2**program.levels,
        chosen=[ids[part] for part in split.chosen],
        accelerator=split.accelerator.name if split.accelerator and split.chosen else None,
        accelerators=split.number if split.chosen else 0,
        bytes_moved=split.schedule.program.bytes_moved - len(split.chosen),  # Not the start messages.
        host_seconds=host_seconds,
        library_seconds=sum(program.library_seconds),
        seconds=seconds,
        least_seconds=min(seconds, least),
        speedup=host_seconds / seconds if split.chosen else 1.0,
        bound=split.bound(),
        unknowns=list(unknowns),
        notes=notes,
        graph=split.graph()[0],
    )


def _task(split: Split, part: Part, number: int, within: int | None, call: str | None) -> Task:
    program, label = split.program, part.label
    inside = program.inside(part)
    lanes: dict[str, float] = defaultdict(float)
    for work in (work for piece in inside & split.offloaded for work in split.works[piece]):
        lanes[split.places.price(0, work).lane] += work.operations
    is_offloaded = inside <= split.offloaded
    return Task(
        id=number,
        name=part.name,
        function=label.function,
        lines=label.lines,
        within=within,
        kind=program.kinds.of(part.item) if part.is_task else "statements",
        runs=round(program.runs(part)),
        total=_total(program, part),
        host_seconds=sum(program.host_seconds[piece] for piece in inside),
        device_seconds=split.device_seconds(part) if part in split.candidates else None,
        place="device" if is_offloaded else "both" if inside & split.offloaded else "host",
        engine=max(lanes, key=lanes.__getitem__) if is_offloaded else None,
        reason=reason_for(part, split),
        call=call,
    )


def _total(program: ProgramFacts, part: Part) -> Total:
    counts, footprints, item = program.counts, program.footprints, part.item
    operations: dict[str, dict[str, int]] = {}
    for (name, precision), number in sorted(counts.operations(item).items()):
        operations.setdefault(precision, {})[name] = round(number)
    flops, traffic, arrays = round(counts.flops(item)), counts.traffic(item), footprints.data(item)
    return Total(
        flops=None if counts.omits_work(item) else flops,
        counted_flops=flops,
        operations=operations,
        bytes_read=sum(footprints.distinct_bytes(item, array, "read") for array in arrays),
        bytes_written=sum(footprints.distinct_bytes(item, array, "written") for array in arrays),
        bytes_loaded=round(traffic.get(False, 0)),
        bytes_stored=round(traffic.get(True, 0)),
    )
