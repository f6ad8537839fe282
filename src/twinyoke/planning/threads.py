"""How many of this machine's threads to plan for."""

import functools
import os
from typing import Any

import numpy  # noqa: F401  (It loads the BLAS that is asked.)
from threadpoolctl import ThreadpoolController


@functools.cache
def _libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def blas_threads() -> int:
    """As many as BLAS would use, so that `OMP_NUM_THREADS` and threadpoolctl steer twinyoke too."""
    return min((library.get_num_threads() for library in _libraries()), default=0) or os.cpu_count() or 1
