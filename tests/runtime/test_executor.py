import json
import os
import signal
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from matrices import MODELS, factor_ratio, positive_definite
from support import run_python
from threadpoolctl import threadpool_limits
from toy_machines import toy

from twinyoke import linalg
from twinyoke.devices import host
from twinyoke.planning import Plan, plan_cholesky
from twinyoke.runtime import cores, record
from twinyoke.runtime.executor import execute

A = positive_definite(96)


class Buffer(np.ndarray):
    pass


class Counting:
    """A device in NumPy that knows how much of its memory is in use."""

    def __init__(self, before=lambda kind: None):
        self.before, self.buffers, self.peak, self.uploads = before, [], 0, 0

    def used(self):
        return sum(buffer().nbytes for buffer in self.buffers if buffer() is not None)

    def upload(self, tile):
        self.before("upload")
        buffer = tile.copy().view(Buffer)
        self.buffers.append(weakref.ref(buffer))
        self.peak, self.uploads = max(self.peak, self.used()), self.uploads + 1
        return buffer

    def download(self, buffer, tile):
        self.before("download")
        tile[...] = buffer

    def compute(self, op, tiles, options, precision):
        self.before("compute")
        getattr(host, op)(*tiles, **options)


def run(devices, model="overlap", memory=1e9, cores=2):
    machine = toy(host=9.0, cores=cores, transfer=0.1, accelerators=len(devices), memory=memory)
    plan = Plan(model=model, refinement=6, accelerators=len(devices))
    program, factor = plan_cholesky(len(A), machine=machine, plan=plan).schedule.program, np.zeros_like(A)
    return program, execute(program, {"source": A, "factor": factor}, devices), factor


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("model", MODELS)
def test_a_matrix_larger_than_the_devices_never_overfills_one(model, count):
    delays = np.random.default_rng(0)
    devices = [Counting(lambda _: time.sleep(delays.random() * 1e-3)) for _ in range(count)]
    program, slots, factor = run(devices, model, memory=A.nbytes / 6)
    assert factor_ratio(A, factor) < 30
    assert all(0 < device.peak <= A.nbytes / 6 and device.used() == 0 for device in devices)
    assert sum(device.uploads for device in devices) == sum(step.kind == "upload" for step in program.steps)
    assert len(slots) == sum(step.lane is not None for step in program.steps)


def test_a_transfer_runs_while_a_product_does():
    computing, moved = threading.Event(), threading.Event()

    def before(kind):
        if kind == "compute":
            computing.set()
            assert moved.wait(20)
        elif kind == "upload" and computing.wait(0.3):  # Not for ever: the product may need a later upload.
            moved.set()

    run([Counting(before)])
    assert moved.is_set()


def test_the_critical_path_goes_first():
    program, slots, _ = run([], cores=1)
    names = [program.steps[slot.step].name for slot in slots]
    second_factor = [i for i, name in enumerate(names) if name == "factor"][1]
    assert names[:second_factor].count("update") < 15  # The first round has 15.


@pytest.mark.parametrize("failing", ["upload", "compute", "download"])
def test_a_failing_step_stops_the_run_and_frees_everything(failing):
    calls, threads = [], threading.active_count()

    def before(kind):
        calls.append(kind)
        if kind == failing and calls.count(kind) == 2:
            raise RuntimeError("broken")

    with pytest.raises(RuntimeError, match="broken"):
        run([Counting(before)])
    assert calls.count(failing) == 2
    assert threading.active_count() == threads
    assert factor_ratio(A, run([Counting()])[2]) < 30


def test_ctrl_c_stops_the_run():
    calls, threads = [], threading.active_count()

    def before(kind):
        if kind == "compute":
            calls.append(kind)
            if len(calls) == 1:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run([Counting(before)])
    finally:
        signal.signal(signal.SIGINT, previous)
    assert len(calls) < 10 and threading.active_count() == threads


def test_the_thread_count_follows_blas():
    with threadpool_limits(1), record() as recording:
        linalg.cholesky(A, plan=Plan(refinement=4))
    assert recording.runs[0]._program.lanes == {"host": 1}


def test_calls_from_threads_and_from_a_forked_child():
    run_python("""
        import os, sys
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np
        from twinyoke import linalg
        from twinyoke.planning.threads import blas_threads
        a, threads = np.eye(300) + 1, blas_threads()
        def right(_=None):
            u = linalg.cholesky(a, plan=linalg.Plan(refinement=4))
            return np.allclose(u.T @ u, a)
        assert all(ThreadPoolExecutor(4).map(right, range(24))) and blas_threads() == threads
        if (child := os.fork()) == 0:
            os._exit(not right())
        assert os.waitpid(child, 0)[1] == 0
        assert "torch" not in sys.modules
    """)


def test_a_trace_has_each_lane_predicted_beside_measured(tmp_path):
    shares = []
    with record(lambda work, share: shares.append(share)) as recording:
        linalg.cholesky(A, devices=["cpu"], plan=Plan(model="blocked", refinement=4))
    recording.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert {"cpu compute", "cpu upload", "cpu download"} < tracks
    for kind in ("measured", "predicted"):
        assert sum(event.get("cat") == kind and event["name"] == "update" for event in events) == 10
    assert recording.runs[0].steps["cpu compute"] == 10
    assert shares[0] == 0 and shares[-1] == 1 and len(shares) > 20


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a thread its core")
def test_a_worker_that_leaves_a_core_is_not_pinned():
    allowed = os.sched_getaffinity(0)
    assert cores.current() in allowed
    cores.leave(cores.current())
    assert os.sched_getaffinity(0) == allowed
    try:
        os.sched_setaffinity(0, {min(allowed)})
        cores.leave(min(allowed))
        assert os.sched_getaffinity(0) == {cores.current()} == {min(allowed)}
    finally:
        os.sched_setaffinity(0, allowed)


def test_ctrl_c_while_a_thread_starts_waits_for_it(monkeypatch):
    start, started = threading.Thread.start, []

    def interrupted(thread):
        signal.raise_signal(signal.SIGINT)
        start(thread)
        started.append(thread)

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            linalg.cholesky(np.eye(64), devices=["cpu"], plan=linalg.Plan(model="overlap", refinement=4))
    finally:
        restored = signal.signal(signal.SIGINT, previous)
    assert started and not any(thread.is_alive() for thread in started)
    assert restored is signal.default_int_handler
