"""Launches that are worked out once and repeated, for callers that meet the same ops again and again."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from .codegen.code import CACHE_LINE, Header, round_up
from .threads import Job, Team, launch, packed

_ARGUMENT_BYTES = 1024
_MAX_KEPT = 4096

MakeJobs = Callable[[Callable[[int], int]], Sequence[Job]]
"""Takes a function that gives the address of so many bytes of workspace. Its jobs run one after another."""


class _Launch(NamedTuple):
    job: Job
    threads: int
    arguments: bytes


class Replayer:
    """Owns the arguments, scratch and workspace of its launches, so one thread may use it at a time."""

    def __init__(self, team: Team | None) -> None:
        self._team = team
        self._kept: dict[Hashable, list[_Launch]] = {}
        self._memory = {"arguments": np.empty(_ARGUMENT_BYTES, np.uint8)}
        self._arguments = self._memory["arguments"].data
        self._address = self._memory["arguments"].ctypes.data

    def run(self, key: Hashable, make_jobs: MakeJobs, threads: int) -> None:
        """`make_jobs` is called only if the key is new."""
        launches = self._kept.get(key)
        if launches is None:
            jobs = make_jobs(lambda size: self._reserve("workspace", size))
            scratch = self._reserve("scratch", threads * max(job.kernel.scratch_bytes for job in jobs))
            launches = []
            for job in jobs:
                header = Header(0, 0, job.tasks, scratch, job.kernel.scratch_bytes, 0, 0)
                launches.append(_Launch(job, min(threads, job.tasks), packed((*header, *job.arguments))))
            if len(self._kept) >= _MAX_KEPT:
                self._kept.clear()
            self._kept[key] = launches
        for job, count, arguments in launches:
            self._arguments[: len(arguments)] = arguments
            launch(job.kernel.address, self._address, count, self._team)

    def _reserve(self, name: str, size: int) -> int:
        if name not in self._memory or self._memory[name].size < size + CACHE_LINE:
            self._kept.clear()  # The launches kept point into the buffer that is being replaced.
            self._memory[name] = np.empty(size + size // 4 + CACHE_LINE, np.uint8)
        return int(round_up(self._memory[name].ctypes.data, CACHE_LINE))
