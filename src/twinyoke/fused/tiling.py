"""Tile a fused operator, and compare it with its ops run one by one.

Each core takes a block of rows through the stages, and the cores move in step, in waves. Within a stage the
matrix engine makes one tile while the vector engine takes the one before, so n tiles take

    matrix + vector + (n - 1) max(matrix, vector)

or n (matrix + vector) where the two share cores. That is what the simulator gives for two buffers.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from twinyoke.planning.cost import ITEM_BYTES, CannotRun, Work, price
from twinyoke.planning.graph import Region, Task
from twinyoke.planning.machine import DType, Host, Machine, Processor
from twinyoke.planning.profiles import as_used
from twinyoke.planning.program import Program, Step, predicted_step
from twinyoke.planning.report import Report
from twinyoke.planning.simulator import Schedule, simulate

QUEUE_DEPTH = 2
UNLISTED_BUFFER_BYTES = 1 << 20
_ROWS = (32, 64, 128, 192, 256)
_COLUMNS = (48, 96, 192, 384)
"""Multiples of every register tile's height, and of every vector's lanes."""
_DEPTHS = (64, 128, 256, 512, 1024)
_MOST_WAVES, _MOST_TILES = 16, 64
"""The most that a timeline shows. Beyond them, one step stands for several."""
_TIE = 1.005
"""Predicted times within this ratio are too close for the model to tell apart."""
_LAUNCH_CALLS = 6
"""Starting a kernel takes about as much Python as tracing this many ops."""


class SweepWork(NamedTuple):
    """One sweep along a block of rows: tiles of its products, and the vector work on each."""

    width: int
    depths: tuple[int, ...] = ()
    """The inner dimension of each product that this sweep computes."""
    operations: float = 0.0
    """Vector operations for each element."""
    feeds: tuple[int, ...] = ()
    """The width of each product that takes its columns as they come, as in flash attention."""
    row_bytes: int = 0
    """Read from and written to main memory for each row, weights aside."""
    weight_bytes: int = 0
    """The bytes of the products' right operands, which each wave reads again."""
    divides: bool = False
    """Whether tasks that share a block of rows share its columns. If not, each of them does all of it."""


class Fusable(NamedTuple):
    """The work of one fused kernel. Its rows are independent of one another."""

    dtype: DType
    batch: int
    rows: int
    stages: tuple[SweepWork, ...]
    kept_bytes: int
    """The bytes for each row that stages keep in the cache for later stages."""
    bytes: int
    """The bytes of its inputs and outputs, each counted once."""
    divides: bool
    """Whether several tasks may share a block of rows."""


class TileSizes(NamedTuple):
    rows: int
    columns: int
    depth: int
    parts: int = 1
    """Tasks that share each block of rows."""


@dataclass(frozen=True)
class TilingCandidate:
    rows: int
    columns: int
    depth: int
    parts: int
    seconds: float
    bound: str


@dataclass(frozen=True)
class Comparison(Report[TilingCandidate]):
    separate: Schedule = field(repr=False)
    bytes_saved: int


class _Busy(NamedTuple):
    seconds: float
    lane: str


def _cores(processor: Processor) -> int:
    return max(engine.units for engine in processor.engines)


def _buffer(processor: Processor, kind: str) -> float:
    listed = [engine.buffer_bytes for engine in processor.engines if engine.kind == kind]
    return max(filter(None, listed), default=UNLISTED_BUFFER_BYTES)


def _busy(processor: Processor, work: Work, tasks: int, lowest: DType | None) -> _Busy:
    """The time of `work` split into `tasks` shares, without launches. Unrated vector work costs its bytes."""
    try:
        launch, lane, _ = price(processor, work._replace(operations=0.0, bytes=0.0), lowest)
    except CannotRun:
        if work.op != "elementwise":
            raise
        if work.dtype != "float32":
            return _busy(processor, work._replace(dtype="float32"), tasks, lowest)
        return _Busy(work.bytes / processor.memory_bandwidth, processor.lane(processor.engines[-1]))
    units = next(engine.units for engine in processor.engines if processor.lane(engine) == lane)
    share = work._replace(operations=work.operations / min(tasks, units), bytes=work.bytes / units)
    return _Busy(price(processor, share, lowest).seconds - launch, lane)


def _launch(processor: Processor) -> float:
    return max(engine.launch for engine in processor.engines)


def _waves(processor: Processor, work: Fusable, tiles: TileSizes) -> tuple[int, int]:
    """(the number of waves, the tasks in each wave)"""
    tasks = work.batch * math.ceil(work.rows / tiles.rows) * tiles.parts
    return math.ceil(tasks / _cores(processor)), min(tasks, _cores(processor))


def _stages(
    processor: Processor, work: Fusable, tiles: TileSizes, lowest: DType | None
) -> list[tuple[int, list[_Busy]]]:
    """For each stage of one wave: its tiles, and each engine's time for all of them."""
    _, tasks = _waves(processor, work, tiles)
    rows, stages = tasks * min(tiles.rows, work.rows), []
    spilled = max(0.0, work.kept_bytes - _buffer(processor, "matrix") / tiles.rows) / len(work.stages)
    for stage in work.stages:
        share = 1 / tiles.parts if stage.divides else 1.0
        elements = tasks * tiles.rows * stage.width * share
        # Each further part of the depth reads and writes the tile's sums again.
        operations = stage.operations + sum(2 * math.ceil(depth / tiles.depth) for depth in stage.depths)
        count = math.ceil(stage.width * share / tiles.columns)
        # What overflows is written once, and read again for each tile of a product.
        moved = rows * (stage.row_bytes * share + spilled * (1 + count if stage.depths else 1))
        works = [Work("elementwise", work.dtype, elements * operations, tiles.rows, moved)]
        if depth := sum(stage.depths) + sum(stage.feeds):
            works.insert(0, Work("fused", work.dtype, 2 * elements * depth, tiles.rows, stage.weight_bytes))
        stages.append((count, [_busy(processor, part, tasks, lowest) for part in works]))
    return stages


def kernel_seconds(
    processor: Processor, work: Fusable, tiles: TileSizes, lowest: DType | None = None
) -> float:
    wave = 0.0
    for count, parts in _stages(processor, work, tiles, lowest):
        total, longest = sum(part.seconds for part in parts), max(parts).seconds
        overlaps = len({part.lane for part in parts}) > 1
        wave += (total + (count - 1) * longest) / count if overlaps else total
    return _launch(processor) + _waves(processor, work, tiles)[0] * wave


def fused_seconds(
    processor: Processor, work: Fusable, tiles: TileSizes, calls: int, lowest: DType | None = None
) -> float:
    """The kernel's time, plus the time that Python takes to trace `calls` torch calls."""
    return kernel_seconds(processor, work, tiles, lowest) + tracing_seconds(processor, calls)


def tracing_seconds(processor: Processor, calls: int) -> float:
    return processor.dispatch * (calls + _LAUNCH_CALLS) if isinstance(processor, Host) else 0.0


def tilings(processor: Processor, work: Fusable) -> list[TileSizes]:
    """For each height of block, the tile that fits the buffers and is read and written the fewest times."""
    item_bytes, sum_bytes = ITEM_BYTES[work.dtype], max(4, ITEM_BYTES[work.dtype])
    products = max(1, *(len(stage.depths) + len(stage.feeds) for stage in work.stages))
    depths = [depth for stage in work.stages for depth in (*stage.depths, *_COLUMNS[-1:] * len(stage.feeds))]
    deepest = max(depths, default=1)

    def fits(rows: int, columns: int, depth: int) -> bool:
        left = QUEUE_DEPTH * rows * min(depth, deepest) * item_bytes
        tile = QUEUE_DEPTH * rows * columns * products * sum_bytes
        if processor.shared_cores:
            return left + tile <= _buffer(processor, "matrix")
        return left <= _buffer(processor, "matrix") and tile <= _buffer(processor, "vector")

    def traffic(shape: tuple[int, int]) -> float:
        return deepest / shape[0] + 2 * math.ceil(deepest / shape[1])

    found = []
    for rows in _ROWS:
        shapes = [shape for shape in itertools.product(_COLUMNS, _DEPTHS) if fits(rows, *shape)]
        if rows == _ROWS[0] or (shapes and rows < work.rows + _ROWS[0]):
            tiles = TileSizes(rows, *min(shapes, key=traffic, default=(_COLUMNS[0], _DEPTHS[0])))
            blocks, cores = work.batch * math.ceil(work.rows / rows), _cores(processor)
            shares = {1, cores // math.gcd(blocks, cores)} if work.divides else {1}
            found += [tiles._replace(parts=parts) for parts in sorted(shares)]
    return found


def best_tiles(processor: Processor, work: Fusable) -> TileSizes:
    """The fastest. Of tilings that are predicted to tie, the one that overflows the cache the least."""
    seconds = {tiles: kernel_seconds(processor, work, tiles) for tiles in tilings(processor, work)}
    tied = [tiles for tiles in seconds if seconds[tiles] <= min(seconds.values()) * _TIE]
    cache = _buffer(processor, "matrix")
    return min(tied, key=lambda tiles: (max(cache, tiles.rows * work.kept_bytes), seconds[tiles]))


def _lanes(processor: Processor) -> dict[str, int]:
    """One unit for each lane: all of a lane's units do the same work at the same time."""
    return dict.fromkeys(map(processor.lane, processor.engines), 1)


def fused_schedule(
    processor: Processor, work: Fusable, tiles: TileSizes, calls: int, lowest: DType | None = None
) -> Schedule:
    lanes, (waves, _) = _lanes(processor), _waves(processor, work, tiles)
    start = _launch(processor) + tracing_seconds(processor, calls)
    no_work, shown = Work("elementwise", work.dtype, 0, 0), min(waves, _MOST_WAVES)
    steps = [predicted_step("launch", no_work, next(iter(lanes)), start)]
    for count, parts in _stages(processor, work, tiles, lowest) * shown:
        count = min(count, _MOST_TILES)
        freed = [len(steps) - 1] * QUEUE_DEPTH  # The steps that free each tile's buffer.
        for _ in range(count):
            after = [freed[-QUEUE_DEPTH]]
            for name, (seconds, lane) in zip(("matrix", "vector")[-len(parts) :], parts, strict=True):
                if name == "vector":
                    after.append(freed[-1])
                steps.append(predicted_step(name, no_work, lane, seconds / count * waves / shown, after))
                after = [len(steps) - 1]
            freed += after
    return simulate(Program(steps, lanes))


def separate_schedule(
    processor: Processor, ops: Sequence[tuple[str, Work]], lowest: DType | None = None
) -> Schedule:
    """Each op reads and writes main memory, and starts when the one before has ended."""
    steps: list[Step] = []
    for name, work in ops:
        seconds, lane = _busy(processor, work, _cores(processor), lowest)
        after = [len(steps) - 1] if steps else []
        steps.append(predicted_step(name, work, lane, _launch(processor) + seconds, after))
    return simulate(Program(steps, _lanes(processor)))


def compare(
    title: str,
    machine: Machine,
    choices: Sequence[tuple[Fusable, Sequence[tuple[str, Work]]]],
    lowest: DType | None = None,
) -> Comparison:
    """Predict fused against unfused, on the first processor (accelerators first) that can run a choice."""
    refusals: dict[str, str] = {}
    for processor, (work, ops) in itertools.product(machine.processors, choices):
        processor = as_used(processor) if isinstance(processor, Host) else processor
        try:
            used = price(processor, Work("fused", work.dtype, 1, 1), lowest).precision
            separate = separate_schedule(processor, ops, lowest)
        except CannotRun as reason:
            refusals.setdefault(processor.name, str(reason))
            continue
        notes = [reason for name, reason in refusals.items() if name != processor.name]
        if used != work.dtype:
            notes.append(f"{processor.name} computes in {used}, as allowed")
        schedules, candidates = {}, {}
        for tiles in tilings(processor, work):
            schedules[tiles] = fused_schedule(processor, work, tiles, len(ops), lowest)
            seconds = fused_seconds(processor, work, tiles, len(ops), lowest)
            candidates[tiles] = TilingCandidate(*tiles, seconds, schedules[tiles].bound())
        best = min(candidates, key=lambda tiles: candidates[tiles].seconds)
        return Comparison(
            f"{title} on {processor.name}, {work.dtype}",
            machine,
            list(candidates.values()),
            candidates[best],
            notes + _notes(processor, work, best),
            schedules[best],
            separate,
            bytes_saved(work, ops),
        )
    hint = ". `twinyoke calibrate` measures float32 and bfloat16" if machine.name == "assumed" else ""
    raise CannotRun(f"{machine.name} cannot run this operator: {'; '.join(refusals.values())}{hint}")


def bytes_saved(work: Fusable, ops: Sequence[tuple[str, Work]]) -> int:
    return max(0, round(sum(op.bytes for _, op in ops)) - work.bytes)


def _notes(processor: Processor, work: Fusable, tiles: TileSizes) -> list[str]:
    notes = []
    if work.bytes > processor.memory_bytes:
        notes.append(f"inputs and output take {work.bytes / 1e9:,.1f} GB, more than {processor.name} holds")
    if processor.shared_cores:
        notes.append(f"the engines of {processor.name} share its cores, so the stages do not overlap")
    if not any("elementwise" in engine.rates for engine in processor.engines):
        notes.append(f"{processor.name} has no elementwise rate, so vector work costs only its bytes")
    if (kept := work.kept_bytes * tiles.rows) > _buffer(processor, "matrix"):
        notes.append(f"a block of rows keeps {kept / 1e6:.1f} MB between stages, which overflows its buffer")
    return notes


def queue_shape(processor: Processor, columns: int, item_bytes: int) -> tuple[int, int]:
    """The largest tile for which a full queue fits the vector buffer. Fewer tiles mean fewer Python calls."""
    elements = int(_buffer(processor, "vector")) // (QUEUE_DEPTH * item_bytes)
    width = max(1, min(columns, max(16, elements // _ROWS[-1] // 16 * 16)))
    return max(_ROWS[0], elements // width // _ROWS[0] * _ROWS[0]), width


def queued_program(host: Host, tiles: Sequence[tuple[Region, Work]], depth: int) -> Program:
    """A matrix and a vector step for each tile. The vector stage is unknown, and priced as a copy."""
    steps: list[Step] = []
    for number, (region, work) in enumerate(tiles):
        moved = 2 * region.elements * ITEM_BYTES[work.dtype]
        copy = Work("elementwise", work.dtype, region.elements, 1, moved)
        for name, stage_work, back in (("matrix", work, (2, 2 * depth - 1)), ("vector", copy, (1, 2))):
            after = tuple({len(steps) - distance for distance in back if distance <= len(steps)})
            seconds = host.dispatch + _busy(host, stage_work, host.units, None).seconds
            task = Task(name, stage_work, region, options=(("tile", number),))
            steps.append(Step("compute", after, f"{name} stage", seconds, region=region, task=task))
    return Program(steps, {"vector stage": 1, "matrix stage": 1}, host.startup)
