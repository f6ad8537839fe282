"""One forward pass: what ran where and why, what crossed, and what supporting each rejected op would save."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from twinyoke.planning.machine import Accelerator
from twinyoke.planning.profiles import host_of, local_machine

from .costs import NodeCost, Read, op_seconds, pass_seconds
from .devices.device import Op
from .model import BATCH, Model
from .nodes import VIEWS, read_op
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
class Detour:
    """The device took the op, but had the host move its elements."""

    op: str
    count: int
    reason: str


@dataclass(frozen=True)
class Report:
    device: str
    emulated: bool
    simulated: bool
    tokens: int
    taken: list[Taken]
    rejected: list[Rejected]
    left_on_cpu: list[Taken]
    """The device could run them, but ggml's scheduler did not give them to it."""
    through_host: list[Detour]
    splits: int
    uploads: int
    downloads: int
    bytes_up: int
    bytes_down: int
    predicted_seconds: float
    predicted_with: str


class SeenNode(NamedTuple):
    op: Op
    reason: str | None
    is_offloaded: bool

    @property
    def key(self) -> tuple[str, str]:
        """As `Selection.nodes` names it."""
        return self.op.name, self.op.output.name


def observe(
    model: Model, tokens: Sequence[int], *, every: bool = False, passes: int = 2
) -> tuple[list[SeenNode], Counter[str], list[Detour]]:
    """The last pass's nodes, views included, transfers and detours. A first pass uploads the KV cache."""
    runner = model.runner
    assert runner
    nodes: list[tuple[int, Op, str | None]] = []

    def see(node: int) -> None:
        op = read_op(runner.ggml, node)
        nodes.append((node, op, None if op.name in VIEWS else runner.why_not(node)))

    def transfers() -> Counter[str]:
        return runner.device._transfers() + (runner.memory.moved if runner.memory else Counter())

    ran: set[int] = set()
    runner.ran = ran
    with model.context(len(tokens), on_node=see) as context:
        for _ in range(passes):
            context.clear()
            nodes.clear()
            ran.clear()
            moved, detoured = transfers(), runner.device._detours()
            context.feed(tokens, every=every)
    runner.ran = None
    detours = [Detour(op, count, why) for (op, why), count in (runner.device._detours() - detoured).items()]
    return [SeenNode(op, reason, node in ran) for node, op, reason in nodes], transfers() - moved, detours


def report(model: Model, tokens: int) -> Report:
    runner = model.runner
    assert runner
    if not 1 <= tokens <= BATCH:
        raise ValueError(f"a forward pass takes 1 to {BATCH} tokens, not {tokens}")
    seen, moved, detours = observe(model, [index % model.vocabulary_size for index in range(tokens)])
    profile = runner.device._profile() if runner.memory else None
    costs, computed = _costs(runner, profile, seen), [node for node in seen if node.op.name not in VIEWS]
    offloaded = {index for index, node in enumerate(computed) if node.is_offloaded}
    link = profile.link if profile else None
    seconds = pass_seconds(costs, offloaded, link)

    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, node in enumerate(computed):
        if not node.is_offloaded and node.reason:
            groups[node.op.name, node.reason].append(index)
    rejected = []
    for (op, reason), group in groups.items():
        saving = seconds - pass_seconds(costs, offloaded.union(group), link)
        rejected.append(Rejected(op, len(group), reason, computed[group[0]].op.output.name, saving))
    places = [node.is_offloaded for node in computed]
    return Report(
        runner.device.name,
        runner.device.emulated,
        runner.device.simulated,
        tokens,
        _counted([node for node in computed if node.is_offloaded]),
        sorted(rejected, key=lambda rejection: -rejection.predicted_saving),
        _counted([node for node in computed if not node.is_offloaded and not node.reason]),
        detours,
        1 + sum(a != b for a, b in itertools.pairwise(places)),
        moved["uploads"],
        moved["downloads"],
        moved["bytes_up"],
        moved["bytes_down"],
        seconds,
        f"the {local_machine().name} host, and {profile.name if profile else 'kernel rates measured here'}",
    )


def _counted(seen: list[SeenNode]) -> list[Taken]:
    return [Taken(op, count) for op, count in Counter(node.op.name for node in seen).most_common()]


def _costs(runner: Runner, profile: Accelerator | None, seen: list[SeenNode]) -> list[NodeCost]:
    """Tensors are followed by name: the scheduler has replaced those that cross by copies, "place#name#0"."""
    host = host_of(local_machine()).with_units(runner.threads)
    producers: dict[str, int] = {}
    costs: list[NodeCost] = []
    for op, _, _ in seen:
        inputs = {re.sub(r"^\w+#|#\d*$", "", tensor.name): tensor for tensor in op.inputs if tensor}
        if op.name in VIEWS:
            if op.output.root and op.output.root.name in producers:
                producers[op.output.name] = producers[op.output.root.name]
            continue
        if profile:
            times = op_seconds(host, op), op_seconds(profile, op)
        else:
            assert isinstance(runner, HostRunner)
            if op.name in runner.device.ops and not runner.device.refuses(op) and op.output.elements:
                times = runner.calibration.seconds(op, runner.threads)
            else:  # With no kernel to time, the best guess is that one would match ggml's.
                times = op_seconds(host, op), op_seconds(host, op)
        reads = [
            Read(producers[name], name, x.dense_bytes) for name, x in inputs.items() if name in producers
        ]
        producers[op.output.name] = producers[(op.output.root or op.output).name] = len(costs)
        costs.append(NodeCost(*times, tuple(reads)))
    return costs
