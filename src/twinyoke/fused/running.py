"""Run a launch with the kernels of its device."""

import dataclasses
import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from twinyoke.kernels.cpu import threads
from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.fused.buffers import table_of
from twinyoke.kernels.cpu.fused.kernel import Fused
from twinyoke.kernels.cpu.huge_pages import prefer_huge_pages
from twinyoke.kernels.cpu.target import Target, host_target
from twinyoke.kernels.gpu import target as gpu
from twinyoke.kernels.operator import LaunchLayout, Operator

from . import costs, packing
from .gradients import with_gradients
from .lowering import Launch, layout_of, lower
from .nodes import leaf
from .tiling import TileSizes


def why_transformed() -> str | None:
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return "the kernels' gradients do not serve torch.func or forward mode"
    return None


def why_no_kernels(device: torch.device) -> str | None:
    if reason := why_transformed():
        return reason
    if device.type == "meta":
        return None
    if torch._C._len_torch_dispatch_stack():
        return "a dispatch mode, such as make_fx or FlopCounterMode, must see each op"
    if device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type):
        return "autocast is on"
    if gpu.is_for_cpu_kernels(device):
        return None if host_target() else "the kernels need a CPU with AVX2 or NEON"
    return gpu.why_no_kernels(device)


def why_not_in(device: torch.device, dtypes: set[torch.dtype]) -> str | None:
    if torch.float64 in dtypes and device.type != "meta" and not gpu.is_for_cpu_kernels(device):
        return "the GPU kernels have no float64"
    return None


def run(launch: Launch, keep_packed: bool = True) -> list[Tensor]:
    if any(x.numel() and not x.untyped_storage().nbytes() for x in launch.tensors):
        raise RuntimeError("the memory of a fused op's operand has been freed")
    if not torch.is_grad_enabled() or not any(root.requires_grad for root in launch.roots):
        return _forward(launch, keep_packed)
    with torch.no_grad():
        results = _forward(launch, keep_packed)
    return with_gradients(launch, results)


def empty_results(launch: Launch) -> list[Tensor]:
    return [
        torch.empty_strided(root.shape, strides, dtype=root.dtype, device=launch.device)
        for root, strides in zip(launch.roots, launch.strides, strict=True)
    ]


def _forward(launch: Launch, keep_packed: bool = True) -> list[Tensor]:
    results = empty_results(launch)
    if gpu.is_for_cpu_kernels(launch.device):
        weights = {op.value for op in launch.operator.ops if op.name == "weight"}
        tensors = [along_depth(x, keep_packed) if i in weights else x for i, x in enumerate(launch.tensors)]
        for result in results:
            prefer_huge_pages(result.data_ptr(), result.nbytes)
        run_on_cpu(launch._replace(tensors=tensors), results, torch.get_num_threads())
    elif launch.device.type != "meta":
        from twinyoke.kernels.gpu.fused import launching

        launching.run(launch.operator, layout_of(launch), [*launch.tensors, *results], launch.numbers)
    return results


def along_depth(weight: Tensor, keep: bool = True) -> Tensor:
    """The weight itself if its last dimension is contiguous, or else a packed copy."""
    target = host_target()
    is_contiguous = weight.ndim == 0 or weight.shape[-1] == 1 or weight.stride(-1) == 1
    if is_contiguous or not target or not weight.numel():
        return weight
    return packing.packed(weight.detach(), lambda x: _forward(lower([leaf(x)], x.device))[0], keep, target)


def run_on_cpu(launch: Launch, results: list[Tensor], count: int, tiles: TileSizes | None = None) -> None:
    """Run on `count` threads. Weights must be contiguous along the depth, and `results` have its strides."""
    operator, layout = launch.operator, layout_of(launch)
    tiles = tiles or costs.host_tiles(operator, layout, count)
    kernel, tasks, table = _prepared(operator, layout, tiles, host_target())
    arguments = (table.ctypes.data, *(x.data_ptr() for x in (*launch.tensors, *results)), *launch.numbers)
    threads.run([threads.Job(kernel, tasks, arguments)], count)


@functools.lru_cache(maxsize=1024)
def _prepared(
    operator: Operator, layout: LaunchLayout, tiles: TileSizes, target: Target
) -> tuple[jit.Kernel, int, Any]:
    kernel = jit.load(Fused(operator), target)
    table, scratch_bytes = table_of(operator, layout, tiles, target, kernel.scratch_bytes)
    tasks = math.prod(layout.batch) * -(-layout.rows // tiles.rows) * tiles.parts
    return dataclasses.replace(kernel, scratch_bytes=scratch_bytes), tasks, table
