"""The CPU kernels need weights contiguous along the depth. Other weights are copied, and the copy cached.

A checksum tells whether a weight has changed, because torch's version counter misses writes through `.data`
and NumPy, and inference tensors have none.
"""

import threading
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from twinyoke.kernels.cpu import checksum, threads
from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.target import Target

_MOST_SPREAD = 4
"""A view whose elements span more than this many times their own bytes is quicker packed than checked."""
_kept = WeakIdKeyDictionary()
"""For each live storage: a map from a view's offset, shape, strides and type to its checksum and copy."""
_lock = threading.Lock()


def packed(weight: Tensor, copy: Callable[[Tensor], Tensor], keep: bool, target: Target) -> Tensor:
    """`copy(weight)`, cached if `keep`. A batch of matrices is rarely constant, so it is never cached."""
    once = weight[tuple(slice(None if stride else 1) for stride in weight.stride()[:-1])]
    span = 1 + sum((size - 1) * stride for size, stride in zip(once.shape, once.stride(), strict=True))
    if not keep or once.shape[:-2].numel() > 1 or span > _MOST_SPREAD * once.numel():
        return copy(once).expand(weight.shape)
    storage, key = once.untyped_storage(), (once.storage_offset(), once.shape, once.stride(), once.dtype)
    sums = checksums(once.data_ptr(), span * once.itemsize, target)
    with _lock:
        views = _kept.setdefault(storage, {})
        known, result = views.pop(key, (None, None))
    if known != sums:
        result = None  # Frees the old copy first.
        result = copy(once)
    with _lock:
        views[key] = sums, result
        while len(views) > 1 and sum(kept_copy.nbytes for _, kept_copy in views.values()) > storage.nbytes():
            del views[next(iter(views))]
    return result.expand(weight.shape)  # type: ignore[no-any-return]


def checksums(address: int, size: int, target: Target) -> bytes:
    pieces = -(-size // checksum.PIECE_BYTES)
    sums = np.empty((pieces, checksum.SUM_WORDS), np.int32)
    job = threads.Job(jit.load(checksum.Checksum(), target), pieces, (address, size, sums.ctypes.data))
    threads.run([job], torch.get_num_threads())
    return sums.tobytes()
