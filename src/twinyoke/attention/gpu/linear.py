"""Jobs for the linear heads of one kind.

A head is cut into segments, to occupy every multiprocessor. One launch makes the state of each segment by
itself. In the next, each segment starts from the sum of the states before it, and gives its results.
"""

from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from twinyoke.headplan.kinds import Linear
from twinyoke.headplan.kinds.linear import input_scales
from twinyoke.kernels.gpu.attention import linear
from twinyoke.kernels.gpu.attention.linear import Results
from twinyoke.kernels.gpu.attention.softmax_backward import GradOutput
from twinyoke.kernels.gpu.attention.tiles import DECODE_QUERIES, LinearKernel, linear_tile
from twinyoke.kernels.gpu.language import ceil_div, strided
from twinyoke.kernels.gpu.prepared import Launch, Values
from twinyoke.kernels.gpu.streams import Job
from twinyoke.kernels.gpu.target import multiprocessors

from .geometry import Geometry
from .tables import LinearHeads, split_directions

_PROGRAMS_PER_MULTIPROCESSOR = 4
_MIN_SPAN = 256
_MAX_SEGMENTS = 64
"""Each segment sums the states before it, which takes time quadratic in their number."""
_REGISTERS = 255
"""All that a thread can have. Left to choose, the assembler takes as few as 32 once it has to spill."""


class _Sweeps(NamedTuple):
    """Launches, and the extents of the "slots" through which they pass states."""

    launches: list[Launch]
    slots: int
    states: int


class LinearLaunches:
    def __init__(self, geometry: Geometry, heads: LinearHeads) -> None:
        self.geometry, self.heads, kind = geometry, heads, heads.kind
        self.features = kind.feature_count(geometry.dim)
        directions = None
        if kind.feature_map == "favor":
            place = geometry.dtype, geometry.device
            directions = strided(split_directions(self.features, geometry.dim, kind.seed, *place))
        q, k, v = map(geometry.strided, "qkv")
        self.given = linear.Operands(q, k, v, geometry.mask, directions, *input_scales(geometry.scale))
        wanted = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(geometry.device)
        self.most_segments = max(1, min(wanted // (len(heads.sharing) * geometry.batches), _MAX_SEGMENTS))
        self._forward: dict[tuple[bool, bool], _Sweeps] = {}

    def forward(self, values: Values, stored: dict[Linear, Tensor] | None) -> Job:
        """Starts from this kind's entry in `stored`, if it has one, and replaces it."""
        start = None if stored is None else stored.get(self.heads.kind)
        case = starts, keeps = start is not None, stored is not None
        if case not in self._forward:
            results = Results(self.geometry.strided("out"), None, "lse")
            self._forward[case] = self._sweeps(results, GradOutput(), False, starts, keeps)
        if stored is not None:
            final = stored[self.heads.kind] = self._new_states(values, states=len(self.heads.keepers))
            values = {**values, "final": final}
        return self._job(self._forward[case], values, start)

    def backward(self, values: Values) -> list[Job]:
        return [self._job(sweeps, values) for sweeps in self._backward]

    @cached_property
    def _backward(self) -> list[_Sweeps]:
        g, dq, dk, dv = map(self.geometry.strided, ("g", "dq", "dk", "dv"))
        grad_output = GradOutput(g, "lse", "dots")
        return [
            self._sweeps(Results(dv, dk, None), grad_output, True),
            self._sweeps(Results(None, dq, None), grad_output, False),
        ]

    def _new_states(self, values: Values, *slots: int, states: int) -> Tensor:
        lse: Tensor = values["lse"]
        shape = (*slots, self.geometry.batches, states, self.geometry.value_dim + 2, self.features)
        return lse.new_empty(shape, dtype=torch.float32)

    def _job(self, sweeps: _Sweeps, values: Values, start: Tensor | None = None) -> Job:
        if start is not None and sweeps.slots == 1:
            slots = start.contiguous()
        else:
            slots = self._new_states(values, max(1, sweeps.slots), states=sweeps.states)
            if start is not None:
                slots[0] = start
        values = {**values, "slots": slots}
        return [partial(launch, values) for launch in sweeps.launches]

    def _cut(self, length: int) -> tuple[int, int]:
        """(span, segments)"""
        span = ceil_div(max(ceil_div(length, self.most_segments), _MIN_SPAN), 64) * 64
        return span, ceil_div(length, span)

    def _sweeps(
        self, results: Results, grad_output: GradOutput, reverse: bool,
        starts: bool = False, keeps: bool = False,
    ) -> _Sweeps:  # fmt: skip
        """In the sweep's order there come sources alone, then both together, then readers alone.

        If it `starts` from a state, that is the first slot. A last state that it `keeps` goes to "final".
        """
        heads, geometry = self.heads, self.geometry
        # Places at which both a query and a key stand. All the other keys come before all queries.
        paired = geometry.queries if geometry.causal else 0
        readers, sources = (heads.apart, heads.apart) if reverse else (heads.sharing, heads.keepers)
        leading, trailing = geometry.keys - paired, geometry.queries - paired
        if reverse:
            leading, trailing = trailing, leading
        (span, segments), (lead_span, lead_segments) = self._cut(paired), self._cut(leading)
        # A lone segment needs no state of its own, unless readers follow it.
        paired_slots = segments if trailing or segments > 1 else 0
        before, launches = starts + lead_segments, []
        lengths = geometry.batches, geometry.heads, geometry.queries, geometry.keys, self.features

        def add(
            kernel: object, name: LinearKernel, members: Tensor, length: int, span: int, *arguments: object
        ) -> None:
            tile = linear_tile(name, geometry.dtype, geometry.dim, geometry.value_dim, self.features)
            if programs := len(members) * geometry.batches * ceil_div(length, span):
                launches.append(Launch(kernel, programs, tile, self.given, *arguments, maxnreg=_REGISTERS))

        def summarise(first_source: int, length: int, span: int, first_slot: int) -> None:
            tensors = grad_output if reverse else GradOutput(), sources, "slots"
            places = first_slot, len(sources), first_source, length, span
            add(linear.summarise, "summarise", sources, length, span, *tensors, *places, *lengths, reverse)

        def sweep(has_sources: bool, first_reader: int, length: int, span: int, merged: int) -> None:
            name: LinearKernel = (
                "backward" if grad_output.g else "decode" if length <= DECODE_QUERIES else "forward"
            )
            kept = ("final", segments - 1) if keeps else ("slots", -1)
            states = "slots", merged, before + paired_slots, *kept, len(sources)
            add(
                linear.sweep, name, readers, length, span, grad_output, results, readers, *states,
                leading, first_reader, length, span, *lengths, has_sources, reverse,
            )  # fmt: skip

        summarise(0, leading, lead_span, int(starts))
        summarise(leading, paired if paired_slots else 0, span, before)
        sweep(True, 0, paired, span, before)
        sweep(False, paired, trailing, self._cut(trailing)[0], before + paired_slots)
        return _Sweeps(launches, before + paired_slots, len(sources))
