import json
import statistics

import numpy as np
import pytest
from toy_machines import toy

from twinyoke.planning.linalg.plan import MAX_REFINEMENT
from twinyoke.planning.linalg.tilings import Factorization, Workers
from twinyoke.planning.machine import Link
from twinyoke.planning.network import Cluster, scale_attention, scale_cholesky

INSTANT = Link(bandwidth=1e30, latency=0.0)


@pytest.mark.parametrize("threads", [1, 2, 7, 32])
def test_most_rounds_have_several_updates_for_each_thread(threads):
    tiles = Cluster(threads).tiles(12_000, "float64")
    graph = Factorization(12_000, "float64").graph_over(tiles, "blocked", Workers(1, 1))
    updates = [len(phase) for phase in graph.phases if phase[0].op == "update"]
    assert 3 * threads <= statistics.median(updates) <= 8 * threads


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("room", [1e7, 3e7])
def test_tiles_are_as_large_as_lets_a_task_hold_eight(room, dtype):
    side = Cluster(2, room).tile_side(12_000, dtype)
    assert 8 * side**2 * np.dtype(dtype).itemsize == pytest.approx(room, rel=0.01)


def test_tiles_stay_large_enough_and_few_enough_to_schedule():
    assert Cluster(10_000).tiles(200, "float64") == [(0, 200)]
    assert Cluster(2, 1.0).tile_side(12_000, "float64") >= 256
    assert len(Cluster(10_000).tiles(100_000, "float64")) == MAX_REFINEMENT
    assert len(Cluster(2, 1.0).tiles(10**6, "float64")) <= 128


def test_with_a_free_network_time_falls_from_the_sum_of_the_tasks_to_the_critical_path():
    report = scale_cholesky(4096, 64, INSTANT, "float64", toy(host=1.0, accelerators=0), 4)
    assert [scale.nodes for scale in report.candidates] == [1, 2, 4, 8, 16, 32, 64]
    assert report.candidates[0].seconds == pytest.approx(4 + 6 + 10, abs=0.05)
    assert report.candidates[-1].seconds == pytest.approx(4 + 3 * 2, abs=0.05)


def test_a_slow_network_is_the_bound():
    machine = toy(accelerators=0).model_copy(update={"network": Link(bandwidth=1e6, latency=0.0)})
    one, _, four = scale_cholesky(4096, 4, None, "float64", machine, 8).candidates
    assert one.bytes_moved == 2 * 36 * 512**2 * 8 < four.bytes_moved
    assert "load" in four.bound


def test_the_command_labels_its_figures(cli):
    status, out, _ = cli("plan cholesky --n 8000 --nodes 6 --network 10 --plot p.svg")
    assert status == 0 and "Predicted for" in out and "10 GB/s" in out
    content = json.loads(cli("plan attention --tokens 65536 --nodes 64 --machine gaudi1 --json")[1])
    assert content["figures"] == "predicted" and "assumed to have" in content["notes"][0]
    assert content["candidates"][-1]["nodes"] == 64


def test_only_full_heads_send_more_for_a_longer_input(cli):
    def moved(tokens, full):
        command = f"plan attention --machine gaudi1 --window 64 --tokens {tokens} --full-heads {full}"
        return json.loads(cli(f"{command} --nodes 4 --json")[1])["candidates"][-1]["bytes_moved"]

    assert moved(65536, 0) == moved(655360, 0) > 0
    assert moved(655360, 1) - moved(655360, 0) == 10 * (moved(65536, 1) - moved(65536, 0)) > 0


@pytest.mark.parametrize("options", ["--nodes 65", "--nodes 0", "--network 1", "--nodes 2 --model lapack"])
def test_bad_options_are_named(options, cli):
    status, _, err = cli(f"plan cholesky --n 1000 {options}")
    assert status == 1 and "nodes" in err


def test_bytes_are_those_that_the_ranks_send():
    """By the table in docs/operators/distributed.md, which the ranks' own tests hold to."""
    work = {"heads": 16, "dim": 64, "tokens": 4096, "window": 64, "causal": True, "batch": 1}
    report = scale_attention(4, None, 1, **work, dtype="float32", machine="gaudi1", lowest_precision=None)
    token, state = 2 * 64 * 4, 66 * 64 * 4
    assert "5 window, 11 linear and 1 full" in report.work
    assert report.candidates[-1].bytes_moved == 3 * (5 * 63 * token + 11 * state + 4096 * token // 2)
