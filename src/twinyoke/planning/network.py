"""Predict the scaling on a cluster, modelled as copies of a machine's host, each behind a network link."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from .cost import ITEM_BYTES, transfer_seconds
from .graph import Graph, Span
from .head_split import place_heads, plan_attention, schedule_of
from .linalg.plan import MAX_REFINEMENT, check_dtype
from .linalg.tilings import Factorization, Workers, cut
from .lowering import lower
from .machine import Accelerator, DType, Link, Machine
from .placement import Places
from .profiles import as_used, host_of, load_machine
from .program import Program, Step, in_turn
from .report import Report, check_count
from .simulator import Schedule, simulate

MAX_NODES = 64
ASSUMED_NETWORK = Link(bandwidth=1.25e9, latency=1e-4)
_SCHEDULING = 2e-4
"""The seconds that a cluster's scheduler is assumed to spend on a task or a transfer."""
_SMALLEST, _LARGEST = 256, 2048
"""Limits on a tile's side: smaller ones do not repay their scheduling, and larger ones run no faster."""
_MOST_TILES = 128
"""The most tiles along a side. More would take minutes to schedule."""


class Cluster(NamedTuple):
    threads: int
    room: float = math.inf
    """The bytes that one task may read: a small share of a thread's memory, since the rest holds results."""

    def tile_side(self, size: int, dtype: DType) -> int:
        """A side that gives each thread several tiles in most rounds, and lets a task hold eight."""
        wanted = size / min(MAX_REFINEMENT, 6 * math.sqrt(self.threads))
        side = min(wanted, _LARGEST, math.sqrt(self.room / 8 / ITEM_BYTES[dtype]))
        return max(1, min(size, math.ceil(max(side, _SMALLEST, size / _MOST_TILES))))

    def tiles(self, size: int, dtype: DType) -> list[Span]:
        return cut((0, size), -(-size // self.tile_side(size, dtype)))


@dataclass(frozen=True)
class Scale:
    nodes: int
    seconds: float
    speedup: float
    bytes_moved: int
    bound: str


def scale_cholesky(
    n: int,
    nodes: int,
    network: Link | None,
    dtype: DType,
    machine: Machine | str | None,
    refinement: int | None,
) -> Report[Scale]:
    """Predict Cholesky with tiles spread block-cyclically over nodes. Each is sent there and fetched back."""
    check_count("n", n, 1, 10**8)
    check_dtype(dtype)
    machine = load_machine(machine)
    link, notes = _network(machine, network, nodes)
    host, problem = as_used(host_of(machine)), Factorization(int(n), dtype)
    fields = host.model_dump(exclude={"startup", "dispatch"})
    node = Accelerator.model_validate(fields | {"memory_bytes": 1e30, "link": link})  # It can spill to disk.
    switch, schedules = host.model_copy(update={"startup": 0.0, "dispatch": _SCHEDULING}), {}
    for count in _counts(nodes):
        if (needed := n * (n + 1) // 2 * ITEM_BYTES[dtype]) > count * host.memory_bytes:
            notes.append(f"on {count} of the nodes, the factor's {needed / 1e9:,.0f} GB would spill to disk")
        parts = refinement or min(MAX_REFINEMENT, len(Cluster(count * host.units).tiles(n, dtype)))
        tiles = {span: number for number, span in enumerate(cut((0, n), parts))}
        tasks = [task for task in problem.graph("overlap", parts, Workers(1, 1)).tasks if task.op != "copy"]
        rows = next(divisor for divisor in range(math.isqrt(count), 0, -1) if not count % divisor)
        cells = [(tiles[task.changes.rows], tiles[task.changes.columns]) for task in tasks]
        owners = [i % rows + rows * (j % (count // rows)) for i, j in cells]
        all_nodes = [node.model_copy(update={"name": f"node {number + 1}"}) for number in range(count)]
        schedules[count] = simulate(lower(Graph([tasks], True), owners, Places(switch, all_nodes)))
    if machine.accelerators:
        notes.append("each node is the machine's host alone: its accelerators are not counted")
    return _report(str(problem), machine, schedules, notes)


def scale_attention(nodes: int, network: Link | None, full_heads: int, **work: Any) -> Report[Scale]:
    """With the heads of `plan_attention(**work)`, and full ones. Each node has an equal shard of tokens."""
    check_count("full heads", full_heads, 0, 1024)
    split = plan_attention(**work)
    machine, window, lowest = split.machine, work["window"], work["lowest_precision"]
    link, notes = _network(machine, network, nodes)
    sizes = work["dim"], work["tokens"], work["causal"], work["dtype"]
    processor, shape, _ = place_heads(machine, *sizes, lowest)
    head_counts = split.chosen.window_heads, split.chosen.linear_heads, full_heads
    windows, linears, fulls = (work["batch"] * count for count in head_counts)
    state_bytes = shape.dim * (shape.dim + 2) * 4
    kv_bytes, schedules = 2 * shape.dim * ITEM_BYTES[shape.dtype], {}
    for count in (count for count in _counts(nodes) if count <= shape.tokens):
        shard_tokens = -(-shape.tokens // count)
        # The last node is the busiest: it has an even share of window heads, but a full head's longest rows.
        works = [shape.window(windows / count, window), shape.linear(linears / count)]
        share = (2 * count - 1) / count**2 if shape.causal else 1 / count
        works.append(shape.window(fulls * share, 2 * shape.tokens))
        halo, state = windows * min(window - 1, shape.tokens - shard_tokens) * kv_bytes, linears * state_bytes
        ring, others = fulls * (count - 1) * shard_tokens * kv_bytes, count - 1
        # The last node waits for its halo, for a state to pass every node, and for all other keys.
        awaited = (halo, 2 * -(-window // shard_tokens)), (others * state, others), (ring, 8 * others)
        times = [transfer_seconds(link, size, messages) for size, messages in awaited if size]
        steps = [Step("upload", (), "network", seconds) for seconds in times]
        waiting = Program([*steps, Step("join", tuple(range(len(steps))))], {"network": 1})
        program = in_turn([waiting, schedule_of(processor, works, lowest).program])
        directions = 1 if shape.causal else 2
        moved = others * (halo + directions * state) + count * ring * directions // 2
        schedules[count] = simulate(Program(program.steps, program.lanes, bytes_moved=moved))
    heads = f"{windows} window, {linears} linear and {fulls} full heads of {shape.dim}"
    return _report(f"attention, {heads}, {shape.tokens} tokens, {shape.dtype}", machine, schedules, notes)


def _counts(nodes: int) -> list[int]:
    return sorted({nodes, *(2**power for power in range(int(nodes).bit_length()))})


def _network(machine: Machine, given: Link | None, nodes: int) -> tuple[Link, list[str]]:
    check_count("nodes", nodes, 1, MAX_NODES)
    link = given or machine.network or ASSUMED_NETWORK
    how = "is assumed to have" if link is ASSUMED_NETWORK else "has"
    return link, [f"each node's link {how} {link.bandwidth / 1e9:g} GB/s and {link.latency * 1e6:g} us"]


def _report(work: str, machine: Machine, schedules: dict[int, Schedule], notes: list[str]) -> Report[Scale]:
    scales = [
        Scale(count, run.seconds, schedules[1].seconds / run.seconds, run.program.bytes_moved, run.bound())
        for count, run in schedules.items()
    ]
    best = min(scales, key=lambda scale: scale.seconds)
    return Report(work, machine, scales, best, notes, schedules[best.nodes])
