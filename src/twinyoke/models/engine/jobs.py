"""The kernels' jobs for a stage, given where its buffers lie."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, cast

from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.codegen.rows import Strided
from twinyoke.kernels.cpu.huge_pages import aligned_zeros
from twinyoke.kernels.cpu.matmul.panels import Stack
from twinyoke.kernels.cpu.step import decode, rows, spans, streams
from twinyoke.kernels.cpu.step.prefill import PagedPrefill
from twinyoke.kernels.cpu.threads import Job

from .graph import Attention, ExpertProduct, Product, Recurrence
from .pages import CacheLayout
from .products import FloatExperts, Weights, expert_job
from .stages import Buffer, RowStage, Stage
from .states import offset_of

PREFILL_SPANS, DECODE_SPANS, STREAMS = "prefill spans", "decode spans", "streams"
"""The names of the inputs that list the `Span`s of each attention kernel, and the `Stream`s."""
_MOST_ROWS_PER_TASK = 16


class Extent(NamedTuple):
    rows: int
    prefill_spans: int = 0
    decode_spans: int = 0
    streams: int = 0


class Workspace:
    """Memory that the schedules of one thread share. It grows to the largest of them."""

    def __init__(self) -> None:
        self.memory = aligned_zeros(0)

    def reserve(self, size: int) -> bool:
        """Whether it has moved."""
        if size <= self.memory.size:
            return False
        self.memory = aligned_zeros(size)
        return True


class JobMaker:
    """It owns memory that its jobs use."""

    def __init__(
        self, weights: Weights, cache: CacheLayout, threads: int, places: Mapping[Buffer | str, Stack]
    ) -> None:
        """`places` has each input and the output by its name."""
        self._weights, self._cache, self._threads, self._places = weights, cache, threads, places
        self._spares: dict[tuple[str, int], Any] = {}

    def _spare(self, size: int, use: str = "") -> int:
        """The address of memory that starts as zeros, and is shared by all stages that ask alike."""
        if (use, size) not in self._spares:
            memory = aligned_zeros(size)
            self._spares[use, size] = memory, memory.ctypes.data
        return int(self._spares[use, size][1])

    def _table(self, name: str) -> int:
        return cast(int, self._places[name].address)

    def _stack(self, buffer: Buffer) -> Stack:
        return self._places[buffer.name or buffer]

    def jobs_of(self, stage: Stage, extent: Extent) -> list[Job]:
        if isinstance(stage, RowStage):
            per_task = max(1, min(_MOST_ROWS_PER_TASK, extent.rows // (4 * self._threads)))
            slots = [
                rows.Slot(*self._stack(slot)[::3]) if isinstance(slot, Buffer) else rows.Slot(slot.address, 0)
                for slot in stage.slots
            ]
            return [
                Job(
                    stage.kernel, -(-extent.rows // per_task), (rows.Arguments(extent.rows, per_task), *slots)
                )
            ]
        x, out = self._stack(stage.x), self._stack(stage.out)
        if isinstance(node := stage.node, Attention):
            return self._attention(node, x, out, extent)
        if isinstance(node, Recurrence):
            return [self._recurrence(node, x, out, extent)]
        assert isinstance(node, Product)
        weights, threads = self._weights[node], self._threads
        if isinstance(node, ExpertProduct) and stage.choices:
            choices = self._stack(stage.choices)
            return [expert_job(node, weights, x, choices, extent.rows, out, threads, self._cache.target)]
        assert not isinstance(weights, FloatExperts)
        return weights.jobs(x, extent.rows, out, threads, self._spare)

    def _recurrence(self, node: Recurrence, x: Stack, out: Stack, extent: Extent) -> Job:
        offset, source = offset_of(self._cache.states, node.shape), node.shape.kernel
        operands = x.address, x.row_stride // 4, out.address, out.row_stride // 4
        arguments = streams.Arguments(self._table(STREAMS), *operands, offset), _address_of(node.weight)
        return Job(jit.load(source, self._cache.target), extent.streams * source.tasks_per_stream, arguments)

    def _attention(self, node: Attention, queries: Stack, out: Stack, extent: Extent) -> list[Job]:
        cache, jobs = self._cache, []
        layer = cache.layers[node.layer]
        result = Strided(out.address, 0, layer.head_size, out.row_stride // 4, 1, layer.head_size)
        arguments = spans.Arguments(
            self._table(PREFILL_SPANS), queries.address, queries.row_stride // 4, result,
            cache.first_heads[node.layer], cache.homes[node.layer].ctypes.data, len(cache.block_bytes),
            float(node.scale), float(node.softcap), _address_of(node.sink_logits),
        )  # fmt: skip
        if extent.prefill_spans:
            source = PagedPrefill(layer.shape)
            kernel = jit.load(source, source.tiling(cache.target))
            jobs.append(Job(kernel, extent.prefill_spans * layer.shape.heads, arguments))
        if units := extent.decode_spans * layer.shape.kv_heads:
            # With few heads each is cut into equal shares, which keeps the threads level whatever the
            # windows.
            count = self._threads if units < 8 * self._threads else 1
            floats = units * count * decode.partial_floats(layer.shape)
            shares = decode.Shares(count, self._spare(4 * floats), self._spare(8 * units, "counters"))
            arguments = arguments._replace(spans=self._table(DECODE_SPANS))
            kernel = jit.load(decode.PagedDecode(layer.shape), cache.target)
            jobs.append(Job(kernel, units * count, (arguments, shares)))
        return jobs


def _address_of(tensor: Any) -> int:
    return 0 if tensor is None else int(tensor.data_ptr())


def allocate(stages: list[tuple[Stage, Extent]], wanted: Collection[Buffer]) -> tuple[dict[Buffer, int], int]:
    """An offset for each `wanted` buffer, and the total size. Memory is reused after its last stage."""
    last_use = {buffer: number for number, (stage, _) in enumerate(stages) for buffer in stage.buffers}
    offsets: dict[Buffer, int] = {}
    sizes: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    total = 0
    for number, (stage, extent) in enumerate(stages):
        buffers = [buffer for buffer in dict.fromkeys(stage.buffers) if buffer in wanted]
        for buffer in (buffer for buffer in buffers if buffer not in offsets):
            sizes[buffer] = size = -(-4 * buffer.words * extent.rows // 64) * 64
            offsets[buffer], total = (free[size].pop(), total) if free[size] else (total, total + size)
        for buffer in (buffer for buffer in buffers if last_use[buffer] == number):
            free[sizes[buffer]].append(offsets[buffer])
    return offsets, total
