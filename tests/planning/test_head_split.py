import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinyoke.planning import load_machine, plan_attention
from twinyoke.planning.head_split import scores
from twinyoke.planning.machine import Machine

PAPER = {"heads": 16, "dim": 64, "tokens": 4096, "window": 64}


def gaudi(**changes):
    content = load_machine("gaudi1").model_dump()
    content["accelerators"][0].update(changes)
    return Machine.model_validate(content)


def test_gaudi_balances_at_the_papers_four_window_heads():
    report = plan_attention(**PAPER, causal=False, machine="gaudi1")
    assert report.chosen.window_heads == 4
    for split in report.candidates:
        vector = split.window_heads * scores(4096, 64, False) * (4 * 64 + 3) / 2.31e12
        matrix = split.linear_heads * 4096 * 8 * 64**2 / 13.37e12
        assert split.seconds == pytest.approx(5e-6 + max(vector, matrix))
        assert ("TPC" in split.bound) == (vector > matrix)


def test_outer_products_move_to_an_idle_vector_engine():
    splits = plan_attention(**PAPER, machine="gaudi1").candidates
    shares = [split.outer_product_share for split in splits]
    assert shares[0] > 0.2 and shares == sorted(shares, reverse=True) and shares[8] == 0


def test_engines_that_share_cores_add_their_times():
    engines = [
        engine.model_dump() | {"units": 8} for engine in load_machine("gaudi1").accelerators[0].engines
    ]
    report = plan_attention(**PAPER, causal=False, machine=gaudi(engines=engines, shared_cores=True))
    times = [split.seconds for split in report.candidates]
    assert times[8] == pytest.approx((times[0] + times[16]) / 2 + 5e-6)
    assert report.chosen.window_heads == 0 and "share its cores" in report.notes[0]


def test_slow_memory_bounds_the_time():
    report = plan_attention(**PAPER, machine=gaudi(memory_bandwidth=1e9))
    for split in report.candidates:
        assert split.seconds == pytest.approx(16 * 4 * 4096 * 64 * 4 / 1e9, rel=1e-3)
    assert "memory" in report.chosen.bound


def test_inputs_beyond_the_cards_memory_are_noted():
    assert "more than Gaudi holds" in plan_attention(**PAPER, batch=100_000, machine="gaudi1").notes[0]


def test_precision_is_the_machines_own_or_allowed():
    assert plan_attention(**PAPER, machine="gaudi2").work.endswith("bfloat16")
    with pytest.raises(ValueError, match=r"rates\.matmul\.float32, only bfloat16"):
        plan_attention(**PAPER, machine="gaudi2", dtype="float32")
    report = plan_attention(**PAPER, machine="gaudi2", dtype="float32", lowest_precision="bfloat16")
    assert report.notes == ["Gaudi 2 computes in bfloat16, as allowed"]


@given(st.integers(1, 40), st.integers(1, 90), st.booleans())
def test_scores_are_counted_as_windows_are_defined(tokens, window, causal):
    pairs = [(i, j) for i in range(tokens) for j in range(tokens)]
    seen = [i - window < j <= i if causal else abs(i - j) <= window // 2 for i, j in pairs]
    assert scores(tokens, window, causal) == sum(seen)
