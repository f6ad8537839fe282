"""Split attention heads between the vector engine (windows) and the matrix engine (linear attention).

For each token, a head of size E costs:

    window of W keys     (4E + 3) W     two products and a softmax
    linear               8E^2           features of q and k, the state, reading the state
    causal linear        8E^2 + 2EC     in chunks of C tokens, half of each chunk's square included

A causal head can instead keep its state on the vector engine, as one outer product and one read for each
token (4E^2). That leaves the matrix engine only the features (4E^2).
"""

import contextlib
import os
from dataclasses import dataclass

from .cost import ITEM_BYTES, CannotRun, Work, check_lowest, price
from .machine import DType, Host, Machine, OpClass, Processor
from .profiles import as_used, load_machine
from .program import Program, Step, predicted_step
from .report import Report, check_count
from .simulator import Schedule, simulate

_CHUNK = 64
_SHARES = [step / 20 for step in range(21)]
_DTYPES: tuple[DType, ...] = ("float32", "bfloat16", "float16", "float64")


@dataclass(frozen=True)
class HeadSplit:
    window_heads: int
    linear_heads: int
    outer_product_share: float
    """The share of the linear heads' outer products that runs on the vector engine."""
    seconds: float
    bound: str


def dtypes_to_try(dtype: DType | None) -> tuple[DType, ...]:
    """The type that the caller named, or else every float type, in order of preference."""
    if dtype not in (None, *_DTYPES):
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
    return (dtype,) if dtype else _DTYPES


def scores(tokens: int, window: int, causal: bool = True) -> int:
    """Query-key pairs that a window head scores."""
    if not causal:
        reach = min(window // 2, tokens - 1)
        return tokens * (2 * reach + 1) - reach * (reach + 1)
    width = min(window, tokens)
    return width * (width + 1) // 2 + width * (tokens - width)


@dataclass(frozen=True)
class HeadShape:
    """The work of attention heads of one shape. Counts of heads may be fractions."""

    dim: int
    tokens: int
    causal: bool
    dtype: DType

    def _bytes(self, count: float) -> float:
        return count * 4 * self.tokens * self.dim * ITEM_BYTES[self.dtype]

    def window(self, count: float, window: int) -> Work:
        pairs = scores(self.tokens, window, self.causal)
        operations = count * pairs * (4 * self.dim + 3)
        return Work("softmax", self.dtype, operations, pairs / self.tokens, self._bytes(count))

    def linear(self, count: float, share: float = 0.0) -> Work:
        state = 4 * self.dim**2 + (2 * self.dim * min(_CHUNK, self.tokens) if self.causal else 0)
        operations = count * self.tokens * (4 * self.dim**2 + (1 - share) * state)
        op: OpClass = "chunked" if self.causal else "linear"
        return Work(op, self.dtype, operations, self.dim, self._bytes(count))

    def outer_products(self, count: float) -> Work:
        return Work("outer", self.dtype, count * self.tokens * 4 * self.dim**2, self.dim)


def sdpa_is_faster(machine: Machine, device: str, shape: HeadShape) -> tuple[bool, str]:
    """Whether full heads should take torch's SDPA on an accelerator instead of our kernel, and why."""
    ours = shape.window(1, 2 * shape.tokens)
    for processor in machine.accelerators:
        if processor.name == device:
            with contextlib.suppress(CannotRun):
                faster = price(processor, ours._replace(op="sdpa")).seconds <= price(processor, ours).seconds
                return faster, f"that is the faster by the profile of {device}"
    return True, f"the two have not been measured in {shape.dtype} on {device}"


def schedule_of(processor: Processor, works: list[Work], lowest: DType | None = None) -> Schedule:
    """Simulate `works`, each spread evenly over its engine's units, since tokens can be split at will."""
    lanes = {processor.lane(engine): engine.units for engine in processor.engines}
    steps = []
    for work in works:
        if work.operations:
            units = lanes[price(processor, work, lowest).lane]
            part = work._replace(operations=work.operations / units, bytes=work.bytes / units)
            seconds, lane, _ = price(processor, part, lowest)
            steps.append(predicted_step(work.op, work, lane, seconds))
    if len(lanes) > 1:  # The engines share one memory.
        lanes[memory := f"{processor.name} memory"] = 1
        moved = sum(work.bytes for work in works)
        steps.append(Step("compute", (), memory, moved / processor.memory_bandwidth))
    # All of a lane's units do the same work at the same time, so simulate one.
    return simulate(Program(steps, dict.fromkeys(lanes, 1)))


def _longest_first(schedule: Schedule) -> list[float]:
    """Each lane's time, so that where memory bounds several splits, the best balanced of them wins."""
    ends = {schedule.program.steps[slot.step].lane: slot.end for slot in schedule.slots}
    return sorted((float(f"{end:.9g}") for end in ends.values()), reverse=True)


def plan_attention(
    *,
    heads: int,
    dim: int,
    tokens: int,
    window: int,
    causal: bool = True,
    batch: int = 1,
    dtype: DType | None = None,
    machine: Machine | str | os.PathLike[str] | None = None,
    lowest_precision: DType | None = None,
) -> Report[HeadSplit]:
    """Predict every split of `heads` into window and linear heads, with its best share of outer products.

    Without `dtype`, it is the first of float32, bfloat16 and float16 that the machine has.
    """
    counts = {"heads": heads, "dim": dim, "tokens": tokens, "window": window, "batch": batch}
    for name, value in counts.items():
        check_count(name, value, 1, 1024 if name == "heads" else 2**31)
    check_lowest(lowest_precision)
    machine = load_machine(machine)
    processor, shape, notes = place_heads(machine, dim, tokens, causal, dtype, lowest_precision)
    if (needed := shape.linear(heads * batch).bytes) > processor.memory_bytes:
        notes.append(f"inputs and output take {needed / 1e9:,.1f} GB, more than {processor.name} holds")
    try:
        price(processor, shape.outer_products(1), lowest_precision)
        shares = _SHARES if causal else [0.0]
    except CannotRun:
        shares = [0.0]

    def best(window_heads: int) -> tuple[HeadSplit, Schedule]:
        linear, windows = (heads - window_heads) * batch, shape.window(window_heads * batch, int(window))
        schedules = {}
        for share in shares:
            works = [windows, shape.linear(linear, share), shape.outer_products(linear * share)]
            schedules[share] = schedule_of(processor, works, lowest_precision)
        share, schedule = min(schedules.items(), key=lambda pair: _longest_first(pair[1]))
        split = HeadSplit(window_heads, heads - window_heads, share, schedule.seconds, schedule.bound())
        return split, schedule

    results = [best(window_heads) for window_heads in range(heads + 1)]
    chosen, schedule = min(results, key=lambda pair: _longest_first(pair[1]))
    if processor.shared_cores:
        notes.append(
            f"the engines of {processor.name} share its cores, so their times add and nothing balances: "
            "the cheaper kind of head wins outright"
        )
    work = (
        f"{'causal' if causal else 'non-causal'} attention on {processor.name}, batch {batch}, "
        f"{heads} heads of {dim}, {tokens} tokens, window {window}, {shape.dtype}"
    )
    return Report(work, machine, [split for split, _ in results], chosen, notes, schedule)


def place_heads(
    machine: Machine, dim: int, tokens: int, causal: bool, dtype: DType | None, lowest: DType | None
) -> tuple[Processor, HeadShape, list[str]]:
    """The first processor, accelerators first, that can run both kinds of head."""
    shapes = [HeadShape(int(dim), int(tokens), causal, option) for option in dtypes_to_try(dtype)]
    notes = []
    for processor in machine.processors:
        reasons = []
        for shape in shapes:
            works = shape.window(1, 1), shape.linear(1)
            try:
                used = {price(processor, work, lowest).precision for work in works}
            except CannotRun as reason:
                reasons.append(str(reason))
                continue
            notes += [f"{processor.name} computes in {lower}, as allowed" for lower in used - {shape.dtype}]
            return as_used(processor) if isinstance(processor, Host) else processor, shape, notes
        notes.append(reasons[0])
    raise CannotRun(f"{machine.name} cannot run this attention: {'; '.join(notes)}")
