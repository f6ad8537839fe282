"""Which step goes next. The simulator and the runtime share this, so that they follow one policy."""

import heapq
from collections.abc import Callable

from .program import Program


class Readiness:
    def __init__(self, program: Program, passed: Callable[[int], None]) -> None:
        """`passed` is called with each step that needs no lane, as soon as its dependencies have ended."""
        self._program, self._passed = program, passed
        self._waiting = [len(step.after) for step in program.steps]
        self.ready: dict[str, list[tuple[float, int]]] = {lane: [] for lane in program.lanes}
        self.unfinished = len(program.steps)
        self._release([number for number, count in enumerate(self._waiting) if not count])

    def take(self, lane: str) -> int:
        return heapq.heappop(self.ready[lane])[1]

    def finish(self, number: int) -> None:
        self._release(self._freed_by(number))

    def _freed_by(self, number: int) -> list[int]:
        self.unfinished -= 1
        freed = []
        for later in self._program.followers[number]:
            self._waiting[later] -= 1
            if not self._waiting[later]:
                freed.append(later)
        return freed

    def _release(self, due: list[int]) -> None:
        while due:
            number = due.pop()
            if (lane := self._program.steps[number].lane) is None:
                self._passed(number)
                due += self._freed_by(number)
            else:
                heapq.heappush(self.ready[lane], (-self._program.remaining[number], number))
