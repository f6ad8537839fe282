"""Run kernels on several threads.

Only one thread pool may be busy, because idle OpenMP workers spin on their cores. So kernels run on
torch's own OpenMP team where there is one, and on short-lived plain threads otherwise.
"""

import contextlib
import ctypes
import functools
import logging
import os
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .codegen.code import CACHE_LINE, Header, round_up
from .codegen.jit import Kernel

log = logging.getLogger("twinyoke")

Team: TypeAlias = Callable[[int, int, int, int], None]
"""GOMP_parallel(function, argument, threads, flags)."""

_IMPORTING_PROCESS = os.getpid()
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_PARALLEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
_ARGUMENT_BYTES = 512
_TASKS_PER_THREAD = 3
_spare_memory: list[ctypes.Array[ctypes.c_char]] = []
"""Scratch for `run_here`, kept because fresh pages cost more than a small tile."""


class Job(NamedTuple):
    kernel: Kernel
    tasks: int
    arguments: tuple[Any, ...]
    keep: object = None
    """Whatever must stay alive for the addresses in `arguments` to hold."""


def token_span(tokens: int, tile: int, max_span: int, pieces: int, threads: int) -> int:
    """Tokens in a task, in whole tiles, for work that is already cut into `pieces` along other dimensions.

    Each task repacks its operand, so tokens are cut only to fit `max_span` or to give every thread work.
    """
    wanted = -(-_TASKS_PER_THREAD * threads // pieces) if threads > 1 else 1
    spans = max(-(-tokens // max_span), min(wanted, tokens // 64))
    return int(round_up(-(-tokens // spans), tile))


def run(jobs: Sequence[Job], threads: int) -> None:
    """Run independent jobs. Threads take tasks in order, and pass from job to job with no barrier."""
    threads = min(threads, sum(job.tasks for job in jobs))
    if threads == 0:
        return
    per_worker = max(job.kernel.scratch_bytes for job in jobs)
    # A thread gets a new worker number in each job, so each job has scratch memory of its own.
    scratch = np.empty(len(jobs) * threads * per_worker + CACHE_LINE, np.uint8)
    aligned = -(-scratch.ctypes.data // CACHE_LINE) * CACHE_LINE
    kernel = address = 0
    blocks = []
    for number, job in enumerate(reversed(jobs)):
        header = Header(0, 0, job.tasks, aligned + number * threads * per_worker, per_worker, kernel, address)
        blocks.append(block := ctypes.create_string_buffer(packed((*header, *job.arguments))))
        kernel, address = job.kernel.address, ctypes.addressof(block)
    launch(kernel, address, threads)


def packed(record: tuple[Any, ...]) -> bytes:
    words = flatten(record)
    return struct.pack("".join(["d" if type(word) is float else "q" for word in words]), *words)


def launch(kernel: int, address: int, threads: int, team: Team | None = None) -> None:
    """`address` holds the packed arguments. `team` is for a caller whose busy pool is not torch's."""
    if threads == 1:
        _ENTRY(kernel)(address)
    elif parallel := team or _torch_team(os.getpid(), "torch._C" in sys.modules):
        parallel(kernel, address, threads, 0)
    else:
        _run_on_plain_threads(lambda: _ENTRY(kernel)(address), threads)


def run_here(kernel: Kernel, words: Sequence[int]) -> None:
    """One launch on this thread, with as little Python as can be: tile tasks contend for the GIL."""
    try:
        memory = _spare_memory.pop()
    except IndexError:
        memory = ctypes.create_string_buffer(0)
    if len(memory) < (size := _ARGUMENT_BYTES + kernel.scratch_bytes + CACHE_LINE):
        memory = ctypes.create_string_buffer(size)
    address = ctypes.addressof(memory)
    scratch = round_up(address + _ARGUMENT_BYTES, CACHE_LINE)
    struct.pack_into(f"{len(Header._fields) + len(words)}q", memory, 0, 0, 0, 1, scratch, 0, 0, 0, *words)
    _ENTRY(kernel.address)(address)
    _spare_memory.append(memory)


def flatten(record: tuple[Any, ...]) -> list[Any]:
    words = []
    for field in record:
        if isinstance(field, tuple):
            words += flatten(field)
        else:
            words.append(field)
    return words


def _run_on_plain_threads(work: Callable[[], None], threads: int) -> None:
    helpers = []
    try:
        for _ in range(threads - 1):
            helper = threading.Thread(target=work)
            helper.start()
            helpers.append(helper)
        work()
    finally:
        # Even after Ctrl-C: the helpers write to memory that the caller is about to free.
        for helper in helpers:
            helper.join()


@functools.cache
def _torch_team(process: int, torch_loaded: bool) -> Team | None:
    """GOMP_parallel of the OpenMP runtime that torch is linked to, if it is safe to call."""
    if not torch_loaded:
        return None
    if process != _IMPORTING_PROCESS or _forked_without_exec():
        log.info("twinyoke: using plain threads, because OpenMP hangs in a forked process")
        return None
    team = team_of(ctypes.CDLL(sys.modules["torch._C"].__file__))
    if team is None:
        log.info("twinyoke: using plain threads, because this build of torch has no GNU OpenMP interface")
    return team


def team_of(library: ctypes.CDLL) -> Team | None:
    """The OpenMP threads of a library, if it is linked to a runtime with GNU's interface."""
    return _PARALLEL(("GOMP_parallel", library)) if hasattr(library, "GOMP_parallel") else None


def _forked_without_exec() -> bool:
    """Linux's PF_FORKNOEXEC flag, which also reveals a fork from before this module was imported."""
    with contextlib.suppress(OSError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & 0x40)
    return False
