"""What an operator means, in plain torch ops. Gradients are taken through this."""

from collections.abc import Sequence

import torch
from torch import Tensor

from twinyoke.kernels.operator import PRODUCTS, REDUCTIONS, TENSORS, Operator


def evaluate(
    operator: Operator,
    widths: Sequence[int],
    tensors: Sequence[Tensor],
    numbers: Sequence[float],
    device: torch.device,
) -> list[Tensor]:
    """Tensors have at least two dimensions. Results may still need broadcasting to all the rows."""
    values: list[Tensor] = []
    for op, width in zip(operator.ops, widths, strict=True):
        dtype, args = getattr(torch, op.dtype), [values[arg] for arg in op.args]
        if op.name in TENSORS:
            value = tensors[int(op.value)]
        elif not args:
            number = numbers[int(op.value)] if op.name == "number" else op.value
            value = torch.tensor([[number]], dtype=dtype, device=device)
        elif op.name in PRODUCTS:
            left, right = args
            left = left.softmax(-1).to(right.dtype) if op.name == "attend" else left
            value = left.to(dtype) @ right.to(dtype).mT
        elif op.name in REDUCTIONS:
            value = getattr(torch, op.name)(args[0], -1, keepdim=True)
        else:
            value = args[0].to(dtype) if op.name == "cast" else getattr(torch, op.name)(*args)
        values.append(value.expand(*value.shape[:-1], width))
    return [values[output] for output in operator.outputs]
