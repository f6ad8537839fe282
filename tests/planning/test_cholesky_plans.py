import math
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matrices import MODELS
from toy_machines import toy

from twinyoke.planning import Plan, load_machine, plan_attention, plan_cholesky, profiles
from twinyoke.planning.linalg import cholesky
from twinyoke.planning.linalg.cholesky import CholeskyPlanner, fastest
from twinyoke.planning.linalg.tilings import Factorization, Substitution, Workers
from twinyoke.planning.program import HOST

ASCEND = "kunpeng920-ascend910"


def predict(model, r, machine, accelerators=1, tile=128):
    return plan_cholesky(
        r * tile, machine=machine, plan=Plan(model=model, refinement=r, accelerators=accelerators)
    ).schedule


def kinds(schedule):
    return Counter(step.name for step in schedule.program.steps)


@pytest.mark.parametrize(("r", "blocks", "rounds"), [(4, 10, 6), (8, 84, 14), (16, 680, 30)])
def test_the_papers_blocks_and_rounds(r, blocks, rounds):
    schedule = predict("blocked", r, toy(), accelerators=r * r // 8)
    assert kinds(schedule)["update"] == blocks
    assert schedule.seconds == pytest.approx(rounds)


@pytest.mark.parametrize("r", [2, 4, 8])
@pytest.mark.parametrize("k", [1, 2, 3])
def test_blocked_follows_its_closed_form(r, k):
    rounds = sum(math.ceil((r - j - 1) * (r - j) / 2 / k) for j in range(r - 1))
    expected = r * 3 + r * (r - 1) / 2 * 3 + rounds * 7
    assert predict("blocked", r, toy(host=3.0, product=7.0), k).seconds == pytest.approx(expected)


@pytest.mark.parametrize("r", [2, 4, 16])
def test_recursive_and_iterative_follow_their_closed_forms(r):
    machine = toy(host=0.0, product=0.0, rates={"factor": 1e6, "triangular": 2e6, "offloaded": 5e6})
    n, tile = r * 128, 128
    factors = r * tile**3 / 3 / 1e6
    halves = [(2**j, n // 2 ** (j + 1)) for j in range(r.bit_length() - 1)]
    recursive = factors + sum(count * (half**3 / 2e6 + half**3 / 5e6) for count, half in halves)
    iterative = factors + sum(m * tile**2 / 2e6 + m**2 * tile / 5e6 for m in range(tile, n, tile))
    assert predict("recursive", r, machine).seconds == pytest.approx(recursive)
    assert predict("iterative", r, machine).seconds == pytest.approx(iterative)


def test_each_recursive_product_pays_for_its_own_transfers():
    schedule = predict("recursive", 8, toy(product=0.0, transfer=1.0))
    assert schedule.seconds == pytest.approx(7 * 3)  # Two uploads and a download.


@pytest.mark.parametrize("r", [2, 4, 8])
def test_overlap_reaches_the_critical_path_only_with_enough_cores(r):
    path = r + (r - 1) * 2
    assert predict("overlap", r, toy(host=1.0, cores=64), 0).seconds == pytest.approx(path)
    assert "critical path" in predict("overlap", r, toy(host=1.0, cores=64), 0).bound()
    alone = predict("overlap", r, toy(host=1.0), 0)
    assert alone.seconds == pytest.approx(r + r * (r - 1) / 2 + (r - 1) * r * (r + 1) / 6)
    assert alone.bound().startswith("host cores, busy 100%")


def test_a_tile_goes_up_once_and_down_once_while_there_is_room():
    for model in ("blocked", "overlap"):
        counts = kinds(predict(model, 6, toy(host=9.0)))
        # 15 tiles are updated there, and 15 solved tiles are read there.
        assert (counts["upload"], counts["download"]) == (30, 15)
    assert kinds(predict("overlap", 6, toy(host=9.0, memory=4 * 128 * 128 * 8)))["upload"] > 30


def test_transfers_overlap_products():
    serial = predict("overlap", 8, toy(host=1e3, cores=99, product=0.0)).seconds
    schedule = predict("overlap", 8, toy(host=1e3, cores=99, transfer=1.0))
    counts = kinds(schedule)
    assert schedule.seconds - serial < 0.6 * (counts["update"] + counts["upload"] + counts["download"])


@settings(max_examples=60)
@given(
    st.sampled_from(MODELS), st.integers(1, 700), st.integers(1, 7), st.integers(0, 3), st.integers(1, 5),
    st.sampled_from([0, 1, 90]), st.booleans(),
)  # fmt: skip
def test_any_schedule_respects_order_units_and_memory(model, n, r, k, cores, sides, lower):
    memory = 8 * (5 * (max(n, sides) // r + 33) ** 2 + n * n // 2)
    machine = toy(cores=cores, host=2.0, transfer=0.3, accelerators=3, memory=memory)
    problem = Substitution(n, "float64", sides, lower) if sides else Factorization(n, "float64")
    plan = Plan(model=model, refinement=r, accelerators=k)
    (schedule,) = CholeskyPlanner(problem, machine.host, machine.accelerators, plan).search().values()
    steps, slots = schedule.program.steps, {slot.step: slot for slot in schedule.slots}
    ends, events = [], []
    for number, step in enumerate(steps):
        ready = max((ends[earlier] for earlier in step.after), default=0.0)
        assert not step.lane or slots[number].start >= ready
        ends.append(slots[number].end if step.lane else ready)
        if step.kind in ("upload", "free"):
            events.append((slots[number].start if step.lane else ready, number, step))
    held = [{} for _ in range(3)]
    for _, _, step in sorted(events):
        held[step.place][step.region] = 8 * step.region.elements if step.kind == "upload" else 0
        assert sum(held[step.place].values()) <= memory
    assert not any(sum(sizes.values()) for sizes in held)
    last = {}
    for slot in sorted(schedule.slots, key=lambda slot: slot.start):
        key = steps[slot.step].lane, slot.unit
        assert slot.start >= last.get(key, 0.0)
        last[key] = slot.end


@pytest.mark.parametrize("model", MODELS)
def test_every_model_does_the_same_arithmetic(model):
    for problem in (Factorization(1000, "float64"), Substitution(1000, "complex64", 300, False)):
        tasks = problem.graph(model, 6, Workers(3, 3)).tasks
        total = sum(task.work.operations for task in tasks if task.op != "copy")
        assert total == pytest.approx(problem.whole.operations)


def test_an_engine_gets_no_precision_that_it_lacks_unless_allowed():
    strict = plan_cholesky(32000, machine=ASCEND, plan=Plan(refinement=8))
    assert {option.accelerators for option in strict.candidates} == {0}
    assert "only float16" in strict.notes[0]
    with pytest.raises(ValueError, match="only float16"):
        plan_cholesky(32000, machine=ASCEND, plan=Plan(accelerators=1, lowest_precision="float32"))
    allowed = plan_cholesky(32000, machine=ASCEND, plan=Plan(refinement=8, lowest_precision="float16"))
    assert allowed.chosen.accelerators == 1 and "multiplies in float16" in allowed.notes[0]
    lowered = {(step.name, step.precision) for step in allowed.schedule.program.steps if step.precision}
    assert lowered == {("update", "float16")}
    assert all(step.place != HOST for step in allowed.schedule.program.steps if step.precision)


def test_a_slow_link_keeps_work_on_the_host():
    plan = Plan(refinement=4)
    assert plan_cholesky(512, machine=toy(host=1.0, product=0.01), plan=plan).chosen.accelerators == 1
    slow = toy(host=1.0, product=0.01, transfer=50.0)
    assert plan_cholesky(512, machine=slow, plan=plan).chosen.accelerators == 0


@pytest.mark.parametrize("n", [20, 60, 900, 5000])
def test_the_quick_search_finds_about_the_best_of_the_sweep(n):
    planner = CholeskyPlanner(Factorization(n, "float64"), load_machine().host, (), Plan())
    quick, swept = planner.search(), planner.search(sweep=True)
    assert quick[fastest(quick)].seconds <= 1.03 * swept[fastest(swept)].seconds
    assert len(quick) < len(swept) and (fastest(quick).model == "lapack") == (n < 500)


@pytest.mark.parametrize("n", [8, 96, 128, 160, 192, 224])
def test_the_report_sends_a_small_problem_where_a_call_does(n):
    quick = CholeskyPlanner(Factorization(n, "float64"), load_machine().host, (), Plan()).search()
    assert plan_cholesky(n).chosen.model == fastest(quick).model == "lapack"


def test_plans_for_this_machine_follow_its_threads(monkeypatch):
    def seconds(threads):
        monkeypatch.setattr(profiles, "blas_threads", lambda: threads)
        attention = plan_attention(heads=4, dim=64, tokens=4096, window=64)
        return plan_cholesky(8000, plan=Plan(refinement=8)).chosen.seconds, attention.chosen.seconds

    assert seconds(1) == pytest.approx([2 * time for time in seconds(2)], rel=0.05)


def test_a_winner_at_the_last_level_is_refined_further(monkeypatch):
    monkeypatch.setattr(cholesky, "LEVELS", (1, 2, 4))
    monkeypatch.setattr(cholesky, "_FINEST", (6, 8))
    assert (
        plan_cholesky(32000, machine="kunpeng920-ascend910", plan=Plan(model="overlap")).chosen.refinement
        == 8
    )


def test_a_task_that_cannot_fit_is_named():
    with pytest.raises(ValueError, match=r"one task needs .* card0 has room for 1,000"):
        predict("overlap", 2, toy(memory=1000))


@pytest.mark.parametrize(
    "fields",
    [
        {"model": "fast"},
        {"refinement": 0},
        {"refinement": 65},
        {"accelerators": -1},
        {"lowest_precision": "int8"},
    ],
)
def test_a_bad_plan_is_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        Plan(**fields)
