"""Jobs for full and window heads."""

from functools import cached_property, partial

import torch
from torch import Tensor

from twinyoke.kernels.gpu.attention import bands, decode, softmax, softmax_backward
from twinyoke.kernels.gpu.attention.softmax_backward import GradOutput
from twinyoke.kernels.gpu.attention.tiles import SoftmaxKernel, SoftmaxTile, softmax_tile
from twinyoke.kernels.gpu.language import Strided, ceil_div
from twinyoke.kernels.gpu.prepared import Launch, Values
from twinyoke.kernels.gpu.streams import Job
from twinyoke.kernels.gpu.target import multiprocessors

from .geometry import KEYS_PER_SHARE, Geometry
from .tables import SoftmaxHeads

_PROGRAMS_PER_MULTIPROCESSOR = 2


class SoftmaxLaunches:
    """Asking for jobs launches the scan of the mask, if there is a mask."""

    def __init__(self, geometry: Geometry, heads: SoftmaxHeads) -> None:
        self.geometry, self.heads = geometry, heads
        self.lengths = (geometry.batches, geometry.heads, geometry.queries, "keys")
        q, k, v = map(geometry.strided, "qkv")
        extents = "extents" if geometry.mask else None
        self.given = softmax.Operands(q, k, v, geometry.mask, extents, geometry.scale, geometry.softcap)

    def forward(self, values: Values, decodes: bool) -> list[Job]:
        values = self._with_extents(values)
        if not decodes:
            return [[partial(launch, values)] for launch in self._forward]
        if (shares := self._shares) > 1:
            lse = values["lse"]
            shape = (shares * self.geometry.batches, *lse.shape[1:])
            parts = lse.new_empty(*shape, self.geometry.value_dim)
            values = {**values, "parts": parts, "lse": lse.new_empty(shape)}
        return [[partial(launch, values) for launch in self._decode]]

    def backward(self, values: Values) -> list[Job]:
        values = self._with_extents(values)
        return [[partial(launch, values)] for launch in self._backward]

    def _with_extents(self, values: Values) -> Values:
        if not self.geometry.mask:
            return values
        mask, batches, heads = values["mask"], self.geometry.batches, self.geometry.heads
        extents = mask.new_empty(batches, heads, bands.EXTENT_FIELDS.value, dtype=torch.int32)
        table = self.heads.bands
        bands.find_extents[(len(table) * batches,)](table, mask, extents, heads, batches, values["keys"])
        return {**values, "extents": extents}

    def _tile(self, name: SoftmaxKernel) -> SoftmaxTile:
        return softmax_tile(name, self.geometry.dtype, self.geometry.dim, self.geometry.value_dim)

    def _launch(self, kernel: object, name: SoftmaxKernel, table: Tensor, *arguments: object) -> Launch:
        tile, geometry = self._tile(name), self.geometry
        tokens, block = (geometry.keys, tile.keys) if name == "keys" else (geometry.queries, tile.queries)
        programs = len(table) * geometry.batches * ceil_div(tokens, block)
        return Launch(kernel, programs, tile, self.given, table, *arguments, *self.lengths)

    @cached_property
    def _forward(self) -> list[Launch]:
        tables: dict[SoftmaxKernel, Tensor | None] = {"wide": self.heads.wide, "narrow": self.heads.narrow}
        return [
            self._launch(softmax.forward, name, table, self.geometry.strided("out"), "lse")
            for name, table in tables.items()
            if table is not None
        ]

    @cached_property
    def _backward(self) -> list[Launch]:
        g, dq, dk, dv = map(self.geometry.strided, ("g", "dq", "dk", "dv"))
        table, grad_output = self.heads.bands, GradOutput(g, "lse", "dots")
        return [
            self._launch(softmax_backward.key_gradients, "keys", table, grad_output, dk, dv),
            self._launch(softmax_backward.query_gradients, "queries", table, grad_output, dq),
        ]

    def _decode_units(self) -> tuple[int, int]:
        """The tiles of queries for a key/value head, and those in all."""
        tiles = ceil_div(self.heads.largest_group * self.geometry.queries, self._tile("decode").queries)
        return tiles, (len(self.heads.bounds) - 1) * tiles * self.geometry.batches

    @cached_property
    def _shares(self) -> int:
        programs = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(self.geometry.device)
        worthwhile = min(self.geometry.keys, self.heads.most_keys) // KEYS_PER_SHARE
        return max(1, min(ceil_div(programs, self._decode_units()[1]), worthwhile, decode.MAX_SHARES.value))

    @cached_property
    def _decode(self) -> list[Launch]:
        geometry, heads, tile, shares = self.geometry, self.heads, self._tile("decode"), self._shares
        (tiles, units), out = self._decode_units(), geometry.strided("out")
        row, head = geometry.value_dim, geometry.queries * geometry.value_dim
        parts = Strided("parts", geometry.heads * head, head, row, 1, row) if shares > 1 else out
        arguments = self.given, heads.bands, heads.bounds, parts, "lse", *self.lengths, tiles, shares
        launches = [Launch(decode.decode, units * shares, tile, *arguments)]
        if shares > 1:
            programs = len(heads.bands) * geometry.batches * geometry.queries
            merging = (heads.bands, parts, "lse", out, *self.lengths[:3], shares)
            launches.append(Launch(decode.merge, programs, tile, *merging))
        return launches
