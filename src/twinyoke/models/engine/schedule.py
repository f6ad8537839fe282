"""Turn stages into jobs for a chunk of one size.

The rows whose results are wanted come first. Once the last layer's keys and values are written, the other
rows are needed no more, so the stages that follow leave them out.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.codegen.rows import Strided
from twinyoke.kernels.cpu.huge_pages import aligned_zeros
from twinyoke.kernels.cpu.matmul.panels import Stack
from twinyoke.kernels.cpu.step import decode, rows, spans
from twinyoke.kernels.cpu.step.driver import JobList, OutputOffset
from twinyoke.kernels.cpu.step.prefill import PagedPrefill
from twinyoke.kernels.cpu.threads import Job

from .graph import Attention, Node
from .lowering import OUTPUT, Buffer, KernelStage, RowStage, Stage, Weights
from .pages import CacheLayout

PREFILL_SPANS, DECODE_SPANS = "prefill spans", "decode spans"
"""The names of the inputs that list the `Span`s of each attention kernel."""
_MOST_ROWS_PER_TASK = 16

Observer = Callable[[Node, NDArray[np.float32]], None]
"""Receives the result of each product and attention, as [rows, size], before it is overwritten."""


class Extent(NamedTuple):
    rows: int
    prefill_spans: int = 0
    decode_spans: int = 0


class ChunkSize(NamedTuple):
    whole: Extent
    wanted: Extent
    threads: int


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


class Schedule:
    def __init__(
        self, stages: list[Stage], size: ChunkSize, weights: Weights, cache: CacheLayout,
        inputs: Mapping[str, NDArray[Any]], workspace: Workspace,
    ) -> None:  # fmt: skip
        self._threads, self._weights, self._cache = size.threads, weights, cache
        self._inputs = {name: Stack(x.ctypes.data, 0, 0, x.strides[0]) for name, x in inputs.items()}
        is_attention = [
            isinstance(stage, KernelStage) and isinstance(stage.node, Attention) for stage in stages
        ]
        cut = max((number for number, flag in enumerate(is_attention) if flag), default=0)
        self._stages = [(stage, size.whole) for stage in stages[:cut]]
        self._stages += [(stage, size.wanted) for stage in stages[cut:] if size.wanted.rows]
        self._offsets, total = _allocate(self._stages)
        self.has_moved_workspace = workspace.reserve(total)
        self._memory, self._spares = workspace.memory, dict[tuple[str, int], Any]()
        self._start = self._memory.ctypes.data
        self._jobs = [self._jobs_of(stage, extent) for stage, extent in self._stages]
        self._list = JobList([job for jobs in self._jobs for job in jobs], size.threads, cache.target)

    def run(self, output: NDArray[np.float32], observe: Observer | None = None) -> None:
        """`output` is contiguous, and starts with the wanted rows."""
        if observe is None:
            self._list.run(output.ctypes.data)
            return
        for (stage, extent), jobs in zip(self._stages, self._jobs, strict=True):
            JobList(jobs, self._threads, self._cache.target).run(output.ctypes.data)
            if isinstance(stage, KernelStage):
                floats = (
                    output.reshape(-1)
                    if stage.out.name
                    else self._memory[self._offsets[stage.out] :].view(np.float32)
                )
                results = floats[: extent.rows * stage.out.words].reshape(extent.rows, -1)
                observe(stage.node, results[:, : stage.node.size])

    def _spare(self, size: int, use: str = "") -> int:
        """The address of memory that starts as zeros, and is shared by all stages that ask alike."""
        if (use, size) not in self._spares:
            memory = aligned_zeros(size)
            self._spares[use, size] = memory, memory.ctypes.data
        return int(self._spares[use, size][1])

    def _stack(self, buffer: Buffer) -> Stack:
        if buffer.name == OUTPUT:
            return Stack(OutputOffset(0), 0, 0, 4 * buffer.words)
        return (
            self._inputs[buffer.name]
            if buffer.name
            else Stack(self._start + self._offsets[buffer], 0, 0, 4 * buffer.words)
        )

    def _jobs_of(self, stage: Stage, extent: Extent) -> list[Job]:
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
        if isinstance(stage.node, Attention):
            return self._attention(stage.node, x, out, extent)
        return self._weights[stage.node].jobs(x, extent.rows, out, self._threads, self._spare)

    def _attention(self, node: Attention, queries: Stack, out: Stack, extent: Extent) -> list[Job]:
        cache, jobs = self._cache, []
        layer = cache.layers[node.layer]
        result = Strided(out.address, 0, layer.head_size, out.row_stride // 4, 1, layer.head_size)
        arguments = spans.Arguments(
            self._inputs[PREFILL_SPANS].address, queries.address, queries.row_stride // 4, result,
            cache.first_heads[node.layer], cache.homes[node.layer].ctypes.data, len(cache.block_bytes),
            float(node.scale), float(node.softcap),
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
            arguments = arguments._replace(spans=self._inputs[DECODE_SPANS].address)
            kernel = jit.load(decode.PagedDecode(layer.shape), cache.target)
            jobs.append(Job(kernel, units * count, (arguments, shares)))
        return jobs


def _allocate(stages: list[tuple[Stage, Extent]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset in the workspace, and the total size. Memory is reused after its last stage."""
    last_use = {buffer: number for number, (stage, _) in enumerate(stages) for buffer in stage.buffers}
    offsets: dict[Buffer, int] = {}
    sizes: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    total = 0
    for number, (stage, extent) in enumerate(stages):
        buffers = [buffer for buffer in dict.fromkeys(stage.buffers) if not buffer.name]
        for buffer in (buffer for buffer in buffers if buffer not in offsets):
            sizes[buffer] = size = -(-4 * buffer.words * extent.rows // 64) * 64
            offsets[buffer], total = (free[size].pop(), total) if free[size] else (total, total + size)
        for buffer in (buffer for buffer in buffers if last_use[buffer] == number):
            free[sizes[buffer]].append(offsets[buffer])
    return offsets, total
