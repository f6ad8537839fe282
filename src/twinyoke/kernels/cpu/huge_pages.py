"""Make large, fresh outputs cheaper to write."""

import ctypes
import functools
import mmap
import sys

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
