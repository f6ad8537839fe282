"""SciPy's LAPACK on views, without copies and without the GIL."""

import ctypes
import functools
from typing import Any

import numpy as np

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}


@functools.cache
def _routine(name: str, kind: str) -> Any:
    from scipy.linalg import cython_lapack  # Here, because a llama.cpp program would carry it for nothing.

    full = _PREFIXES[kind] + ("lanhe" if name == "lansy" and kind.isupper() else name)
    capsule = cython_lapack.__pyx_capi__[full]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    norm = ctypes.c_float if kind in "fF" else ctypes.c_double
    return ctypes.CFUNCTYPE(norm if name == "lansy" else None)(pointer_of(capsule, name_of(capsule)))


def call(name: str, dtype: np.dtype[Any], *arguments: Any) -> Any:
    """Pass every argument by reference.

    Integers go as 64 bits. On a little-endian machine that suits a library of either integer width.
    """
    references: list[Any] = []
    for argument in arguments:
        if isinstance(argument, int):
            references.append(ctypes.byref(ctypes.c_int64(argument)))
        elif isinstance(argument, str):
            references.append(argument.encode())
        else:
            references.append(ctypes.c_void_p(argument.ctypes.data))
    return _routine(name, dtype.char)(*references)
