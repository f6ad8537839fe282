"""The order that `side_by_side` asks of CUDA, on streams that only keep a record."""

import pytest
import torch

from twinyoke.kernels.gpu import streams


class Stream:
    def __init__(self, device=None):
        self.finished = set()
        """The launches that are sure to end before the next one here starts."""

    def record_event(self):
        return set(self.finished)

    def wait_event(self, event):
        self.finished |= event

    def wait_stream(self, other):
        self.wait_event(other.record_event())


@pytest.fixture
def current(monkeypatch):
    history = [Stream()]
    monkeypatch.setattr(streams, "_sides", streams._Sides())
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: history[-1])
    monkeypatch.setattr(torch.cuda, "set_stream", history.append)
    return lambda: history[-1]


@pytest.mark.parametrize("count", [1, 2, 4, 9])
def test_jobs_wait_for_earlier_work_but_not_for_each_other(current, count):
    main, waited = current(), {}
    main.finished.add("inputs")

    def launch(name):
        waited[name] = set(current().finished)
        current().finished.add(name)

    jobs = [[lambda name=(job, step): launch(name) for step in range(2)] for job in range(count)]
    streams.side_by_side(torch.device("cuda"), jobs)
    assert current() is main and main.finished == {"inputs", *waited} and len(waited) == 2 * count
    assert all({"inputs", (job, 0)} <= waited[job, 1] for job in range(count))
    assert all(waited[job, 0] == {"inputs"} for job in range(min(count, 4)))


def test_a_failed_launch_leaves_the_callers_stream_current_and_joined(current):
    main = current()
    with pytest.raises(ZeroDivisionError):
        jobs = [[], [lambda: current().finished.add("started"), lambda: 1 / 0]]
        streams.side_by_side(torch.device("cuda"), jobs)
    assert current() is main and main.finished == {"started"}
