"""The harness, on a clock that only the calls advance."""

from functools import partial
from types import SimpleNamespace

import pytest

from twinyoke import timing
from twinyoke.calibration.experiments import Experiment, run_experiments


@pytest.fixture
def clock(monkeypatch):
    """`clock.spend(name, seconds)` is a call that takes that long, and is noted in `clock.calls`."""

    def spend(name, seconds):
        clock.now += seconds
        clock.calls += name
        return name

    clock = SimpleNamespace(now=0.0, calls="", spend=spend, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)
    return clock


@pytest.mark.parametrize(("budget", "calls"), [(100, "abcabcabc"), (4.5, "abcab"), (0.5, "abc")])
def test_turns_alternate_and_the_budget_spares_the_first_round(clock, budget, calls):
    shares = []
    samples = timing.in_turns([partial(clock.spend, name, 1) for name in "abc"], 3, budget, shares.append)
    assert clock.calls == calls and samples == [[name] * calls.count(name) for name in "abc"]
    assert shares == sorted(shares) and (shares[0], shares[-1]) == (0, 1)


def test_the_first_of_repeated_calls_counts_only_if_it_is_alone(clock):
    durations = iter([5, 1, 2, 3, 20])
    assert timing.median_seconds(lambda: clock.spend("a", next(durations)), 10) == 2
    assert timing.repeat(lambda: clock.spend("b", next(durations)), 10) == [(20, "b")]
    assert len(timing.repeat(partial(clock.spend, "c", 0), 10, most=7)) == 6


def test_queued_calls_share_one_wait(clock):
    run = timing.queued(partial(clock.spend, "c", 1), partial(clock.spend, "w", 4), 3)
    assert (timing.seconds_of(run), clock.calls) == (7, "cccw")


def test_an_experiment_too_long_for_the_budget_is_left_out_with_the_larger_ones(clock):
    sizes = [("a", 1, 0), ("b", 6, 6), ("c", 36, 6), ("d", 216, 6), ("e", 50, 0)]
    experiments = [Experiment(partial(clock.spend, name, seconds), growth) for name, seconds, growth in sizes]
    run_experiments(experiments, 100, lambda _: None)
    assert clock.calls == "abeabe"
