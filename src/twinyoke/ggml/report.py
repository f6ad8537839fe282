"""One forward pass: what ran where and why, what crossed, and what supporting each rejected op would save."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from twinyoke.planning.profiles import host_of, local_machine

from .calibration import operations_of, tokens_of
from .devices.device import Op
from .model import BATCH, Model
from .nodes import VIEWS, read_op
from .offload import Read, Step, op_seconds, pass_seconds
from .runners import HostRunner, Runner


@dataclass(frozen=True)
class Taken:
    op: str
    count: int


@dataclass(frozen=True)
class Rejected:
    op: str
    count: int
    reason: str
    first_tensor: str
    predicted_saving: float
    """In seconds, were these to run on the device as well."""


@dataclass(frozen=True)
class Report:
    device: str
    emulated: bool
    tokens: int
    taken: list[Taken]
    rejected: list[Rejected]
    left_on_cpu: list[Taken]
    """The device has nothing against them."""
    splits: int
    uploads: int
    downloads: int
    bytes_up: int
    bytes_down: int
    predicted_seconds: float
    predicted_with: str


class Seen(NamedTuple):
    op: Op
    reason: str | None
    is_offloaded: bool


def observe(
    model: Model, tokens: Sequence[int], *, every: bool = False, passes: int = 2
) -> tuple[list[Seen], Counter[str]]:
    """The nodes of the last pass, views included, and its transfers. The first puts the cache in place."""
    runner = model.runner
    assert runner
    nodes: list[tuple[int, Op, str | None]] = []

    def see(node: int) -> None:
        op = read_op(runner.ggml, node)
        nodes.append((node, op, None if op.name in VIEWS else runner.why_not(node)))

    ran: set[int] = set()
    runner.ran = ran
    with model.context(len(tokens), on_node=see) as context:
        for _ in range(passes):
            context.clear()
            nodes.clear()
            ran.clear()
            before = Counter(runner.memory.moved if runner.memory else ())
            context.feed(tokens, every=every)
    runner.ran = None
    moved = runner.memory.moved - before if runner.memory else before
    return [Seen(op, reason, node in ran) for node, op, reason in nodes], moved


def report(model: Model, tokens: int) -> Report:
    runner = model.runner
    assert runner
    if not 1 <= tokens <= BATCH:
        raise ValueError(f"a forward pass takes 1 to {BATCH} tokens, not {tokens}")
    seen, moved = observe(model, [index % model.words for index in range(tokens)])
    steps, computed = _steps(runner, seen), [own for own in seen if own.op.name not in VIEWS]
    offloaded = {index for index, own in enumerate(computed) if own.is_offloaded}
    profile = runner.device._profile() if runner.memory else None
    link = profile.link if profile else None
    seconds = pass_seconds(steps, offloaded, link)

    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, own in enumerate(computed):
        if not own.is_offloaded and own.reason:
            groups[own.op.name, own.reason].append(index)
    rejected = [
        Rejected(
            op,
            len(group),
            reason,
            computed[group[0]].op.output.name,
            seconds - pass_seconds(steps, offloaded.union(group), link),
        )
        for (op, reason), group in groups.items()
    ]
    places = [own.is_offloaded for own in computed]
    return Report(
        runner.device.name,
        runner.device.emulated,
        tokens,
        _counted([own for own in computed if own.is_offloaded]),
        sorted(rejected, key=lambda own: -own.predicted_saving),
        _counted([own for own in computed if not own.is_offloaded and not own.reason]),
        1 + sum(a != b for a, b in itertools.pairwise(places)),
        moved["uploads"],
        moved["downloads"],
        moved["bytes_up"],
        moved["bytes_down"],
        seconds,
        f"the {local_machine().name} host, and {profile.name if profile else 'kernel rates measured here'}",
    )


def _counted(seen: list[Seen]) -> list[Taken]:
    return [Taken(*own) for own in Counter(own.op.name for own in seen).most_common()]


def _steps(runner: Runner, seen: list[Seen]) -> list[Step]:
    """Tensors are followed by name: the scheduler has replaced those that cross by copies, "place#name#0"."""
    host = host_of(local_machine()).with_units(runner.threads)
    profile = runner.device._profile() if runner.memory else None
    producers: dict[str, int] = {}
    steps: list[Step] = []
    for op, _, _ in seen:
        inputs = {re.sub(r"^\w+#|#\d*$", "", own.name): own for own in op.inputs if own}
        if op.name in VIEWS:
            if op.output.root and op.output.root.name in producers:
                producers[op.output.name] = producers[op.output.root.name]
            continue
        # Ops that pick rows touch no more than their smallest large operand.
        sizes = [own.dense_bytes for own in (*inputs.values(), op.output)]
        size = 2 * min(sizes[0], sizes[-1]) if op.name in ("GET_ROWS", "SET_ROWS") else sum(sizes)
        work = operations_of(op), max(1, tokens_of(op)), size
        if profile:
            times = op_seconds(host, *work), op_seconds(profile, *work)
        else:
            assert isinstance(runner, HostRunner)
            has_kernel = op.name in runner.device.ops and not runner.device.refuses(op) and op.output.elements
            # With no kernel to time, the best guess is that one would match ggml's.
            times = runner.race.seconds(op, runner.threads) if has_kernel else (op_seconds(host, *work),) * 2
        reads = [
            Read(producers[name], name, own.dense_bytes) for name, own in inputs.items() if name in producers
        ]
        producers[op.output.name] = producers[(op.output.root or op.output).name] = len(steps)
        steps.append(Step(*times, tuple(reads)))
    return steps
