"""A captured base model, for whole sequences with no cache: an encoder, or a decoder that embeds.

The tokens of a batch lie one after another without their padding, and are cut into chunks. An encoder's query
needs the keys of later tokens, so the stages are cut into passes, each from one attention up to the next.
Every chunk takes one pass before any takes the next. What a later pass reads stays in the chunk's own block
of memory, and all else is in a workspace that stays in the CPU's cache.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from twinyoke.kernels.cpu.matmul.panels import Stack
from twinyoke.kernels.cpu.step.driver import JobList, OutputOffset
from twinyoke.kernels.cpu.step.pages import Token
from twinyoke.kernels.cpu.step.spans import Span

from .base import CHUNK, BaseEngine
from .graph import Attention, CannotCapture
from .jobs import PREFILL_SPANS, Extent, JobMaker, Workspace, allocate
from .lowering import lower
from .schedule import Observer
from .sequences import Group, PassLayout
from .stages import OUTPUT, TOKEN_PLACES, Buffer, KernelStage, Stage

_GROUP_TOKENS = 4 * CHUNK
"""Short sequences are taken about this many tokens at a time, so that their keys stay in the CPU's cache."""
_KEPT_PASSES = 1024


class Batch(NamedTuple):
    """Arrays are [sequence, token]."""

    inputs: Mapping[str, NDArray[np.int64]]
    mask: NDArray[np.bool_]
    bounds: NDArray[np.int64]
    """[sequence, 2]: the start and the stop of the tokens to compute. They include every real one."""
    biases: Callable[[torch.Tensor], torch.Tensor] | None = None
    """As a family's `distance_biases`."""


class Encoder(BaseEngine):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if (graph := self.graph).states:
            raise CannotCapture("it is a hybrid without an output layer")
        self.layout = PassLayout(self.layers, self.target)
        given = {node.whole(): name for name, node in graph.inputs.items()}
        stages = lower(graph.nodes, given, graph.result, self.weights, self.layout, self.target)
        cuts = [
            n for n, x in enumerate(stages) if isinstance(x, KernelStage) and isinstance(x.node, Attention)
        ]
        self.passes = [stages[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(stages)])]
        self._lay_out(stages)
        self._idle: list[_Runner] = []

    def _lay_out(self, stages: list[Stage]) -> None:
        uses = [{x for stage in part for x in stage.buffers if not x.name} for part in self.passes]
        carried = {x for x in set().union(*uses) if sum(x in used for used in uses) > 1}
        sized = [(stage, Extent(CHUNK)) for stage in stages]
        self.passing, self.passing_bytes = allocate(sized, set().union(*uses) - carried)
        offsets, self.block_bytes = allocate(sized, carried)
        self.in_block: dict[Buffer | str, tuple[int, int]] = {
            x: (at, 4 * x.words) for x, at in offsets.items()
        }
        """The offset, and the bytes of a row."""
        named = dict.fromkeys(self.graph.inputs, 4) | {OUTPUT: 4 * self.graph.result.size}
        for name, size in (
            named | {TOKEN_PLACES: 8 * len(Token._fields), PREFILL_SPANS: 8 * len(Span._fields)}
        ).items():
            self.in_block[name] = self.block_bytes, size
            self.block_bytes += CHUNK * size
        self.read_last: list[Buffer | str] = [*(uses[-1] & carried), *self.graph.inputs]

    def run(self, batch: Batch, only_first: bool = False, observe: Observer | None = None) -> torch.Tensor:
        """[sequence, token, hidden size], with zeros for the tokens that are not computed.

        With `only_first`, the last layer computes no token but the first of each sequence.
        """
        output = torch.zeros(*batch.mask.shape, self.graph.result.size, dtype=torch.float32, device="cpu")
        try:
            runner = self._idle.pop()
        except IndexError:
            runner = _Runner()
        first, tokens = 0, 0
        for number, (start, stop) in enumerate(batch.bounds.tolist(), 1):
            tokens += stop - start
            if tokens >= _GROUP_TOKENS or number - first == CHUNK or number == len(output):
                runner.run(self, batch, range(first, number), only_first, output.numpy(), observe)
                first, tokens = number, 0
        self._idle.append(runner)
        return output


class _Pass:
    """The jobs of one pass for a chunk of one size. Its "output" is the chunk's block."""

    def __init__(
        self, engine: Encoder, stages: list[Stage], extent: Extent, threads: int, maker: JobMaker
    ) -> None:
        self.jobs = [maker.jobs_of(stage, extent) for stage in stages]
        self.list = JobList([job for jobs in self.jobs for job in jobs], threads, engine.target)


class _Runner:
    """The memory and the jobs of one call at a time."""

    def __init__(self) -> None:
        self._workspace, self._blocks, self._pages = Workspace(), Workspace(), Workspace()
        self._makers: dict[int, JobMaker] = {}
        self._passes: dict[tuple[int, Extent, int], _Pass] = {}

    def _pass(self, engine: Encoder, number: int, extent: Extent) -> _Pass:
        threads = torch.get_num_threads()
        if len(self._passes) >= _KEPT_PASSES:
            self._passes, self._makers = {}, {}
        if threads not in self._makers:
            self._workspace.reserve(engine.passing_bytes)
            start = self._workspace.memory.ctypes.data
            places = {x: Stack(OutputOffset(at), 0, 0, size) for x, (at, size) in engine.in_block.items()}
            places |= {x: Stack(start + at, 0, 0, 4 * x.words) for x, at in engine.passing.items()}
            self._makers[threads] = JobMaker(engine.weights, engine.layout, threads, places)
        key = number, extent if number else Extent(extent.rows), threads
        if key not in self._passes:
            self._passes[key] = _Pass(engine, engine.passes[number], extent, threads, self._makers[threads])
        return self._passes[key]

    def run(
        self, engine: Encoder, batch: Batch, sequences: range, only_first: bool, output: NDArray[np.float32],
        observe: Observer | None,
    ) -> None:  # fmt: skip
        part = slice(sequences.start, sequences.stop)
        group = Group(engine.layout, batch.mask[part], batch.bounds[part], batch.biases, self._pages)
        chunks = -(-len(group.columns) // CHUNK)
        self._blocks.reserve((chunks + 1) * engine.block_bytes)
        blocks = self._blocks.memory[: (chunks + 1) * engine.block_bytes].reshape(chunks + 1, -1)

        def rows_of(key: Buffer | str, dtype: type = np.float32) -> NDArray[Any]:
            """[chunk, row, column]"""
            offset, size = engine.in_block[key]
            return blocks[:, offset : offset + CHUNK * size].view(dtype).reshape(chunks + 1, CHUNK, -1)

        rows, tokens = np.divmod(np.arange(len(group.columns)), CHUNK), (group.sequences, group.columns)
        for name, values in batch.inputs.items():
            rows_of(name)[rows] = values[part][tokens][:, None]
        rows_of(TOKEN_PLACES, np.int64)[rows] = group.token_places()
        extents = []
        for chunk, spans in enumerate([*group.spans(), *([group.first_spans()] if only_first else [])]):
            rows_of(PREFILL_SPANS, np.int64)[chunk, : len(spans)] = spans
            extents.append(Extent(sum(span.count for span in spans), len(spans)))

        run = functools.partial(self._run_pass, engine, observe)
        for number in range(len(engine.passes) - only_first):
            for block, extent in zip(blocks[:chunks], extents, strict=False):
                run(number, extent, block)
        if only_first:
            for key in engine.read_last:
                rows_of(key)[chunks, : len(sequences)] = rows_of(key)[np.divmod(group.first_rows, CHUNK)]
            run(len(engine.passes) - 1, extents[-1], blocks[-1])
            output[part, 0] = rows_of(OUTPUT)[chunks, : len(sequences)]
        else:
            output[part][tokens] = rows_of(OUTPUT)[rows]

    def _run_pass(
        self, engine: Encoder, observe: Observer | None, number: int, extent: Extent, block: NDArray[np.uint8]
    ) -> None:
        made = self._pass(engine, number, extent)
        if observe is None:
            made.list.run(block.ctypes.data)
            return
        for stage, jobs in zip(engine.passes[number], made.jobs, strict=True):
            JobList(jobs, torch.get_num_threads(), engine.target).run(block.ctypes.data)
            if isinstance(stage, KernelStage):
                found = engine.in_block.get(stage.out.name or stage.out)
                memory = block[found[0] :] if found else self._workspace.memory[engine.passing[stage.out] :]
                results = (
                    memory[: 4 * extent.rows * stage.out.words].view(np.float32).reshape(extent.rows, -1)
                )
                observe(stage.node, results[:, : stage.node.size])
