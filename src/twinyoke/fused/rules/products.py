"""Matrix products."""

from typing import Any

import torch
from torch import Tensor

from ..nodes import BadOperands, Node, Unfusable, broadcast, cast, operand, product, transposed
from .registry import Squeezed, rule


def _plus(x: Node, addend: Node, dtype: torch.dtype) -> Node:
    if addend.dtype != dtype or broadcast(x.shape, addend.shape) != x.shape:
        raise BadOperands("what it adds does not fit")
    return x + cast(addend, x.dtype)


@rule("matmul", "__matmul__", spaces=[torch, Tensor, torch.linalg])
def _matmul(input: Node, other: Node) -> Node | Squeezed:
    if not isinstance(other, Node):
        raise BadOperands("its operand is no tensor")
    result = cast(product(input, transposed(other) if len(other.shape) > 1 else other), input.dtype)
    if len(other.shape) == 1:
        return Squeezed(result, -1)
    return Squeezed(result, -2) if len(input.shape) == 1 and len(other.shape) > 2 else result


def _stacked(rank: int, name: str, adding: str) -> None:
    def multiply(a: Node, b: Node) -> Node:
        if not len(a.shape) == len(b.shape) == rank or a.shape[:-2] != b.shape[:-2]:
            raise BadOperands("its shapes do not fit")
        return product(a, transposed(b))

    def add_product(input: Node, a: Node, b: Node, *, beta: float = 1, alpha: float = 1) -> Node:
        result = multiply(a, b)
        if beta != 1 or alpha == 0:
            raise Unfusable("it is fused only with a beta of 1 and an alpha other than 0")
        scaled = result if alpha == 1 else result * operand(alpha, a.dtype)
        return cast(_plus(scaled, input, a.dtype), a.dtype)

    rule(name)(lambda input, mat2: cast(multiply(input, mat2), input.dtype))
    rule(adding)(add_product)


_stacked(2, "mm", "addmm")
_stacked(3, "bmm", "baddbmm")


@rule()
def _linear(input: Node, weight: Node, bias: Node | None = None) -> Node:
    if len(weight.shape) != 2:
        raise BadOperands("its weight is no matrix")
    result = product(input, weight)
    return cast(result if bias is None else _plus(result, bias, input.dtype), input.dtype)


@rule()
def _einsum(equation: Any, *operands: Any) -> Node | Squeezed:
    """Only what is a matmul: "...ik,...kj->...ij" or "...ik,...jk->...ij", in any letters."""
    a, b, result = [*str(equation).replace(" ", "").replace("->", ",").split(","), "", ""][:3]
    letters = a.replace("...", ".") + result[-1:]
    if len(operands) == 2 and len(set(letters)) == len(letters) > 2 and (a[-2:] + result[-1:]).isalpha():
        for tail, arrange in ((a[-1] + result[-1], transposed), (result[-1] + a[-1], lambda x: x)):
            fits = all(
                len(x.shape) >= len(indices) - 3 if "..." in indices else len(x.shape) == len(indices)
                for x, indices in zip(operands, (a, b), strict=True)
            )
            if fits and result[:-1] == a[:-1] and b in (tail, a[:-2] + tail):
                return cast(product(operands[0], arrange(operands[1])), operands[0].dtype)
    raise Unfusable("it is fused only where it is a matrix product in the operands' own order")
