"""Cut a problem into tasks for the CPU kernels.

Nothing here runs a threaded torch op, because those hang in a forked child.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from twinyoke.headplan.kinds import Linear
from twinyoke.headplan.kinds.head import MAX_TOKENS
from twinyoke.headplan.kinds.linear import directions, input_scales
from twinyoke.headplan.routes import Route, by_kernel
from twinyoke.kernels.cpu import threads
from twinyoke.kernels.cpu.attention import decode, linear, softmax
from twinyoke.kernels.cpu.attention.band import Band, BandedKeys, tiling_for
from twinyoke.kernels.cpu.attention.operands import ABSENT, Operands, Sizes
from twinyoke.kernels.cpu.attention.skipping import cutoff_word
from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.codegen.code import round_up
from twinyoke.kernels.cpu.codegen.rows import DType, Strided
from twinyoke.kernels.cpu.codegen.vector import LOG2_E
from twinyoke.kernels.cpu.huge_pages import prefer_huge_pages
from twinyoke.kernels.cpu.target import Target
from twinyoke.kernels.cpu.threads import Job

from ..problem import Problem

DTYPES: dict[torch.dtype, DType] = {
    torch.float32: "float32",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
}
MAX_DIM = 512

_TASKS_PER_THREAD = 4
"""Enough that the last task to finish keeps the other threads waiting only briefly."""
_MIN_TOKENS_PER_TASK = 256
"""Below this, merging the parts of a split head costs more than the split saves."""


class Table(NamedTuple):
    """An array that a kernel reads, with its address, which is slow to look up."""

    array: NDArray[Any]
    address: int


def table(rows: Any, dtype: type = np.int64) -> Table:
    array: NDArray[Any] = np.ascontiguousarray(rows, dtype)
    return Table(array, array.ctypes.data)


def strided(x: Tensor) -> Strided:
    return Strided(x.data_ptr(), *x.stride(), x.shape[3])  # type: ignore[call-arg]


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def run(problem: Problem, target: Target) -> None:
    prefer_huge_pages(problem.out.data_ptr(), problem.out.nbytes)
    launch = Launch(problem, target)
    softmax_routes, linear_routes = _by_kernel(problem.routes)
    # Linear heads are the longest tasks, so they start first and softmax tasks fill in behind them.
    for kind, routes in linear_routes:
        launch.add_linear(kind, routes)
    if softmax_routes:
        (launch.add_decode if launch.is_decode else launch.add_softmax)(softmax_routes)
    launch.run()


class Launch:
    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.target = problem, target
        self.threads = torch.get_num_threads()
        self.state_jobs: list[Job] = []
        self.output_jobs: list[Job] = []
        self.final_states: dict[Linear, NDArray[np.float32]] = {}
        self._slots: list[NDArray[np.float32]] = []  # Jobs hold only their addresses.

        q, k, v, mask = problem.q, problem.k, problem.v, problem.key_mask
        self.batch, _, self.queries, self.dim = q.shape
        _, _, self.keys, self.value_dim = v.shape
        self.sizes = Sizes(DTYPES[q.dtype], Sizes.padded(self.dim), Sizes.padded(self.value_dim))
        mask_address, mask_strides = (0, (0, 0)) if mask is None else (mask.data_ptr(), mask.stride())
        self.operands = Operands(
            strided(q), strided(k), strided(v), strided(problem.out), self.queries, self.keys,
            mask_address, mask_strides[0], mask_strides[1],
            ABSENT if problem.lse is None else strided(problem.lse[..., None]),
        )  # fmt: skip
        self.is_decode = self.queries <= decode.MAX_QUERIES
        self.scoring = softmax.Scoring(
            float(problem.scale), float(problem.softcap or 0), 0 if problem.causal else 2 * MAX_TOKENS
        )

    def run(self) -> None:
        threads.run(self.state_jobs, self.threads)
        threads.run(self.output_jobs, self.threads)
        if self.problem.states is not None:
            for kind, slots in self.final_states.items():
                last = slots[-1].copy() if len(slots) > 1 else slots[0]
                self.problem.states[kind] = torch.from_numpy(last).unflatten(0, (self.batch, -1))

    def add_softmax(self, routes: tuple[Route, ...]) -> None:
        sizes, is_capped = self.sizes, bool(self.problem.softcap)
        spans = _ceil_div(_TASKS_PER_THREAD * self.threads, self.batch * len(routes))
        span = min(round_up(_ceil_div(self.queries, spans), self.target.tile_columns), softmax.MAX_SPAN)
        for bands, target, is_sparse in _bands_widest_first(routes, self.problem.causal, self.target):
            source = softmax.Softmax(BandedKeys, sizes, sizes.dtype, is_capped, is_sparse)
            tasks = len(bands.array) * self.batch * _ceil_div(self.queries, span)
            arguments = softmax.Arguments(self.operands, self.scoring, span), (bands.address, self.batch)
            self.output_jobs.append(Job(jit.load(source, target), tasks, arguments, bands))

    def add_decode(self, routes: tuple[Route, ...]) -> None:
        groups, sizes = _bands_by_kv_head(routes, self.problem.causal), self.sizes
        kernel = jit.load(decode.Decode(sizes, bool(self.problem.softcap), groups.is_sparse), self.target)
        self.output_jobs.append(
            decode.job(kernel, self.operands, self.scoring, groups, self.batch, self.threads)
        )

    def add_linear(self, kind: Linear, routes: tuple[Route, ...]) -> None:
        heads, bounds = _pairs_by_kv_head(routes)
        groups, features = len(bounds.array) - 1, Sizes.padded(kind.feature_count(self.dim))
        for_queries, for_keys, norm_weight = projections(kind, self.dim, self.problem.scale)

        def job(work: linear.Pass, recurrent: bool) -> Job:
            kernel = jit.load(linear.Linear(self.sizes, features, kind.feature_map, recurrent), self.target)
            arguments = linear.Arguments(
                self.operands, work, heads.address, bounds.address, groups,
                for_queries.address, for_keys.address, norm_weight,
            )  # fmt: skip
            keep = (heads, bounds, for_queries, for_keys)
            return Job(kernel, self.batch * groups * work.segments, arguments, keep)

        self.add_passes(kind, groups, 0, job)

    def add_passes(
        self, kind: Linear, groups: int, first_key: int, job: Callable[[linear.Pass, bool], Job]
    ) -> None:
        """States of earlier keys go to numbered slots; the pass that writes outputs then sums them.

        `job` is told whether to use the recurrent form.
        """
        problem = self.problem
        units, features = self.batch * groups, kind.feature_count(self.dim)

        def empty_states(slots: int) -> NDArray[np.float32]:
            return np.empty((slots, units, self.value_dim + 2, features), np.float32)

        def cut(tokens: int) -> tuple[int, int]:
            """(span, segments). Cutting a head repeats work on keys, so only idle threads justify it."""
            wanted = max(1, min(self.threads // units, tokens // _MIN_TOKENS_PER_TASK))
            span = max(1, round_up(_ceil_div(tokens, wanted), self.target.tile_columns))
            return span, _ceil_div(tokens, span)

        def absorb(first_key: int, tokens: int, span: int, segments: int, slot: int) -> None:
            if segments:
                into = _states(slots[slot:])
                work = linear.Pass(1, 0, first_key, tokens, span, segments, given, 0, 0, into)
                self.state_jobs.append(job(work, False))

        start = problem.states.get(kind) if problem.states else None
        prefix = self.keys - self.queries if problem.causal else self.keys
        prefix_span, prefix_segments = cut(prefix - first_key)
        span, segments = cut(self.queries)
        merged = (start is not None) + prefix_segments
        slots = empty_states(merged + (segments - 1 if problem.causal else 0))
        self._slots.append(slots)
        given = _states(slots)
        if start is not None:
            slots[0] = start.detach().numpy().reshape(slots.shape[1:])
        absorb(first_key, prefix - first_key, prefix_span, prefix_segments, merged - prefix_segments)
        if problem.causal:
            absorb(prefix, self.queries, span, segments - 1, merged)

        result = given._replace(address=0)
        if problem.states is not None:
            self.final_states[kind] = empty_states(segments)
            result = _states(self.final_states[kind])
        causal = int(problem.causal)
        work = linear.Pass(causal, 1, prefix, self.queries, span, segments, given, merged, causal, result)
        self.output_jobs.append(job(work, problem.causal and self.is_decode))


def _states(slots: NDArray[np.float32]) -> Strided:
    _, units, rows, features = slots.shape
    return Strided(slots.ctypes.data, units * rows * features, rows * features, features, 1, features)


# The tables below depend only on a layer's plan, and a decode step has no time to build them again.
_cached = functools.lru_cache(maxsize=4096)
_by_kernel = _cached(by_kernel)


def _band_of(route: Route, causal: bool) -> Band:
    head, kv_head, kind = route
    return Band(head, kv_head, *kind.reach(causal, 2 * MAX_TOKENS), cutoff_word(kind.skips_below))


def widest_first(routes: Sequence[Route], causal: bool) -> list[Band]:
    return sorted((_band_of(route, causal) for route in routes), key=lambda band: (-band.behind, band.cutoff))


@_cached
def _bands_widest_first(
    routes: tuple[Route, ...], causal: bool, target: Target
) -> list[tuple[Table, Target, bool]]:
    """Tables of bands, each with the register tile that suits it, and whether it is sparse."""
    runs = itertools.groupby(widest_first(routes, causal), lambda x: (tiling_for(x, target), bool(x.cutoff)))
    return [(table(list(run)), *kernel) for kernel, run in runs]


@_cached
def _bands_by_kv_head(routes: tuple[Route, ...], causal: bool) -> decode.Groups:
    return decode.Groups([_band_of(route, causal) for route in routes])


@_cached
def _pairs_by_kv_head(routes: tuple[Route, ...]) -> tuple[Table, Table]:
    """(head, key/value head) in order of the second, and the bounds of the groups that share one."""
    pairs = sorted((route[:2] for route in routes), key=lambda pair: pair[1])
    counts = Counter(kv_head for _, kv_head in pairs).values()
    return table(pairs), table([0, *itertools.accumulate(counts)])


@functools.lru_cache(maxsize=256)
def projections(kind: Linear, dim: int, scale: float) -> tuple[Table, Table, float]:
    """What gives log2 features: matrices for queries and keys, and the weight of a key's squared norm."""
    features = kind.feature_count(dim)
    padded = np.zeros((Sizes.padded(features), Sizes.padded(dim)))
    if kind.feature_map == "favor":
        padded[:features, :dim] = directions(features, dim, kind.seed) * LOG2_E
    q_scale, k_scale = input_scales(scale)
    for_queries, for_keys = table(padded * q_scale, np.float32), table(padded.T * k_scale, np.float32)
    return for_queries, for_keys, k_scale**2 / 2 * LOG2_E
