"""The clock is the test's own, so nothing here depends on speed."""

import itertools
import json
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch

from twinyoke import timing
from twinyoke.bench import attention, comparison, setting
from twinyoke.bench.comparison import Benchmark, Implementation
from twinyoke.models import loading


@pytest.fixture
def bench(cli, monkeypatch):
    clock = SimpleNamespace(perf_counter=partial(next, itertools.count()), sleep=lambda _: None)
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(setting, "Sizes", partial(setting.Sizes, tokens=200, order=90, svd_order=50))
    monkeypatch.setattr(loading, "default_device", lambda: "cpu")
    monkeypatch.setattr(psutil, "cpu_percent", lambda _: 0.0)
    return lambda options: cli(f"bench --rounds 2 {options}")


@pytest.fixture
def compare(monkeypatch):
    """Runs implementations, each given as the seconds of its calls and its error. Returns the calls too."""
    now, calls = [0.0], []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0], sleep=lambda _: None))

    def implementation(name, seconds, error=0.0):
        remaining = iter(seconds)

        def call():
            calls.append(name)
            now[0] += next(remaining)

        return Implementation(name, call, lambda _: error)

    def run(**implementations):
        ours, *peers = (implementation(name, *behaviour) for name, behaviour in implementations.items())
        result = comparison.compare(Benchmark("work", ours, peers, 1e-3), 2, lambda: None, lambda _: None)
        return result, "".join(calls)

    return run


def test_they_take_turns_and_the_first_call_is_kept_apart(compare):
    result, calls = compare(a=[(50, 1, 1)], b=[(1, 9, 9)], c=[(70, 3, 3)])
    assert calls == "abc" * 3 and (result.ours.first_seconds, result.ours.seconds) == (50, 1)
    assert (result.best_peer, result.speedup, result.verdict) == ("c", 3, "faster")


@pytest.mark.parametrize(("ours", "verdict"), [((1, 4, 4), "slower"), ((1, 1, 2.5), "level")])
def test_a_loss_and_a_draw(compare, ours, verdict):
    assert compare(a=[ours], b=[(1, 2, 3)])[0].verdict == verdict


@pytest.mark.parametrize("peer", [[(1,), 0.1], [(1,), float("nan")], [()]], ids=["wrong", "nan", "raises"])
def test_a_faulty_peer_is_not_timed(compare, peer):
    result, calls = compare(a=[(1, 1, 1)], b=peer, c=[(2, 2, 2)])
    assert calls == "abcacac" and result.peers[0].fault and result.best_peer == "c"


def test_every_benchmark_passes_its_check(bench):
    status, out, err = bench("--json")
    results = json.loads(out)["results"]
    assert status == 0 and len(results) == 13
    for result in results:
        assert f"{result['work']} ..." in err and result["verdict"] == "level"
        assert all(
            side["error"] < 1e-4 and len(side["turns"]) == 2 for side in (result["ours"], *result["peers"])
        )


def test_a_wrong_result_is_reported_instead_of_timed(bench, monkeypatch):
    monkeypatch.setattr(attention, "attend", lambda q, k, v, heads: torch.zeros_like(q))
    monkeypatch.setattr(psutil, "cpu_percent", lambda _: 90.0)
    status, out, err = bench("ATTENTION")
    assert status == 3 and out.count("twinyoke was not timed, because its result is wrong") == 4
    assert "1.00x" not in out and "90% busy" in err


def test_the_table(bench):
    status, out, err = bench("fused")
    assert status == 0 and out.count("1.00x level") == 3 and "busy" not in err
    assert "our first call" in out and "--torch-compile adds" in out and "cholesky" not in out
