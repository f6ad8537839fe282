"""The types and sizes that a user's matrix may have. Both the file readers and `linalg` check them."""

import math
import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .memory import free_bytes

Array: TypeAlias = NDArray[Any]

MAX_ELEMENTS = 2**31 - 1
"""The most elements in one matrix, because LAPACK computes offsets in 32 bits."""
_UNCHECKED_BYTES = 32 << 20
"""Up to this size, asking the system for its free memory would take longer than the work."""
_COMPUTED_AS = {
    **dict.fromkeys("?bBhHef", "f"), **dict.fromkeys("iIlLqQnNpPdg", "d"), "F": "F", "D": "D", "G": "D",
}  # fmt: skip
"""From NumPy's character for a type to that of the LAPACK type that it is computed in."""


def require_numbers(a: Array, name: str) -> None:
    if a.dtype.char not in _COMPUTED_AS:
        raise ValueError(f"{name} must hold numbers, not {a.dtype}")


def is_lazy(*given: Any) -> bool:
    """Whether any is a Dask array."""
    arrays = sys.modules.get("dask.array")
    return arrays is not None and any(isinstance(operand, arrays.Array) for operand in given)


def common_type(a: Array, b: Array | None = None) -> np.dtype[Any]:
    """As SciPy chooses: single precision only if it holds both exactly."""
    first = _COMPUTED_AS[a.dtype.char]
    return np.dtype(first) if b is None else np.promote_types(first, _COMPUTED_AS[b.dtype.char])


def check_size(shape: tuple[int, ...], needed_bytes: int) -> None:
    if math.prod(shape[-2:]) > MAX_ELEMENTS:
        raise ValueError(
            f"a matrix of {' x '.join(map(str, shape[-2:]))} is too large: "
            f"LAPACK's 32-bit indices reach {MAX_ELEMENTS:,} elements"
        )
    if needed_bytes > _UNCHECKED_BYTES and needed_bytes > (free := free_bytes()):
        raise MemoryError(
            f"an array of shape {shape} is too large: it needs {needed_bytes / 1e6:,.0f} MB of memory, "
            f"and {free / 1e6:,.0f} MB are free"
        )
