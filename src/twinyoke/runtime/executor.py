"""Run a program: a thread for each unit of each lane, taking the ready step with the longest path first."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from twinyoke.arrays import Array
from twinyoke.devices import host
from twinyoke.devices.device import Device
from twinyoke.files import STOP_SIGNALS
from twinyoke.planning.graph import Region
from twinyoke.planning.program import HOST, Program, Step
from twinyoke.planning.readiness import Readiness
from twinyoke.planning.simulator import Slot

from . import cores


def execute(
    program: Program,
    arrays: Mapping[str, Array],
    devices: Sequence[Device] = (),
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    progress: Callable[[float], None] | None = None,
    *,
    operations: Mapping[str, Callable[..., None]] | None = None,
) -> list[Slot]:
    """Returns when each step ran, by `time.perf_counter`. `settings` gives further options to an op, and
    `operations` further ops to the host.

    After a failing step or Ctrl-C no step starts, those in flight end, and the exception is raised.
    """
    buffers: dict[tuple[int, Region], Any] = {}  # The devices' copies, by place.
    op_settings, host_operations = settings or {}, operations or {}

    def view(region: Region) -> Array:
        return arrays[region.array][slice(*region.rows), slice(*region.columns)]

    def perform(step: Step) -> None:
        place, region = step.place, step.region
        if region is None:
            return
        if task := step.task:
            options, regions = {**dict(task.options), **op_settings.get(task.op, {})}, (region, *task.reads)
            if place == HOST:
                operation = host_operations.get(task.op) or getattr(host, task.op)
                operation(*map(view, regions), **options)
            else:
                tiles = [buffers[place, operand] for operand in regions]
                devices[place].compute(task.op, tiles, options, step.precision)
        elif step.kind == "download":
            devices[place].download(buffers[place, region], view(region))
        else:
            buffers.pop((place, region), None)
            if step.kind == "upload":
                buffers[place, region] = devices[place].upload(view(region))

    try:
        return run_steps(program, perform, progress)
    finally:
        buffers.clear()  # A traceback would keep the devices' memory alive.


def run_steps(
    program: Program, perform: Callable[[Step], None], progress: Callable[[float], None] | None = None
) -> list[Slot]:
    """Like `execute`, with `perform` carrying out each step. The calling thread serves the first lane."""
    return _WorkerPool(program, perform, progress).run()


class _WorkerPool:
    """The calling thread is the first worker. Others start when there is a step that nobody is free for."""

    def __init__(
        self, program: Program, perform: Callable[[Step], None], progress: Callable[[float], None] | None
    ) -> None:
        self.program, self.perform, self.progress = program, perform, progress
        self.lock = threading.Lock()
        self.wake = {lane: threading.Condition(self.lock) for lane in program.lanes}
        self.readiness = Readiness(program, lambda number: perform(program.steps[number]))
        self.started = dict.fromkeys(program.lanes, 0)
        self.free = dict.fromkeys(program.lanes, 0)
        self.helpers: list[threading.Thread] = []
        self.performing: set[int] = set()
        self.slots: list[Slot] = []
        self.failure: BaseException | None = None
        self.total, self.done = sum(step.seconds for step in program.steps), 0.0

    def run(self) -> list[Slot]:
        lane = next(iter(self.program.lanes))
        self.started[lane] = self.free[lane] = 1
        with self._deferring_interrupts():
            self._work(lane, 0)
            for helper in self.helpers:
                if helper.ident:
                    helper.join()
        if self.failure:
            raise self.failure
        return self.slots

    @contextlib.contextmanager
    def _deferring_interrupts(self) -> Iterator[None]:
        """Defer signals to stop, except inside a step. Raised in `threading`, one could leave a lock held."""
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}

        def handle(number: int, frame: Any) -> None:
            try:
                previous[number](number, frame)
            except BaseException as error:
                self.failure = error
                if threading.get_ident() in self.performing:
                    self.performing.discard(threading.get_ident())
                    raise

        try:
            for number in previous:
                signal.signal(number, handle)
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _work(self, lane: str, unit: int, parent_core: int | None = None) -> None:
        try:
            cores.leave(parent_core)
            slot = None
            while (number := self._next(lane, slot)) is not None:
                start = time.perf_counter()
                self.performing.add(threading.get_ident())
                try:
                    self.perform(self.program.steps[number])
                finally:
                    self.performing.discard(threading.get_ident())
                slot = Slot(number, unit, start, time.perf_counter())
        except BaseException as error:
            with self.lock:
                if self.failure is None or isinstance(error, KeyboardInterrupt):
                    self.failure = error
                self._wake_all()

    def _wake_all(self) -> None:
        for condition in self.wake.values():
            condition.notify_all()

    def _next(self, lane: str, ended: Slot | None) -> int | None:
        readiness = self.readiness
        with self.lock:
            if ended and not self.failure:
                self.slots.append(ended)
                self.free[lane] += 1
                readiness.finish(ended.step)
                if self.progress:
                    self.done += self.program.steps[ended.step].seconds
                    self.progress(self.done / self.total)
            while not self.failure and readiness.unfinished:
                number = readiness.take(lane) if readiness.ready[lane] else None
                if number is not None:
                    self.free[lane] -= 1
                self._wake_or_start_workers()
                if number is not None:
                    return number
                self.wake[lane].wait()
            self._wake_all()
            return None

    def _wake_or_start_workers(self) -> None:
        for lane, ready in self.readiness.ready.items():
            if ready:
                self.wake[lane].notify(len(ready))
            while len(ready) > self.free[lane] and self.started[lane] < self.program.lanes[lane]:
                parent_core = cores.current() if self.total > cores.WORTH_MOVING else None
                args = lane, self.started[lane], parent_core
                helper = threading.Thread(target=self._work, args=args, name=f"twinyoke {lane}", daemon=True)
                self.helpers.append(helper)
                self.started[lane] += 1
                self.free[lane] += 1
                helper.start()
