"""How a call of a fused function would run."""

import contextlib
from dataclasses import dataclass

import torch

from twinyoke.devices.torch_device import calibrated_for
from twinyoke.kernels.cpu.target import host_target
from twinyoke.kernels.gpu.target import is_for_cpu_kernels
from twinyoke.kernels.operator import ELEMENTWISE, REDUCTIONS, Operator, Sweep
from twinyoke.planning.cost import CannotRun
from twinyoke.planning.machine import Processor

from . import costs
from .lowering import Launch, layout_of
from .tiling import TileSizes, bytes_saved, fused_seconds, separate_schedule


@dataclass(frozen=True)
class KernelExplanation:
    path: str
    stages: tuple[str, ...]
    tiles: TileSizes
    bytes_saved: int
    """Main-memory traffic saved, compared with running the same ops one by one."""
    predicted_seconds: float | None
    """None on a device that `twinyoke calibrate` has not measured."""
    separate_seconds: float | None


@dataclass(frozen=True, repr=False)
class Explanation:
    name: str
    kernels: tuple[KernelExplanation, ...]
    in_torch: dict[str, str]
    """Each op that is not fused, and why."""

    def __repr__(self) -> str:
        noun = "kernel" if len(self.kernels) == 1 else "kernels"
        lines = [f"{self.name}: {len(self.kernels)} fused {noun}"]
        for kernel in self.kernels:
            rows, columns, depth, parts = kernel.tiles
            shared = f"; {parts} tasks share a block of rows" if parts > 1 else ""
            lines.append(
                f"{kernel.path} kernel, tiles of {rows} rows x {columns} columns x {depth} deep{shared}"
            )
            lines += [f"  stage {number}: {stage}" for number, stage in enumerate(kernel.stages, 1)]
            lines.append(f"  bytes saved: {kernel.bytes_saved:,}")
            if kernel.predicted_seconds is None or kernel.separate_seconds is None:
                lines.append("  predicted time: none, until `twinyoke calibrate` has measured this device")
            else:
                fused, separate = kernel.predicted_seconds * 1e3, kernel.separate_seconds * 1e3
                lines.append(f"  predicted time: {fused:,.3f} ms fused, {separate:,.3f} ms as separate ops")
        return "\n".join(lines + [f"in torch: {op} ({reason})" for op, reason in self.in_torch.items()])


def _stage(operator: Operator, widths: tuple[int, ...], calls: dict[int, str], sweep: Sweep) -> str:
    ops = operator.ops
    computed = [i for i in sweep.ops if i not in sweep.loads]
    steps = [f"matmul {widths[ops[i].args[0]]} -> {widths[i]}" for i in operator.named(["product"], computed)]
    vector = [i for i in operator.named(ELEMENTWISE, computed) if ops[i].wide and ops[i].name != "cast"]
    vector += operator.named(REDUCTIONS, sweep.folds)
    if names := dict.fromkeys(calls[i] for i in vector):
        steps.append(f"vector {', '.join(names)}")
    steps += [
        f"running softmax, matmul {widths[sweep.along]} -> {widths[i]}"
        for i in operator.named(["attend"], sweep.folds)
    ]
    steps = steps or ["read"]
    if sweep.keeps or sweep.lefts:
        steps.append("kept in cache")
    if sweep.stores:
        steps.append("written out")
    return "; ".join(steps)


def _calls(launch: Launch) -> dict[int, str]:
    """The torch function that each op is a part of."""
    calls: dict[int, str] = {}
    for i, op in reversed(list(enumerate(launch.operator.ops))):
        calls[i] = launch.nodes[i].call or calls.get(i, "copy")
        calls.update(dict.fromkeys(op.args, calls[i]))
    return calls


def explain_launch(launch: Launch) -> KernelExplanation:
    operator, layout, machine = launch.operator, layout_of(launch), calibrated_for(launch.device)
    work, ops = costs.describe(operator, layout), costs.separate_ops(launch.roots)
    processor: Processor | None
    if is_for_cpu_kernels(launch.device) or launch.device.type == "meta":
        processor, priced = costs.host_for(machine, work, torch.get_num_threads())
        path = getattr(host_target(), "name", "CPU")
        tiles = costs.host_tiles(operator, layout, processor.units)
    else:
        from twinyoke.kernels.gpu.fused import launching

        processor = costs.accelerator(machine, launch.device)
        tile, priced = launching.tile_of(operator, layout, launch.device), work
        parts = launching.parts_of(operator, layout, tile, launch.device)
        path, tiles = "Triton", TileSizes(*tile[:3], parts)
    fused = separate = None
    if processor:
        with contextlib.suppress(CannotRun):
            same_type = [(name, op_work._replace(dtype=priced.dtype)) for name, op_work in ops]
            one_by_one = separate_schedule(processor, same_type)
            fused, separate = fused_seconds(processor, priced, tiles, len(ops)), one_by_one.seconds
    calls = _calls(launch)
    stages = tuple(_stage(operator, launch.widths, calls, sweep) for sweep in operator.sweeps)
    return KernelExplanation(path, stages, tiles, bytes_saved(work, ops), fused, separate)
