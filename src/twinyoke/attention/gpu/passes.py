"""The forward and backward pass of a problem. Heads of unlike kinds run side by side, each in place."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinyoke.kernels.gpu.attention.softmax_backward import GradOutput, row_dots
from twinyoke.kernels.gpu.attention.tiles import DECODE_QUERIES, softmax_tile
from twinyoke.kernels.gpu.language import ceil_div
from twinyoke.kernels.gpu.prepared import Launch
from twinyoke.kernels.gpu.streams import on_device, side_by_side

from ..problem import Problem, empty_output
from .geometry import KEYS_PER_SHARE, Geometry, geometry_of
from .linear import LinearLaunches
from .softmax import SoftmaxLaunches
from .tables import head_tables


class _Groups(NamedTuple):
    linear: list[LinearLaunches]
    softmax: list[SoftmaxLaunches]


@functools.lru_cache(maxsize=1024)
def groups(geometry: Geometry) -> _Groups:
    softmax, linear = head_tables(geometry.routes, geometry.causal, geometry.device)
    launches = [LinearLaunches(geometry, heads) for heads in linear]
    return _Groups(launches, [SoftmaxLaunches(geometry, softmax)] if softmax else [])


def _values(problem: Problem, tensors: dict[str, Tensor], lse: Tensor) -> dict[str, Any]:
    mask = None if problem.key_mask is None else problem.key_mask.contiguous()
    return {**tensors, "lse": lse, "mask": mask, "keys": problem.k.shape[2]}


def forward(problem: Problem, for_backward: bool = False) -> Tensor:
    """Fill the output. If `for_backward`, the result is what `backward` needs as `lse`."""
    q, keys = problem.q, problem.k.shape[2]
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    tensors = {"q": q, "k": problem.k, "v": problem.v, "out": problem.out}
    values, decodes = _values(problem, tensors, lse), q.shape[2] <= DECODE_QUERIES and not for_backward
    if decodes and all(route.kind.kernel == "softmax" for route in problem.routes):
        keys -= keys % KEYS_PER_SHARE  # The steps up to the next share then have one geometry.
    with on_device(q.device):
        linear, softmax = groups(geometry_of(problem, tensors, keys))
        # Linear heads have few and long programs, so they start first and the others fill in around them.
        jobs = [group.forward(values, problem.states) for group in linear]
        jobs += [job for group in softmax for job in group.forward(values, decodes)]
        side_by_side(q.device, jobs)
    return lse


@functools.lru_cache(maxsize=1024)
def _row_dots(geometry: Geometry) -> Launch:
    tile = softmax_tile("queries", geometry.dtype, geometry.dim, geometry.value_dim)
    lengths = geometry.batches, geometry.heads, geometry.queries
    programs = geometry.batches * geometry.heads * ceil_div(geometry.queries, tile.queries)
    grad_output = GradOutput(geometry.strided("g"), "lse", "dots")
    return Launch(row_dots, programs, tile, grad_output, geometry.strided("out"), *lengths)


def backward(problem: Problem, lse: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients at q, k and v of a whole problem, from that at its output."""
    q, k, v = problem.q, problem.k, problem.v
    (batches, heads), kv_heads = q.shape[:2], k.shape[1]
    dq, dk, dv = (empty_output(x, x) for x in (q, k, v))
    by_head = [x if heads == kv_heads else x.new_empty(batches, heads, *x.shape[2:]) for x in (dk, dv)]
    g = grad_out if grad_out.stride(3) == 1 else grad_out.contiguous()
    tensors = {
        "q": q,
        "k": k,
        "v": v,
        "out": problem.out,
        "g": g,
        "dq": dq,
        "dk": by_head[0],
        "dv": by_head[1],
    }
    values = _values(problem, tensors, lse) | {"dots": torch.empty_like(lse)}
    geometry = geometry_of(problem, tensors, k.shape[2])
    with on_device(q.device):
        _row_dots(geometry)(values)
        jobs = [
            job for of_kernel in groups(geometry) for group in of_kernel for job in group.backward(values)
        ]
        side_by_side(q.device, jobs)
    if heads != kv_heads:
        for parts, total in zip(by_head, (dk, dv), strict=True):
            torch.sum(parts.unflatten(1, (kv_heads, -1)), 2, out=total)
    return dq, dk, dv
