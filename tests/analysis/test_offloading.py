from pathlib import Path

import numpy as np
import pytest

import twinyoke.linalg
from twinyoke.analysis import analyze
from twinyoke.planning import load_machine

EXAMPLES = Path(__file__).parents[2] / "examples"
KERNELS = Path(__file__).with_name("kernels.c")
ASCEND = {"machine": "kunpeng920-ascend910", "lowest_precision": "float16"}
N, D = 8192, 1024


def pieces(result):
    holders = {task.within for task in result.tasks}
    return [task for task in result.tasks if task.id not in holders]


def pipeline(**options):
    return analyze(EXAMPLES / "pipeline.c", values={"n": N, "d": D}, **(ASCEND | options))


@pytest.mark.parametrize(("name", "refinement"), [("cholesky_recursive.c", 4), ("cholesky_blocked.c", None)])
def test_updates_are_offloaded_and_factorisations_stay(name, refinement):
    result = analyze(EXAMPLES / name, values={"n": 16384}, refinement=refinement, **ASCEND)
    places = {(task.name, task.kind, task.engine) for task in pieces(result)}
    assert places - {("gemm", "matmul", "Ascend 910 cube")} == {
        ("syrk", "matmul", "Ascend 910 cube"),
        ("potrf", "factor", None),
        ("trsm", "triangular", None),
    }
    assert result.speedup > 2 and result.bound.startswith("trsm on Kunpeng 920")
    assert any("computed in float16" in note for note in result.notes)


def test_nothing_loses_precision_unless_allowed():
    result = analyze(EXAMPLES / "cholesky_blocked.c", values={"n": 16384}, machine=ASCEND["machine"])
    assert (result.chosen, result.speedup, result.bytes_moved) == ([], 1, 0)
    assert "--lowest-precision" in next(task.reason for task in result.tasks if task.name == "syrk")


@pytest.mark.parametrize(("refinement", "leaves"), [(1, 1), (2, 2), (3, 4), (8, 8)])
def test_recursion_is_unfolded_by_level(refinement, leaves):
    result = analyze(
        EXAMPLES / "triangular_solver.c", values={"n": 4096, "m": 512}, refinement=refinement, **ASCEND
    )
    assert sorted(task.name for task in pieces(result)) == ["halves"] * leaves + ["update"] * (leaves - 1)
    assert result.total.flops == 4096**2 * 512 and result.refinement == leaves
    offloaded = sum(task.total.flops for task in pieces(result) if task.engine)
    assert offloaded == result.total.flops * (1 - 1 / leaves)


@pytest.mark.parametrize(
    ("name", "values"),
    [("cholesky_recursive.c", {}), ("cholesky_blocked.c", {}), ("triangular_solver.c", {"m": 2048})],
)
def test_the_printed_call_runs(name, values):
    result = analyze(EXAMPLES / name, values={"n": 2048} | values, refinement=2, **ASCEND)
    (call,) = [task.call for task in result.tasks if task.call]
    assert ('"blocked", refinement=8' if "blocked" in name else '"recursive", refinement=2') in call
    a = np.random.default_rng(0).random((64, 64))
    a = a + a.T + 64 * np.eye(64)
    got = eval(call, {"twinyoke": twinyoke, "a": a, "b": a, "devices": ["cpu"]})
    np.testing.assert_allclose(np.tril(a) @ got if values else got @ got.T, a)


def test_data_that_stays_on_the_device_is_not_charged():
    result = pipeline()
    offloaded = {task.name for task in pieces(result) if task.engine}
    assert offloaded == {"standardise", "dense", "relu", "softmax"}
    # The samples, means, scales and weights go up. One column comes down.
    assert result.bytes_moved == 4 * (N * D + 2 * D + 2 * D * D + N)
    assert result.bytes_moved == sum(flow.bytes for flow in result.flows if flow.is_moved)
    reasons = {task.name: task.reason for task in result.tasks}
    assert "printf at line 58" in reasons["pipeline"] and "8,192 launches" in reasons["smooth"]


def test_the_simulated_time_is_the_sum_that_the_search_minimised():
    result, link = pipeline(), load_machine(ASCEND["machine"]).accelerators[0].link
    moving = sum(link.latency + flow.bytes / link.bandwidth for flow in result.flows if flow.is_moved)
    working = sum(task.device_seconds if task.engine else task.host_seconds for task in pieces(result))
    assert result.seconds == result.least_seconds == pytest.approx(moving + working)
    assert result.speedup == pytest.approx(result.host_seconds / result.seconds)
    assert {task.op for task in result.graph.tasks} >= {"dense", "smooth"}


def test_a_time_loop_goes_whole_and_its_arrays_cross_once(analyzed):
    text = KERNELS.read_text().replace("double", "float").replace("0.2 *", "0.2f *")
    result = analyzed(text, options={"entry": "jacobi_2d", **ASCEND}, n=4000)
    assert [task.name for task in result.tasks if task.id in result.chosen] == ["jacobi_2d"]
    assert result.bytes_moved == 4 * (4000**2 - 4 + 4 * 3998 + 2 * 3998**2)
    assert all(task.reason == "it is part of jacobi_2d" for task in pieces(result))


def test_a_task_that_would_save_less_than_its_transfers_stays(analyzed):
    text = "void f(int n, float *x) { for (int i = 0; i < n; i++) x[i] *= 2; }"
    result = analyzed(text, options=ASCEND, n=10**8)
    assert not result.chosen and "moving its data would take 0.032 s" in result.tasks[0].reason


def test_the_memory_budget_is_kept():
    one_layer = 4 * (2 * N * D + D * D)
    result = pipeline(device_memory=one_layer)
    dense = [task for task in result.tasks if task.name == "dense"]
    assert sorted(task.place for task in dense) == ["device", "host"]
    assert "the budget is" in next(task.reason for task in dense if task.place == "host")
    too_small = pipeline(device_memory=one_layer - 1)
    assert not any(task.engine for task in too_small.tasks if task.name == "dense")
    two = pipeline(device_memory=one_layer, accelerators=2)
    assert two.accelerators == 2 and all(task.engine for task in two.tasks if task.name == "dense")


def test_accelerators_that_buy_nothing_are_not_used():
    result = analyze(EXAMPLES / "cholesky_blocked.c", values={"n": 16384}, accelerators=8, **ASCEND)
    assert result.accelerators == 1
    for none in (pipeline(accelerators=0), pipeline(machine="local")):
        assert not none.chosen and none.tasks[0].reason == "there is no accelerator to use"


def test_a_stopped_search_says_so_and_gives_its_bound():
    best, stopped = pipeline(), pipeline(time_limit=1e-9)
    assert stopped.least_seconds <= best.seconds < stopped.seconds
    assert any("the search stopped" in note for note in stopped.notes)


def test_host_time_follows_the_profile_of_the_host():
    """In this profile, one core does 1e9 dependent additions a second, a quarter of the host's rate."""
    machine = load_machine(Path(__file__).parents[1] / "planning" / "machine_format_4.json")
    result = analyze(KERNELS, entry="cholesky", values={"n": 600}, machine=machine)
    chains, divisions = (600**3 - 600) / 6 / 1e9, 600**2 / 2 * 1e-8  # No division takes 10 ns there.
    assert chains < result.host_seconds < chains + divisions
    assert not any("assumed" in note for note in result.notes)
    assert any("assumed" in note for note in pipeline().notes)
