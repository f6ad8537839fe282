"""Callers' arrays and tensors: conversion, shapes, and NaN."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from twinyoke.arrays import Array, check_size, common_type, is_lazy, require_numbers
from twinyoke.planning.machine import DType

NAMES: dict[str, DType] = {"f": "float32", "d": "float64", "F": "complex64", "D": "complex128"}

_SCAN_ELEMENTS = 1 << 17


def as_array(given: Any, name: str) -> Array:
    """A view where one is possible. The type is not changed yet, so nothing large is allocated."""
    if type(given) is not np.ndarray:
        if is_tensor(given):
            given = _from_tensor(given, name)
        elif is_lazy(given):
            raise ValueError(
                f"{name} is a Dask array, which this would gather in one process; compute it first"
            )
        elif isinstance(given, np.ma.MaskedArray) or hasattr(given, "toarray"):
            raise ValueError(f"{name} is sparse or masked; pass a dense array")
        given = np.asarray(given)
    require_numbers(given, name)
    array: Array = given
    return array


def is_tensor(given: Any) -> bool:
    return "torch" in sys.modules and isinstance(given, sys.modules["torch"].Tensor)


def _from_tensor(tensor: Any, name: str) -> Array:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, which twinyoke.linalg does not give; detach it")
    if tensor.layout != torch.strided or tensor.is_meta:
        raise ValueError(f"{name} is sparse or holds no data; pass a dense tensor")
    if not tensor.is_cpu or tensor.dtype == torch.bfloat16:
        check_size(tuple(tensor.shape), tensor.numel() * max(4, tensor.element_size()))
    array: Array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    return array


def like(result: Array, *given: Any) -> Any:
    """`result` as a tensor on the device of the first tensor in `given`, or unchanged if there is none."""
    for operand in given:
        if is_tensor(operand):
            on_host = sys.modules["torch"].from_numpy(result)
            try:
                return on_host.to(operand.device)
            except TypeError as error:
                raise TypeError(
                    f"the result is {result.dtype}, which {operand.device} cannot hold; "
                    "give every operand a type that it has, such as float32, or move them to the CPU"
                ) from error
    return result


def solve_type(a: Array, b: Array) -> np.dtype[Any]:
    """SciPy's `solve`, unlike its other functions, computes in double precision if both hold integers."""
    return np.dtype(np.float64) if a.dtype.kind in "biu" and b.dtype.kind in "biu" else common_type(a, b)


def square(a: Array, name: str) -> Array:
    a = a if a.ndim >= 2 else np.atleast_2d(a)
    if a.shape[-1] != a.shape[-2]:
        raise ValueError(f"expected a square matrix, but {name} has shape {a.shape}")
    return a


def converted(a: Array, dtype: np.dtype[Any]) -> Array:
    return a if a.dtype == dtype and a.flags.aligned else a.astype(dtype)


def all_finite(a: Array) -> bool:
    return bool(np.count_nonzero(np.isfinite(a)) == a.size)  # For a small array, faster than `all`.


def require_finite(a: Array, name: str) -> Array:
    if not all_finite(a):
        raise ValueError(f"{name} must not contain infs or NaNs")
    return a


def require_nonzero_diagonal(triangle: Array, offset: int = 0) -> None:
    """`offset` is the triangle's first row in the whole matrix, if it is a tile."""
    if np.count_nonzero(diagonal := triangle.diagonal()) < len(triangle):
        place = offset + np.flatnonzero(diagonal == 0)[0]
        raise np.linalg.LinAlgError(f"singular matrix: resolution failed at diagonal {place}")


def require_finite_solution(x: Array) -> Array:
    if not all_finite(x):
        raise np.linalg.LinAlgError(f"the solution overflows {x.dtype}, or the matrix holds infs or NaNs")
    return x


def require_finite_values(values: Array) -> None:
    """For singular values in descending order."""
    if not math.isfinite(values[0]):
        raise np.linalg.LinAlgError(f"the largest singular value overflows {values.dtype}")


def require_finite_triangle(a: Array, lower: bool, name: str, *, unit: bool = False) -> None:
    """Check one triangle of `a` for NaN and inf. With `unit`, its diagonal is not read either."""
    if a.strides[0] < a.strides[1]:
        a, lower = a.T, not lower
    size = len(a)
    height = max(1, _SCAN_ELEMENTS // size)
    for top in range(0, size, height):
        block = a[top : top + height, : top + height] if lower else a[top : top + height, top:]
        if not all_finite(block):
            require_finite(np.tril(block, top - unit) if lower else np.triu(block, int(unit)), name)


def over_batch(
    function: Callable[..., Array], shape: tuple[int, ...], dtype: np.dtype[Any], *arrays: Array
) -> Array:
    """Call `function` on each matrix of the broadcast arrays. An error says which it was."""
    if len(shape) == 2 and 0 not in shape:
        return function(*arrays)
    result = np.empty(shape, dtype)
    arrays = tuple(np.broadcast_to(array, shape[:-2] + array.shape[-2:]) for array in arrays)
    for index in np.ndindex(shape[:-2]) if result.size else ():
        try:
            result[index] = function(*(array[index] for array in arrays))
        except ValueError as error:
            error.args = (f"{error} (matrix {list(index)} of the batch)",)
            raise
    return result
