"""Jobs for the linear heads of one kind.

A head is cut into segments, to occupy every multiprocessor. One launch makes the state of each segment by
itself. In the next, each segment starts from the sum of the states before it, and gives its results.
"""

from functools import partial

import torch
from torch import Tensor

from twinyoke.headplan.kinds.linear import input_scales
from twinyoke.kernels.gpu.attention import linear
from twinyoke.kernels.gpu.attention.linear import Results
from twinyoke.kernels.gpu.attention.softmax_backward import GradOutput
from twinyoke.kernels.gpu.attention.tiles import DECODE_QUERIES, LinearKernel, linear_tile
from twinyoke.kernels.gpu.language import ceil_div, launch, strided
from twinyoke.kernels.gpu.streams import Job
from twinyoke.kernels.gpu.target import multiprocessors

from ..problem import Problem
from .tables import LinearHeads, split_directions

_PROGRAMS_PER_MULTIPROCESSOR = 4
_MIN_SPAN = 256
_MAX_SEGMENTS = 64
"""Each segment sums the states before it, which takes time quadratic in their number."""
_KEEP_NONE = _MAX_SEGMENTS
_REGISTERS = 255
"""All that a thread can have. Left to choose, the assembler takes as few as 32 once it has to spill."""


class LinearLaunches:
    def __init__(self, problem: Problem, heads: LinearHeads) -> None:
        self.problem, self.heads = problem, heads
        q, k, v, kind = problem.q, problem.k, problem.v, heads.kind
        self.batches, self.head_count, self.queries, self.dim = q.shape
        self.keys, self.value_dim = v.shape[2:]
        self.features = kind.feature_count(self.dim)
        self.paired = self.queries if problem.causal else 0
        """Places at which both a query and a key stand. All the other keys come before all queries."""
        directions = None
        if kind.feature_map == "favor":
            directions = strided(split_directions(self.features, self.dim, kind.seed, q.dtype, q.device))
        self.given = linear.Operands(
            strided(q), strided(k), strided(v), problem.key_mask, directions, *input_scales(problem.scale)
        )
        wanted = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(q.device)
        self.most_segments = max(1, min(wanted // (len(heads.sharing) * self.batches), _MAX_SEGMENTS))

    def forward(self, lse: Tensor) -> Job:
        """Also replaces this kind's entry in the problem's states, if it has any."""
        stored, kind = self.problem.states, self.heads.kind
        start = final = None
        if stored is not None:
            start = stored.get(kind)
            final = stored[kind] = self._new_states(1, len(self.heads.keepers))[0]
        return self._sweeps(Results(strided(self.problem.out), None, lse), GradOutput(), False, start, final)

    def backward(self, grad_output: GradOutput, dq: Tensor, dk: Tensor, dv: Tensor) -> list[Job]:
        return [
            self._sweeps(Results(strided(dv), strided(dk), None), grad_output, True),
            self._sweeps(Results(None, strided(dq), None), grad_output, False),
        ]

    def _new_states(self, slots: int, states: int) -> Tensor:
        shape = (slots, self.batches, states, self.value_dim + 2, self.features)
        return self.problem.q.new_empty(shape, dtype=torch.float32)

    def _cut(self, length: int) -> tuple[int, int]:
        """(span, segments)"""
        span = ceil_div(max(ceil_div(length, self.most_segments), _MIN_SPAN), 64) * 64
        return span, ceil_div(length, span)

    def _sweeps(
        self, results: Results, grad_output: GradOutput, reverse: bool,
        start: Tensor | None = None, final: Tensor | None = None,
    ) -> Job:  # fmt: skip
        """In the sweep's order there come sources alone, then both together, then readers alone."""
        heads, paired = self.heads, self.paired
        readers, sources = (heads.apart, heads.apart) if reverse else (heads.sharing, heads.keepers)
        leading, trailing = self.keys - paired, self.queries - paired
        if reverse:
            leading, trailing = trailing, leading
        (span, segments), (lead_span, lead_segments) = self._cut(paired), self._cut(leading)
        paired_slots = segments if trailing else segments - 1
        before = (start is not None) + lead_segments
        if start is not None and before + paired_slots == 1:
            slots = start.contiguous()[None]
        else:
            slots = self._new_states(max(1, before + paired_slots), len(sources))
            if start is not None:
                slots[0] = start
        job: Job = []

        def sweep(
            first_source: int | None, first_reader: int | None, length: int, span: int,
            merged: tuple[int, int] = (0, 0), kept: tuple[Tensor, int] = (slots, _KEEP_NONE),
        ) -> None:  # fmt: skip
            if length == 0:
                return
            reads = first_reader is not None
            members = readers if reads else sources
            name: LinearKernel = (
                "backward" if grad_output.g else "decode" if length <= DECODE_QUERIES else "forward"
            )
            tile = linear_tile(name, self.problem.q.dtype, self.dim, self.value_dim, self.features)
            arguments = (
                self.given, grad_output if reads or reverse else GradOutput(),
                results if reads else Results(), members,
                slots, *merged, *kept, len(sources), first_source or 0, first_reader or 0, length, span,
                self.batches, self.head_count, self.queries, self.keys, self.features,
                first_source is not None, reverse,
            )  # fmt: skip
            programs = len(members) * self.batches * ceil_div(length, span)
            job.append(partial(launch, linear.sweep, programs, tile, *arguments, maxnreg=_REGISTERS))

        sweep(0, None, leading, lead_span, kept=(slots[before - lead_segments :], 0))
        sweep(leading, None, min(paired, paired_slots * span), span, kept=(slots[before:], 0))
        last = (slots, _KEEP_NONE) if final is None else (final, segments - 1)
        sweep(leading, 0, paired, span, (before, 1), last)
        sweep(None, paired, trailing, self._cut(trailing)[0], (before + paired_slots, 0))
        return job
