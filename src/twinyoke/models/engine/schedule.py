"""Turn stages into jobs for a chunk of one size.

The rows whose results are wanted come first. Once the last layer's keys and values are written, the other
rows are needed no more, so the stages that follow leave them out.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinyoke.kernels.cpu.matmul.panels import Stack
from twinyoke.kernels.cpu.step.driver import JobList, OutputOffset

from .graph import Attention, Node, Recurrence
from .jobs import Extent, JobMaker, Workspace, allocate
from .pages import CacheLayout
from .products import Weights
from .stages import OUTPUT, Buffer, KernelStage, Stage

Observer = Callable[[Node, NDArray[np.float32]], None]
"""Receives the result of each product and attention, as [rows, size], before it is overwritten."""


class ChunkSize(NamedTuple):
    whole: Extent
    wanted: Extent
    threads: int


class Schedule:
    def __init__(
        self, stages: list[Stage], size: ChunkSize, weights: Weights, cache: CacheLayout,
        inputs: Mapping[str, NDArray[Any]], workspace: Workspace,
    ) -> None:  # fmt: skip
        self._threads, self._cache = size.threads, cache
        cut = _first_for_wanted_rows(stages)
        self._stages = [(stage, size.whole) for stage in stages[:cut]]
        self._stages += [(stage, size.wanted) for stage in stages[cut:] if size.wanted.rows]
        self._offsets, total = allocate(
            self._stages, {x for stage in stages for x in stage.buffers if not x.name}
        )
        self.has_moved_workspace = workspace.reserve(total)
        self._memory = workspace.memory
        places: dict[Buffer | str, Stack] = {
            name: Stack(x.ctypes.data, 0, 0, x.strides[0]) for name, x in inputs.items()
        }
        places |= {
            x: Stack(self._memory.ctypes.data + at, 0, 0, 4 * x.words) for x, at in self._offsets.items()
        }
        (output,) = (buffer for buffer in stages[-1].buffers if buffer.name == OUTPUT)
        places[OUTPUT] = Stack(OutputOffset(0), 0, 0, 4 * output.words)
        self._maker = JobMaker(weights, cache, size.threads, places)
        self._jobs = [self._maker.jobs_of(stage, extent) for stage, extent in self._stages]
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


def _first_for_wanted_rows(stages: list[Stage]) -> int:
    """Every token must reach the cache: by the row program before an attention, or by a recurrence itself."""
    cut = 0
    for number, stage in enumerate(stages):
        node = stage.node if isinstance(stage, KernelStage) else None
        if isinstance(node, Recurrence) or (isinstance(node, Attention) and not node.lender):
            cut = number + isinstance(node, Recurrence)
    return cut
