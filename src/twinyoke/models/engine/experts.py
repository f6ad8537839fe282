"""A mixture of experts as two products, for any module that uses transformers' `ExpertsInterface`.

Its own code loops over the experts that were chosen, which a trace of one token cannot follow. Here a token
keeps a row for each of its choices, so all that lies between the two products is ordinary elementwise work.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..mapped import parameters_of, stored_rows
from ..subclassing import stock_class
from .graph import Projection
from .intercepting import current_interceptor

WEIGHTS = ("gate_up_proj", "down_proj")
WATCHER = "twinyoke_watcher"
"""An attribute that the search sets. For each of `WEIGHTS`, it has a forward hook for that product."""


def is_experts(module: Any) -> bool:
    attributes = vars(module)
    is_plain = attributes.get("has_gate") and not attributes.get("has_post_expert_norm")
    return bool(is_plain) and "is_transposed" in attributes and set(WEIGHTS) <= parameters_of(module).keys()


def projection_of(module: Any, module_name: str, name: str) -> Projection:
    return Projection(f"{module_name}.{name}", getattr(module, name), module.is_transposed)


def mixture(
    module: Any, x: Tensor, choices: Tensor, weights: Tensor,
    multiply: Callable[[Tensor, str], Tensor],
    look_up: Callable[[Tensor, Tensor], Tensor] = lambda table, rows: table[rows],
) -> Tensor:  # fmt: skip
    """`multiply` takes [tokens, 1 or choices, inputs] and the name of a weight to [tokens, choices,
    outputs]."""

    def linear(inputs: Tensor, name: str) -> Tensor:
        result = multiply(inputs, name)
        return result + look_up(getattr(module, f"{name}_bias"), choices) if module.has_bias else result

    results = linear(module._apply_gate(linear(x[:, None], WEIGHTS[0])), WEIGHTS[1])
    terms = zip(results.unbind(1), weights[..., None].unbind(1), strict=True)
    return functools.reduce(torch.add, (result * weight for result, weight in terms))


def grouped_product(x: Tensor, projection: Projection, choices: Tensor) -> Tensor:
    """The reference, which has gradients."""
    rows, order = x.expand(*choices.shape, -1).flatten(0, 1), choices.flatten().argsort()
    counts, weight = choices.flatten().bincount().tolist(), projection.weight
    parts = [
        F.linear(part, (weight[expert].T if projection.transposed else weight[expert]).to(x.dtype))
        for expert, part in enumerate(rows[order].split(counts))
        if len(part)
    ]
    return torch.cat(parts)[order.argsort()].view(*choices.shape, -1)


def stock_result(module: Any, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """By the module's own loop, on a copy that has only the chosen experts, so that no others are read."""
    chosen, renumbered = choices.unique(return_inverse=True)
    twin = object.__new__(stock := stock_class(module))
    vars(twin).update(copy.copy(vars(module)))
    twin._parameters = {name: stored_rows(values, chosen) for name, values in parameters_of(module).items()}
    result: Tensor = inspect.unwrap(stock.forward)(twin, x, renumbered, weights)
    return result


def members(stock: Any) -> dict[str, Any]:
    @functools.wraps(stock.forward)
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        operands = (*args, *kwargs.values())
        if len(operands) == 3 and (interceptor := current_interceptor()):
            return interceptor.experts(module, *operands)
        if not (hooks := vars(module).get(WATCHER)):
            return stock.forward(module, *args, **kwargs)

        def multiply(x: Tensor, name: str) -> Tensor:
            hooks[name](
                module, (x,), result := grouped_product(x, projection_of(module, "", name), operands[1])
            )
            return result

        return mixture(module, operands[0], operands[1], operands[2], multiply)

    return {"forward": forward}
