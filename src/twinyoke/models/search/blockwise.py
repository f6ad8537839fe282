"""A backward pass that holds one block's activations: keep each block's input, then run it again."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

Loss: TypeAlias = Callable[[], tuple[Tensor, Tensor | None]]
"""Runs the model. Returns the loss, or a tensor with the loss's gradient at it."""
Call: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


def _hidden_of(output: Any) -> Tensor:
    hidden: Tensor = output[0] if isinstance(output, tuple) else output
    return hidden


def forward(loss: Loss, blocks: list[nn.Module]) -> tuple[list[Call], Tensor]:
    """Each block's arguments, and the gradient of the loss at the last block's output."""
    calls: list[Call] = []
    last: list[Tensor] = []

    def record(module: Any, args: Any, kwargs: Any) -> None:
        torch.set_grad_enabled(False)
        others = {name: value for name, value in kwargs.items() if name != "hidden_states"}
        calls.append((args or (kwargs["hidden_states"],), others))

    def start_graph(module: Any, args: Any, output: Any) -> Any:
        torch.set_grad_enabled(True)
        last.append(_hidden_of(output).detach().requires_grad_())
        return (last[0], *output[1:]) if isinstance(output, tuple) else last[0]

    hooks = [block.register_forward_pre_hook(record, with_kwargs=True) for block in blocks]
    hooks.append(blocks[-1].register_forward_hook(start_graph))
    try:
        with torch.enable_grad():
            end, gradient = loss()
            return calls, torch.autograd.grad(end, last[0], gradient)[0]
    finally:
        for hook in hooks:
            hook.remove()


def again(block: nn.Module, call: Call) -> tuple[Tensor, Tensor]:
    """The block's input, and its output with a graph."""
    args, kwargs = call
    with torch.enable_grad():
        hidden = args[0].detach().requires_grad_()
        return hidden, _hidden_of(block(hidden, *args[1:], **kwargs))
