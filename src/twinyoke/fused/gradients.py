"""Gradients of a launch, by computing it again in torch, a block of rows at a time."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import reference
from .lowering import Launch, lower
from .nodes import working

BLOCK_ELEMENTS = 1 << 22
"""The most elements in a block's intermediate, so that attention's backward takes linear memory."""
_LEAST_ROWS = 16


def with_gradients(launch: Launch, results: list[Tensor]) -> list[Tensor]:
    """Attach an autograd node to each result, shallowest first, since one result may feed another."""
    for number, root in sorted(enumerate(launch.roots), key=lambda pair: pair[1].depth):
        if root.requires_grad:
            single = launch if len(results) == 1 else lower([root], launch.device)
            results[number] = _Recomputed.apply(single, [results[number]], *single.tensors)  # type: ignore[no-untyped-call]
            if root.args:
                root.read_from(results[number])
    return results


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: Launch, result: list[Tensor], *tensors: Tensor) -> Tensor:
        """`result` comes wrapped in a list, so that autograd does not count it as an input."""
        ctx.launch = launch._replace(tensors=[], nodes=[], roots=[])
        ctx.save_for_backward(*tensors)
        return result[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        launch, higher_order = ctx.launch, torch.is_grad_enabled()
        grad_output = torch.atleast_2d(gradients[0])
        *batch, rows, _ = grad_output.shape
        block_rows = max(_LEAST_ROWS, BLOCK_ELEMENTS // (math.prod(batch) * max(launch.widths)))
        inputs = {int(launch.operator.ops[i].value) for i in launch.operator.named(["input"])}
        saved, wanted = ctx.saved_tensors, [i for i, need in enumerate(ctx.needs_input_grad[2:]) if need]
        by_row = {i for i in inputs if saved[i].shape[-2] > 1}
        # Allocated before the loop: a tensor that outlived its block would fragment the heap.
        sums = {
            i: torch.zeros_like(torch.atleast_2d(saved[i]), dtype=working(saved[i].dtype)) for i in wanted
        }
        for top in range(0, rows, block_rows):
            block = slice(top, top + block_rows)
            with torch.enable_grad(), torch.autocast(launch.device.type, enabled=False):
                tensors = [torch.atleast_2d(x.view_as(x)) for x in saved]
                tensors = [x[..., block, :] if i in by_row else x for i, x in enumerate(tensors)]
                found = _block(launch, tensors, wanted, grad_output[..., block, :], higher_order)
            for i, gradient in zip(wanted, found, strict=True):
                (sums[i][..., block, :] if i in by_row else sums[i]).add_(gradient)
            del found, gradient
        whole = {i: total.to(saved[i].dtype).reshape(saved[i].shape) for i, total in sums.items()}
        return None, None, *(whole.get(i) for i in range(len(saved)))


def _block(
    launch: Launch, tensors: list[Tensor], wanted: list[int], grad_output: Tensor, higher_order: bool
) -> Sequence[Tensor]:
    (value,) = reference.evaluate(launch.operator, launch.widths, tensors, launch.numbers, launch.device)
    sources = [tensors[i] for i in wanted]
    if not value.requires_grad:
        return [torch.zeros_like(x) for x in sources]
    value, grad_output = torch.broadcast_tensors(value, grad_output)
    return torch.autograd.grad(value, sources, grad_output, create_graph=higher_order, materialize_grads=True)
