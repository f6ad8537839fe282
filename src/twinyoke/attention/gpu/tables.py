"""The small constant tensors that kernels read.

Each is uploaded on first use, and never freed: a CUDA graph that captured a call still holds its address.
"""

import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from twinyoke.headplan.kinds import Linear
from twinyoke.headplan.kinds.head import MAX_TOKENS
from twinyoke.headplan.kinds.linear import directions
from twinyoke.headplan.routes import Route, by_kernel
from twinyoke.kernels.gpu.attention.bands import Band
from twinyoke.kernels.gpu.attention.linear import Member
from twinyoke.kernels.gpu.attention.tiles import NARROW
from twinyoke.kernels.gpu.target import is_capturing


class SoftmaxHeads(NamedTuple):
    wide: Tensor | None
    narrow: Tensor | None
    """Both widest first, so that the longest programs start first."""
    bands: Tensor
    """All, by key/value head."""
    bounds: Tensor
    """Of the runs of `bands` that share a key/value head."""
    largest_group: int
    most_keys: int


class LinearHeads(NamedTuple):
    kind: Linear
    sharing: Tensor
    """Members with a state for each key/value head."""
    keepers: Tensor
    """One of those for each state."""
    apart: Tensor
    """Members with a state each."""


class HeadTables(NamedTuple):
    softmax: SoftmaxHeads | None
    linear: list[LinearHeads]


def _upload(values: torch.Tensor, device: torch.device) -> Tensor:
    if is_capturing():
        raise RuntimeError("call attend once with these heads before capturing it in a CUDA graph")
    # It waits, so any stream may read the result. torch.compile's CUDA graphs warm up with this thread's
    # allocations sent to a pool of their own, in which nothing may outlive the call.
    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(lambda: values.to(device)).result()


def _table(rows: Sequence[object], device: torch.device) -> Tensor:
    return _upload(torch.tensor(rows, dtype=torch.int32, device="cpu"), device)


@functools.cache
def head_tables(routes: tuple[Route, ...], causal: bool, device: torch.device) -> HeadTables:
    horizon = 0 if causal else 2 * MAX_TOKENS
    softmax_routes, linear_routes = by_kernel(routes)
    bands = [
        Band(head, kv_head, *kind.reach(causal, 2 * MAX_TOKENS), horizon)
        for head, kv_head, kind in softmax_routes
    ]
    linear = [_linear(kind, of_kind, device) for kind, of_kind in linear_routes]
    return HeadTables(_softmax(bands, device) if bands else None, linear)


def _width(band: Band) -> int:
    return band.behind + band.ahead + 1


def _softmax(bands: list[Band], device: torch.device) -> SoftmaxHeads:
    widest_first = sorted(bands, key=_width, reverse=True)
    wide = [band for band in widest_first if _width(band) > NARROW]
    narrow = widest_first[len(wide) :]
    grouped = sorted(bands, key=lambda band: band.kv_head)
    groups = [len(list(group)) for _, group in itertools.groupby(grouped, lambda band: band.kv_head)]
    return SoftmaxHeads(
        _table(wide, device) if wide else None,
        _table(narrow, device) if narrow else None,
        _table(grouped, device),
        _table([0, *itertools.accumulate(groups)], device),
        max(groups),
        max(_width(band) + band.sinks for band in bands),
    )


def _linear(kind: Linear, routes: tuple[Route, ...], device: torch.device) -> LinearHeads:
    keeper = {route.kv_head: route.head for route in routes}
    states = sorted(keeper)
    sharing = [Member(head, kv, states.index(kv), int(keeper[kv] == head)) for head, kv, _ in routes]
    apart = [Member(head, kv, number, 1) for number, (head, kv, _) in enumerate(routes)]
    keepers = [member for member in sharing if member.keeps]
    return LinearHeads(kind, *(_table(rows, device) for rows in (sharing, keepers, apart)))


@functools.cache
def split_directions(features: int, dim: int, seed: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    exact = torch.from_numpy(directions(features, dim, seed))
    rounded = exact.to(dtype)
    return _upload(torch.stack([rounded, (exact - rounded).to(dtype)])[None].contiguous(), device)
