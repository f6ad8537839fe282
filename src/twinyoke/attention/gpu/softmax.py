"""Jobs for full and window heads."""

from functools import partial

import torch
from torch import Tensor

from twinyoke.kernels.gpu.attention import bands, decode, softmax, softmax_backward
from twinyoke.kernels.gpu.attention.softmax_backward import GradOutput
from twinyoke.kernels.gpu.attention.tiles import DECODE_QUERIES, SoftmaxKernel, SoftmaxTile, softmax_tile
from twinyoke.kernels.gpu.language import ceil_div, launch, strided
from twinyoke.kernels.gpu.streams import Job
from twinyoke.kernels.gpu.target import multiprocessors

from ..problem import Problem
from .tables import SoftmaxHeads

_PROGRAMS_PER_MULTIPROCESSOR = 2
_MIN_KEYS_PER_SHARE = 512
"""Below this, a second launch to merge the shares costs more than sharing saves."""


class SoftmaxLaunches:
    """Making one launches the scan of the mask, if there is a mask."""

    def __init__(self, problem: Problem, heads: SoftmaxHeads) -> None:
        self.problem, self.heads = problem, heads
        q, k, v, mask = problem.q, problem.k, problem.v, problem.key_mask
        self.batches, self.head_count, self.queries, _ = q.shape
        self.keys = k.shape[2]
        self.lengths = (self.batches, self.head_count, self.queries, self.keys)
        extents = None
        if mask is not None:
            extents = q.new_empty(*q.shape[:2], bands.EXTENT_FIELDS.value, dtype=torch.int32)
            bands.find_extents[(len(heads.bands) * self.batches,)](
                heads.bands, mask, extents, self.head_count, self.batches, self.keys
            )
        softcap = float(problem.softcap) if problem.softcap else None
        self.given = softmax.Operands(
            strided(q), strided(k), strided(v), mask, extents, float(problem.scale), softcap
        )

    def _tile(self, name: SoftmaxKernel) -> SoftmaxTile:
        return softmax_tile(name, self.problem.q.dtype, self.problem.q.shape[3], self.problem.v.shape[3])

    def _job(self, kernel: object, name: SoftmaxKernel, table: Tensor, *arguments: object) -> Job:
        tile = self._tile(name)
        blocks = ceil_div(self.keys, tile.keys) if name == "keys" else ceil_div(self.queries, tile.queries)
        programs = len(table) * self.batches * blocks
        return [partial(launch, kernel, programs, tile, self.given, table, *arguments, *self.lengths)]

    def forward(self, lse: Tensor, for_backward: bool) -> list[Job]:
        if self.queries <= DECODE_QUERIES and not for_backward:
            return [self._decode(lse)]
        tables: dict[SoftmaxKernel, Tensor | None] = {"wide": self.heads.wide, "narrow": self.heads.narrow}
        return [
            self._job(softmax.forward, name, table, strided(self.problem.out), lse)
            for name, table in tables.items()
            if table is not None
        ]

    def _decode(self, lse: Tensor) -> Job:
        heads, tile, out = self.heads, self._tile("decode"), self.problem.out
        tiles = ceil_div(heads.largest_group * self.queries, tile.queries)
        units = (len(heads.bounds) - 1) * tiles * self.batches
        wanted = ceil_div(_PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(out.device), units)
        worthwhile = min(self.keys, heads.most_keys) // _MIN_KEYS_PER_SHARE
        shares = max(1, min(wanted, worthwhile, decode.MAX_SHARES.value))
        parts = out
        if shares > 1:
            parts = lse.new_empty(shares * self.batches, *out.shape[1:])
            lse = lse.new_empty(parts.shape[:3])
        arguments = self.given, heads.bands, heads.bounds, strided(parts), lse, *self.lengths, tiles, shares
        job: Job = [partial(launch, decode.decode, units * shares, tile, *arguments)]
        if shares > 1:
            programs = len(heads.bands) * self.batches * self.queries
            merging = (heads.bands, strided(parts), lse, strided(out), *self.lengths[:3], shares)
            job.append(partial(launch, decode.merge, programs, tile, *merging))
        return job

    def backward(self, grad_output: GradOutput, dq: Tensor, dk: Tensor, dv: Tensor) -> list[Job]:
        table = self.heads.bands
        return [
            self._job(softmax_backward.key_gradients, "keys", table, grad_output, strided(dk), strided(dv)),
            self._job(softmax_backward.query_gradients, "queries", table, grad_output, strided(dq)),
        ]
