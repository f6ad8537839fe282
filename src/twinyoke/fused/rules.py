"""The torch functions that can be fused, as expressions. Parameters have torch's names.

Each result is rounded to its type as torch rounds it, and each formula has torch's gradient at its corners.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .nodes import (
    Misfit,
    Node,
    Operand,
    Unfusable,
    apply,
    as_type,
    broadcast,
    cast,
    expand,
    leaf,
    operand,
    product,
    promoted,
    reduce,
    transposed,
    where,
    working,
)  # fmt: skip

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[Any, Callable[..., Any]] = {}
IN_PLACE: set[Any] = set()
ALIASING: set[Callable[..., Any]] = set()
"""Rules whose torch function returns its very operand when there is nothing to do."""
NEEDS_DEVICE: set[Callable[..., Any]] = set()
"""Rules that are first given the device of their operands, or None."""


class Squeezed(NamedTuple):
    node: Node
    dim: int


class Extreme(NamedTuple):
    """The result of max or min along the row, whose indices no kernel finds."""

    values: Node | Squeezed


def rule(*names: str, spaces: Sequence[Any] = (torch, Tensor, F, torch.special)) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for name in names or [function.__name__.lstrip("_")]:
            changing = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
            for space in spaces:
                RULES.update(
                    {getattr(space, own): function for own in (name, changing) if hasattr(space, own)}
                )
                IN_PLACE.update([getattr(space, changing)] if hasattr(space, changing) else [])
        return function

    return register


def _real(x: Node) -> Node:
    if not x.dtype.is_floating_point:
        raise Misfit(f"it is fused only for floats, not {x.dtype}")
    return cast(x, working(x.dtype))


def _quotient_type(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


# Arithmetic


def _arithmetic(name: str, a: Operand, b: Operand, alpha: float = 1) -> Node:
    dtype = _quotient_type(promoted(a, b)) if name == "div" else promoted(a, b)
    has_bool = any(isinstance(x, bool) or getattr(x, "dtype", None) == torch.bool for x in (a, b))
    if dtype == torch.bool or (name == "sub" and has_bool):
        raise Misfit("it is not fused for bools")
    if isinstance(alpha, float) and not dtype.is_floating_point:
        raise Misfit("its alpha is no integer")
    right = operand(b, dtype) if alpha == 1 else operand(b, dtype) * operand(alpha, dtype)
    return cast(apply(name, operand(a, dtype), right), dtype)


@rule("add", "__add__", "__radd__")
def _add(input: Operand, other: Operand, *, alpha: float = 1) -> Node:
    return _arithmetic("add", input, other, alpha)


@rule("sub", "subtract", "__sub__")
def _sub(input: Operand, other: Operand, *, alpha: float = 1) -> Node:
    return _arithmetic("sub", input, other, alpha)


@rule("rsub", "__rsub__")
def _rsub(input: Operand, other: Operand) -> Node:
    return _arithmetic("sub", other, input)


@rule("mul", "multiply", "__mul__", "__rmul__")
def _mul(input: Operand, other: Operand) -> Node:
    return _arithmetic("mul", input, other)


@rule("div", "divide", "true_divide", "__truediv__", "__div__")
def _div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode:
        raise Unfusable("it is not fused with a rounding mode")
    return _arithmetic("div", input, other)


@rule("__rtruediv__", "__rdiv__")
def _rdiv(input: Operand, other: Operand) -> Node:
    return _arithmetic("div", other, input)


@rule()
def _maximum(input: Node, other: Node) -> Node:
    return _arithmetic("maximum", input, other)


@rule()
def _minimum(input: Node, other: Node) -> Node:
    return _arithmetic("minimum", input, other)


@rule("pow", "__pow__")
def _pow(input: Node, exponent: float) -> Node:
    if not isinstance(input, Node) or not isinstance(exponent, (int, float)) or not 0 < abs(exponent) <= 64:
        raise Unfusable("it is fused only for a Python number from -64 to 64, other than 0, as the exponent")
    x, size = _real(input), abs(exponent)
    if size == 0.5:
        result = apply("sqrt", x)
    elif size % 1:
        base = where(apply("eq", x, -math.inf), math.inf, x)
        at_zero = apply("eq", x, 0.0)
        result = apply("exp", apply("log", where(at_zero, 1.0, base)) * operand(size, x.dtype))
        result = where(at_zero, 0.0, result)
    else:
        result = x
        for bit in f"{int(size):b}"[1:]:
            result = result * result * x if bit == "1" else result * result
    return cast(result if exponent > 0 else 1.0 / result, input.dtype)


@rule()
def _square(input: Node) -> Node:
    return _mul(input, input)


@rule("clamp", "clip", "clamp_min")
def _clamp(input: Node, min: "Operand | None" = None, max: "Operand | None" = None) -> Node:
    if min is None and max is None:
        raise Misfit("it has no limit")
    for limit, name in ((min, "maximum"), (max, "minimum")):
        if limit is not None:
            dtype = promoted(input, limit)
            if dtype == torch.bool:
                raise Misfit("it is not fused for bools")
            x, bound = operand(input, dtype), operand(limit, dtype)
            inside = x >= bound if name == "maximum" else x <= bound
            input = cast(where(inside, x, apply(name, x, bound)), dtype)
    return input


@rule()
def _clamp_max(input: Node, max: Operand) -> Node:
    return _clamp(input, max=max)


def _signed(name: str) -> Callable[[Node], Node]:
    def unary(input: Node) -> Node:
        if input.dtype == torch.bool:
            raise Misfit("it is not fused for bools")
        return cast(apply(name, operand(input, input.dtype)), input.dtype)

    return unary


def _rounding(name: str) -> Callable[[Node], Node]:
    return lambda input: cast(apply(name, _real(input)), input.dtype)


def _function(formula: Callable[[Node], Node]) -> Callable[[Node], Node]:
    def unary(input: Node) -> Node:
        dtype = _quotient_type(input.dtype)
        return cast(formula(operand(input, dtype)), dtype)

    return unary


def _primitive(name: str) -> Callable[[Node], Node]:
    return _function(lambda x: apply(name, x))


def _erf(x: Node) -> Node:
    if x.dtype == torch.float64:
        raise Unfusable("the kernels' erf has only float32's precision")
    return apply("erf", x)


rule("neg", "negative", "__neg__")(_signed("neg"))
rule("abs", "absolute", "__abs__")(_signed("abs"))
rule("erf")(_function(_erf))
rule("rsqrt")(_function(lambda x: 1.0 / apply("sqrt", x)))
rule("reciprocal")(_function(lambda x: 1.0 / x))
for _name in ("floor", "ceil", "round"):
    rule(_name)(_rounding(_name))
for _name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid"):
    rule(_name)(_primitive(_name))


# Activations


def _clipped(x: Node, low: Operand, high: Operand) -> Node:
    return where(x <= low, low, where(x >= high, high, x))


def _softened(x: Node, threshold: Operand = 20.0) -> Node:
    """log(1 + e^x), with no overflow that could reach a gradient."""
    return where(x > threshold, x, apply("log1p", apply("exp", where(x > threshold, 0.0, x))))


def _exponential_unit(x: Node, alpha: Operand, exponent: Node) -> Node:
    return where(x > 0.0, x, apply("expm1", where(x > 0.0, 0.0, exponent)) * alpha)


@rule()
def _relu(input: Node) -> Node:
    x = _real(input)
    return cast(where(x <= 0.0, 0.0, x), input.dtype)


@rule()
def _leaky_relu(input: Node, negative_slope: float = 0.01) -> Node:
    x = _real(input)
    return cast(where(x > 0.0, x, x * operand(negative_slope, x.dtype)), input.dtype)


@rule()
def _hardtanh(input: Node, min_val: float = -1.0, max_val: float = 1.0) -> Node:
    if min_val > max_val:
        raise Misfit("its limits are in the wrong order")
    x = _real(input)
    return cast(_clipped(x, operand(min_val, x.dtype), operand(max_val, x.dtype)), input.dtype)


@rule()
def _gelu(input: Node, approximate: str = "none") -> Node:
    x = _real(input)
    if approximate == "tanh":  # (1 + tanh y) / 2 is sigmoid(2y), which does not cancel.
        return cast(x * apply("sigmoid", (x + x * x * x * 0.044715) * math.sqrt(8 / math.pi)), input.dtype)
    if approximate != "none":
        raise Misfit("its approximation is unknown")
    return cast(x * 0.5 * (_erf(x * math.sqrt(0.5)) + 1.0), input.dtype)


@rule()
def _elu(input: Node, alpha: float = 1.0) -> Node:
    x = _real(input)
    return cast(_exponential_unit(x, operand(alpha, x.dtype), x), input.dtype)


@rule()
def _celu(input: Node, alpha: float = 1.0) -> Node:
    if alpha == 0:
        raise Misfit("its alpha is 0")
    x = _real(input)
    scale = operand(alpha, x.dtype)
    return cast(_exponential_unit(x, scale, x / scale), input.dtype)


@rule()
def _softplus(input: Node, beta: float = 1.0, threshold: float = 20.0) -> Node:
    x = _real(input)
    scale = operand(beta, x.dtype)
    return cast(_softened(x * scale, operand(threshold, x.dtype)) / scale, input.dtype)


def _activation(name: str, formula: Callable[[Node], Node]) -> None:
    rule(name)(lambda input: cast(formula(_real(input)), input.dtype))


_activation("silu", lambda x: x * apply("sigmoid", x))
_activation("mish", lambda x: x * apply("tanh", _softened(x)))
_activation("selu", lambda x: _exponential_unit(x, 1.6732632423543772, x) * 1.0507009873554805)
_activation("relu6", lambda x: _clipped(x, 0.0, 6.0))
_activation("hardsigmoid", lambda x: _clipped(x + 3.0, 0.0, 6.0) / 6.0)
_activation("hardswish", lambda x: x * _clipped(x + 3.0, 0.0, 6.0) / 6.0)
_activation("logsigmoid", lambda x: -_softened(-x, 40.0))
_activation("softsign", lambda x: x / (apply("abs", x) + 1.0))


@rule("dropout", spaces=[F])
def _dropout(input: Node, p: float = 0.5, training: bool = True) -> Node:
    if not 0 <= p <= 1 or (training and p):
        raise Unfusable("the kernels draw no random numbers")
    return input


# Masks and integers


def _comparison(name: str, swap: bool) -> Callable[[Node, Operand], Node]:
    def compare(input: Node, other: Operand) -> Node:
        dtype = promoted(input, other)
        held = torch.int32 if dtype == torch.bool else working(dtype)
        sides = [cast(as_type(x, dtype), held) for x in (input, other)]
        return apply(name, *(sides[::-1] if swap else sides))

    return compare


def _bitwise(name: str) -> Callable[[Node, Operand], Node]:
    def combine(input: Node, other: Operand) -> Node:
        dtype = promoted(input, other)
        if dtype.is_floating_point:
            raise Misfit("it is not for floats")
        if "shift" in name and (dtype == torch.bool or other not in range(8 * dtype.itemsize)):
            raise Unfusable("it is fused only for a shift by a Python number below the type's width")
        return apply(name, as_type(input, dtype), as_type(other, dtype))

    return combine


def _logical(name: str) -> Callable[[Node, Node], Node]:
    return lambda input, other: apply(name, cast(input, torch.bool), cast(other, torch.bool))


for _name, _primitive_name in {
    "lt": "lt",
    "le": "le",
    "gt": "lt",
    "ge": "le",
    "eq": "eq",
    "ne": "ne",
}.items():
    rule(_name, f"__{_name}__")(_comparison(_primitive_name, _name != _primitive_name))
for _name in ("and", "or", "xor"):
    rule(f"bitwise_{_name}", f"__{_name}__", f"__r{_name}__")(_bitwise(f"bitwise_{_name}"))
    rule(f"logical_{_name}")(_logical(f"bitwise_{_name}"))
for _name in ("left", "right"):
    rule(f"bitwise_{_name}_shift", f"__{_name[0]}shift__")(_bitwise(f"bitwise_{_name}_shift"))


@rule("bitwise_not", "__invert__")
def _bitwise_not(input: Node) -> Node:
    if input.dtype.is_floating_point:
        raise Misfit("it is not for floats")
    return apply("bitwise_not", input)


@rule()
def _logical_not(input: Node) -> Node:
    return apply("bitwise_not", cast(input, torch.bool))


def _filling(value: Operand, dtype: torch.dtype) -> Node:
    if isinstance(value, (int, float)) and dtype != torch.bool:
        limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
        if not limits.min <= value <= limits.max and (math.isfinite(value) or not dtype.is_floating_point):
            raise Misfit(f"its value does not fit {dtype}")
    return as_type(value, dtype)


@rule("where", spaces=[torch])
def _where(condition: Node, input: Operand, other: Operand) -> Node:
    if condition.dtype != torch.bool:
        raise Misfit("its condition is not boolean")
    dtype = promoted(input, other)
    return where(condition, _filling(input, dtype), _filling(other, dtype))


@rule("where", spaces=[Tensor])
def _where_else(input: Node, condition: Node, other: Operand) -> Node:
    return _where(condition, input, other)


@rule()
def _masked_fill(input: Node, mask: Node, value: Operand) -> Node:
    if mask.dtype != torch.bool or (isinstance(value, Node) and value.shape):
        raise Misfit("its mask is not boolean, or its value is no number")
    return where(mask, _filling(value, input.dtype), input)


def _triangle(name: str) -> None:
    def keep(device: torch.device, input: Node, diagonal: int = 0) -> Node:
        if len(input.shape) < 2:
            raise Misfit("it needs two dimensions")
        rows, columns = (torch.arange(size, device=device) for size in input.shape[-2:])
        ahead, limit = leaf(columns) - leaf(rows[:, None]), as_type(diagonal, torch.int64)
        return where(ahead <= limit if name == "tril" else ahead >= limit, input, as_type(0, input.dtype))

    NEEDS_DEVICE.add(rule(name)(keep))


_triangle("tril")
_triangle("triu")


# Casts and constants


@rule("to", spaces=[Tensor])
def _to(own_device: torch.device, input: Node, *args: Any, dtype: Any = None, device: Any = None) -> Node:
    for item in (*args, device):
        if isinstance(item, (Node, torch.dtype)):
            dtype = getattr(item, "dtype", item)
        elif item is not None and item != own_device and item != str(own_device):
            raise Unfusable("it moves or copies the tensor")
    return cast(input, dtype or input.dtype)


@rule("type", "type_as", spaces=[Tensor])
def _type(input: Node, other: Any) -> Node:
    if not isinstance(other, (Node, torch.dtype)):
        raise Unfusable("it is fused only for a dtype")
    return cast(input, getattr(other, "dtype", other))


def _casting(dtype: torch.dtype) -> Callable[[Node], Node]:
    return lambda input: cast(input, dtype)


for _name in ("float", "double", "half", "bfloat16", "bool", "short", "int", "long"):
    ALIASING.add(rule(_name, spaces=[Tensor])(_casting(getattr(torch, _name))))
rule("clone")(lambda input: input)


@rule("full", spaces=[torch])
def _full(size: Sequence[int], fill_value: float, *, dtype: Any = None, device: Any = None) -> Node:
    if not size or not all(isinstance(own, int) and own > 0 for own in size):
        raise Unfusable("it has no elements")
    return expand(_filling(fill_value, dtype or promoted(fill_value, fill_value)), tuple(size))


def _constant(name: str, number: float) -> None:
    def filled(*size: Any, dtype: Any = None, device: Any = None) -> Node:
        return _full(size[0] if size and not isinstance(size[0], int) else size, number, dtype=dtype)

    rule(name, spaces=[torch])(filled)
    rule(f"{name}_like")(lambda input, *, dtype=None: _full_like(input, number, dtype=dtype))


@rule()
def _full_like(input: Node, fill_value: float, *, dtype: Any = None) -> Node:
    return expand(_filling(fill_value, dtype or input.dtype), input.shape)


_constant("zeros", 0.0)
_constant("ones", 1.0)


# Along the row


def _along_row(input: Node, dim: Any, dtype: Any = None) -> Node:
    """`input` in its working type, if `dim` is its last dimension."""
    dims = dim if isinstance(dim, (tuple, list)) else [dim]
    if any(isinstance(own, int) and not -len(input.shape) <= own < len(input.shape) for own in dims):
        raise Misfit("it has no such dimension")
    if len(dims) != 1 or dims[0] not in (-1, len(input.shape) - 1):
        raise Unfusable("only reductions over the last dimension are fused")
    return _real(cast(input, dtype or input.dtype))


def _reduced(x: Node, dtype: torch.dtype, keepdim: bool) -> Node | Squeezed:
    return cast(x, dtype) if keepdim else Squeezed(cast(x, dtype), -1)


def _average(x: Node, correction: float = 0) -> Node:
    return reduce("sum", x) / operand(max(x.width - correction, 0), x.dtype)


@rule()
def _sum(input: Node, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Node | Squeezed:
    return _reduced(reduce("sum", _along_row(input, dim, dtype)), dtype or input.dtype, keepdim)


@rule()
def _mean(input: Node, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Node | Squeezed:
    return _reduced(_average(_along_row(input, dim, dtype)), dtype or input.dtype, keepdim)


@rule()
def _amax(input: Node, dim: Any = (), keepdim: bool = False) -> Node | Squeezed:
    return _reduced(reduce("amax", _along_row(input, dim)), input.dtype, keepdim)


@rule()
def _amin(input: Node, dim: Any = (), keepdim: bool = False) -> Node | Squeezed:
    return _reduced(-reduce("amax", -_along_row(input, dim)), input.dtype, keepdim)


@rule()
def _max(input: Node, dim: Any = None, keepdim: bool = False) -> Node | Extreme:
    return _maximum(input, dim) if isinstance(dim, Node) else Extreme(_amax(input, dim, keepdim))


@rule()
def _min(input: Node, dim: Any = None, keepdim: bool = False) -> Node | Extreme:
    return _minimum(input, dim) if isinstance(dim, Node) else Extreme(_amin(input, dim, keepdim))


def _root(x: Node) -> Node:
    """With a gradient of 0 at 0, as torch's norms have."""
    return where(apply("eq", x, 0.0), 0.0, apply("sqrt", where(apply("eq", x, 0.0), 1.0, x)))


def _spread(finish: Callable[[Node], Node]) -> Callable[..., Node | Squeezed]:
    def spread(
        input: Node, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
    ) -> Node | Squeezed:
        x = _along_row(input, None if isinstance(dim, bool) else dim)
        centred = x - _average(x)
        variance = _average(centred * centred, unbiased if correction is None else correction)
        return _reduced(finish(variance), input.dtype, keepdim)

    return spread


rule("var")(_spread(lambda x: x))
rule("std")(_spread(_root))


@rule("norm", spaces=[torch, Tensor])
def _norm(
    input: Node, p: Any = "fro", dim: Any = None, keepdim: bool = False, out: Any = None, dtype: Any = None
) -> Node | Squeezed:
    if p not in (2, "fro") or out is not None:
        raise Unfusable("only the Euclidean norm is fused")
    x = _along_row(input, dim, dtype)
    return _reduced(_root(reduce("sum", x * x)), dtype or input.dtype, keepdim)


@rule()
def _normalize(input: Node, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Any = None) -> Node:
    norm = _norm(input, p, dim, True, out)
    assert isinstance(norm, Node)
    return _div(input, _clamp(norm, eps))


@rule()
def _logsumexp(input: Node, dim: Any, keepdim: bool = False) -> Node | Squeezed:
    x = _along_row(input, dim)
    top = reduce("amax", x)
    top = where(apply("eq", apply("abs", top), math.inf), 0.0, top)
    return _reduced(apply("log", reduce("sum", apply("exp", x - top))) + top, input.dtype, keepdim)


@rule()
def _softmax(input: Node, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Node:
    x = _along_row(input, dim, dtype)
    weights = apply("exp", x - reduce("amax", x))
    result = weights / reduce("sum", weights)
    result.scores = x
    return cast(result, dtype or input.dtype)


@rule()
def _log_softmax(input: Node, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Node:
    x = _along_row(input, dim, dtype)
    x = x - reduce("amax", x)
    return cast(x - apply("log", reduce("sum", apply("exp", x))), dtype or input.dtype)


def _normed(input: Node, centre: bool, shape: Sequence[int], eps: float, *affine: Node | None) -> Node:
    if len(shape) > 1:
        raise Unfusable("only norms over the last dimension are fused")
    x = _along_row(input, -1)
    given = [own for own in affine if own is not None]
    if tuple(shape) != x.shape[-1:] or any(own.shape != tuple(shape) for own in given):
        raise Misfit("its shapes do not fit")
    if len({own.dtype for own in given}) > 1 or any(own.dtype not in (input.dtype, x.dtype) for own in given):
        raise Misfit("its types differ")
    x = x - _average(x) if centre else x
    x = x * (1.0 / apply("sqrt", _average(x * x) + operand(eps, x.dtype)))
    for name, own in zip(("mul", "add"), affine, strict=False):
        x = x if own is None else apply(name, x, cast(own, x.dtype))
    return cast(x, input.dtype)


@rule()
def _layer_norm(
    input: Node, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Node:
    return _normed(input, True, normalized_shape, eps, weight, bias)


@rule()
def _rms_norm(input: Node, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Node:
    eps = torch.finfo(_real(input).dtype).eps if eps is None else eps
    return _normed(input, False, normalized_shape, eps, weight)


# Products


def _plus(x: Node, addend: Node, dtype: torch.dtype) -> Node:
    if addend.dtype != dtype or broadcast(x.shape, addend.shape) != x.shape:
        raise Misfit("what it adds does not fit")
    return x + cast(addend, x.dtype)


@rule("matmul", "__matmul__", spaces=[torch, Tensor, torch.linalg])
def _matmul(input: Node, other: Node) -> Node | Squeezed:
    if not isinstance(other, Node):
        raise Misfit("its operand is no tensor")
    result = cast(product(input, transposed(other) if len(other.shape) > 1 else other), input.dtype)
    if len(other.shape) == 1:
        return Squeezed(result, -1)
    return Squeezed(result, -2) if len(input.shape) == 1 and len(other.shape) > 2 else result


def _stacked(rank: int, name: str, adding: str) -> None:
    def multiply(a: Node, b: Node) -> Node:
        if not len(a.shape) == len(b.shape) == rank or a.shape[:-2] != b.shape[:-2]:
            raise Misfit("its shapes do not fit")
        return product(a, transposed(b))

    def add_product(input: Node, a: Node, b: Node, *, beta: float = 1, alpha: float = 1) -> Node:
        result = multiply(a, b)
        if beta != 1 or alpha == 0:
            raise Unfusable("it is fused only with a beta of 1 and an alpha other than 0")
        return cast(
            _plus(result if alpha == 1 else result * operand(alpha, a.dtype), input, a.dtype), a.dtype
        )

    rule(name)(lambda input, mat2: cast(multiply(input, mat2), input.dtype))
    rule(adding)(add_product)


_stacked(2, "mm", "addmm")
_stacked(3, "bmm", "baddbmm")


@rule()
def _linear(input: Node, weight: Node, bias: Node | None = None) -> Node:
    if len(weight.shape) != 2:
        raise Misfit("its weight is no matrix")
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
                len(x.shape) >= len(own) - 3 if "..." in own else len(x.shape) == len(own)
                for x, own in zip(operands, (a, b), strict=True)
            )
            if fits and result[:-1] == a[:-1] and b in (tail, a[:-2] + tail):
                return cast(product(operands[0], arrange(operands[1])), operands[0].dtype)
    raise Unfusable("it is fused only where it is a matrix product in the operands' own order")


ALIASING.update([_to, _type, _dropout])
NEEDS_DEVICE.add(_to)
