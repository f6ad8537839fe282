"""Run a list of jobs one after another, in a single parallel region.

A thread that finds no task left in a job waits until every thread that entered the job has left it. Nothing
waits for a thread that has not arrived, so the result is the same if some start late or never.
"""

import ctypes
import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..codegen import jit
from ..codegen.code import CACHE_LINE, Code, Header, Word, round_up
from ..codegen.values import I64, Variable
from ..huge_pages import aligned_zeros
from ..target import Target
from ..threads import Job, flatten, launch, packed

_SPINS = 2000
"""About 30 microseconds. After that a waiting thread yields, in case the other needs its core."""


class OutputOffset(int):
    """An argument that is an address within a run's output, given as bytes from its start."""


class _Entry(NamedTuple):
    """Comes before each job's header and arguments."""

    kernel: Word
    words: Word
    """To the next entry."""
    threads_left: Word


class _Arguments(NamedTuple):
    first: Word
    stop: Word
    """The addresses between which the entries lie."""
    yield_function: Word


@dataclass(frozen=True)
class Driver:
    def emit(self, code: Code) -> None:
        arguments = code.arguments(_Arguments)
        address = Variable(arguments.first)
        for _ in code.repeat_while(lambda: address < arguments.stop):
            entry, words = code.entry(_Entry, address.get(), 0), code.pointer(address.get(), I64)
            header = words + len(_Entry._fields)
            left, entered = (
                words + _Entry._fields.index("threads_left"),
                header + Header._fields.index("next_worker"),
            )
            code.call_kernel(entry.kernel, header)
            left.take_next()
            spins = Variable(code.integer(0))
            # `left` is read first: if it then equals `entered`, no thread was inside at that moment.
            for _ in code.repeat_while(lambda: left.acquire() < entered.acquire()):
                code.pause()
                spins.set(spins + 1)
                code.call_if_given((spins > _SPINS).select(arguments.yield_function, 0))
            address.set(address + entry.words * 8)


@functools.cache
def _yield_function() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)


class JobList:
    """Jobs with their arguments packed once. It owns their counters, so one thread may run it at a time."""

    def __init__(self, jobs: Sequence[Job], threads: int, target: Target) -> None:
        self._jobs, self._threads, self._driver = jobs, threads, jit.load(Driver(), target)
        per_worker = max(job.kernel.scratch_bytes for job in jobs)
        self._scratch = aligned_zeros(threads * per_worker)
        scratch = self._scratch.ctypes.data
        records = [
            flatten((Header(0, 0, job.tasks, scratch, per_worker, 0, 0), job.arguments)) for job in jobs
        ]
        # The first record is the driver's own. Each starts on a cache line, since its counters are contended.
        words = [0] * 2 * (CACHE_LINE // 8)
        first = len(words)
        for job, record in zip(jobs, records, strict=True):
            used = len(_Entry._fields) + len(record)
            size = round_up(used, CACHE_LINE // 8)
            words += [*_Entry(job.kernel.address, size, 0), *record, *[0] * (size - used)]
        self._words = aligned_zeros(8 * len(words)).view(np.int64)
        self._address = self._words.ctypes.data
        arguments = _Arguments(self._address + 8 * first, self._address + 8 * len(words), _yield_function())
        start = len(Header._fields)
        words[start : start + len(arguments)] = arguments
        self._outputs = [place for place, word in enumerate(words) if type(word) is OutputOffset]
        self._initial = np.frombuffer(packed(tuple(words)), np.int64)

    def run(self, output: int = 0) -> None:
        self._words[:] = self._initial
        for place in self._outputs:
            self._words[place] += output
        launch(self._driver.address, self._address, self._threads)
