"""Gradients of a launch, by computing it again in torch, a block of rows at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import reference
from .lowering import Launch

BLOCK_ELEMENTS = 1 << 22
"""Of an intermediate. So attention's gradients take memory linear in the length too."""
_LEAST_ROWS = 16


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: Launch, run: Callable[[Launch], list[Tensor]], *tensors: Tensor) -> Any:
        results = run(launch)
        ctx.launch, ctx.shapes = launch._replace(tensors=[], nodes=[], roots=[]), launch.shapes
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        pairs = zip(results, launch.roots, strict=True)
        ctx.mark_non_differentiable(*(result for result, root in pairs if not root.requires_grad))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        launch, higher_order = ctx.launch, torch.is_grad_enabled()
        shape: tuple[int, ...] = max(ctx.shapes, key=len)
        *batch, rows = (1, *shape[:-1])
        step = max(_LEAST_ROWS, BLOCK_ELEMENTS // (math.prod(batch) * max(launch.widths)))
        inputs = {int(launch.operator.ops[i].value) for i in launch.operator.named(["input"])}
        saved, wanted = ctx.saved_tensors, [i for i, need in enumerate(ctx.needs_input_grad[2:]) if need]
        by_row = {i for i in inputs if saved[i].shape[-2] > 1}
        parts: dict[int, list[Tensor]] = {i: [] for i in wanted}
        for top in range(0, rows, step):
            block = slice(top, top + step)
            with torch.enable_grad(), torch.autocast(launch.device.type, enabled=False):
                tensors = [torch.atleast_2d(x.view_as(x)) for x in saved]
                tensors = [x[..., block, :] if i in by_row else x for i, x in enumerate(tensors)]
                found = _block(launch, tensors, wanted, given, block, higher_order)
            for i, gradient in zip(wanted, found, strict=True):
                if i in by_row or not parts[i]:
                    parts[i].append(gradient)
                else:  # In float32 at least, so that many blocks lose nothing.
                    parts[i][0] = (
                        parts[i][0].to(torch.promote_types(gradient.dtype, torch.float32)) + gradient
                    )
        whole = {i: torch.cat(own, -2).to(saved[i].dtype).reshape(saved[i].shape) for i, own in parts.items()}
        return None, None, *(whole.get(i) for i in range(len(saved)))


def _block(
    launch: Launch,
    tensors: list[Tensor],
    wanted: list[int],
    given: Sequence[Tensor | None],
    block: slice,
    higher_order: bool,
) -> Sequence[Tensor]:
    values = reference.evaluate(launch.operator, launch.widths, tensors, launch.numbers, launch.device)
    results, gradients = [], []
    for value, gradient in zip(values, given, strict=True):
        if gradient is not None and value.requires_grad:
            result, gradient = torch.broadcast_tensors(value, torch.atleast_2d(gradient)[..., block, :])
            results.append(result)
            gradients.append(gradient)
    sources = [tensors[i] for i in wanted]
    if not results:
        return [torch.zeros_like(x) for x in sources]
    return torch.autograd.grad(results, sources, gradients, create_graph=higher_order, materialize_grads=True)
