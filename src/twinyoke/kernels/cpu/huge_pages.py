"""Make large buffers cheaper to fill and to stream through."""

import ctypes
import functools
import mmap
import sys

import numpy as np
from numpy.typing import NDArray

from .codegen.code import CACHE_LINE

_HUGE_PAGE = 2 << 20


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def prefer_huge_pages(address: int, size: int) -> None:
    """Faulting in 4 KB pages can cost as much as a linear-time kernel itself. This is only advice."""
    start = -(-address // _HUGE_PAGE) * _HUGE_PAGE
    length = (address + size - start) // _HUGE_PAGE * _HUGE_PAGE
    if sys.platform == "linux" and length > 0:
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def aligned_zeros(size: int) -> NDArray[np.uint8]:
    """Bytes that start on a cache line; or if there are enough of them, on a huge page."""
    alignment = _HUGE_PAGE if size >= 2 * _HUGE_PAGE else CACHE_LINE
    memory = np.zeros(size + alignment, np.uint8)
    start = -memory.ctypes.data % alignment
    prefer_huge_pages(memory.ctypes.data + start, size)
    return memory[start : start + size]
