import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from twinyoke.planning import Plan, load_machine, plan_svd
from twinyoke.planning.linalg.svd.search import SvdChoice, SvdPlanner
from twinyoke.planning.linalg.svd.shapes import SvdShape
from twinyoke.planning.linalg.tilings import Workers

ASCEND = {"machine": "kunpeng920-ascend910"}


def by_band(report):
    chosen = report.chosen
    alike = (chosen.model, chosen.depth, chosen.refinement)
    found = [
        option for option in report.candidates if (option.model, option.depth, option.refinement) == alike
    ]
    return sorted(found, key=lambda option: option.band)


@pytest.mark.parametrize("vectors", [False, True])
def test_a_wider_band_speeds_stage_1_and_slows_stage_2(vectors):
    report = plan_svd(4000, compute_uv=vectors)
    narrowest, *_, widest = bands = by_band(report)
    assert report.chosen == min(bands, key=lambda option: option.seconds) not in (narrowest, widest)
    assert narrowest.stages["full to band"] > report.chosen.stages["full to band"]
    assert widest.stages["band to bidiagonal"] > report.chosen.stages["band to bidiagonal"]
    assert ("back to the band" in report.chosen.stages) == vectors


def test_lapack_is_chosen_where_it_wins_and_can():
    assert [plan_svd(n).chosen.model for n in (1, 100, 400, 3000)] == ["lapack"] * 3 + ["overlap"]
    assert "lapack" not in {
        option.model for option in plan_svd(24000, plan=Plan(lowest_precision="float32")).candidates
    }


def test_only_a_long_matrix_is_factored_first():
    assert [plan_svd(rows, 2000).chosen.qr_first for rows in (2100, 7000)] == [False, True]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3000, 3000), {}),
        ((100_000, 500), {}),
        ((2000, 2000), {"plan": Plan(model="blocked")}),
        ((6000, 6000), {"plan": Plan(accelerators=2, lowest_precision="float16"), **ASCEND}),
    ],
)
def test_sampled_rounds_and_blocks_predict_the_whole_schedule(shape, options):
    report = plan_svd(*shape, **options)
    assert report.chosen.seconds == pytest.approx(report.schedule.seconds, rel=0.1)


def test_staying_on_the_device_and_looking_ahead_each_gain():
    plans = [
        Plan(model=model, band=64, accelerators=1, lowest_precision="float16")
        for model in ("iterative", "blocked", "overlap")
    ]
    iterative, blocked, overlap = (
        plan_svd(4000, compute_uv=False, plan=plan, **ASCEND).schedule for plan in plans
    )
    assert iterative.seconds > blocked.seconds > overlap.seconds
    assert iterative.program.bytes_moved > 10 * overlap.program.bytes_moved


def test_what_is_assumed_or_unused_is_noted():
    notes = " ".join(plan_svd(2000, **ASCEND).notes)
    assert "Ascend 910 gets no work" in notes and "assumed from its matmul rate" in notes


def overlap(a, b):
    return a.array == b.array and all(
        max(x[0], y[0]) < min(x[1], y[1]) for x, y in zip(a[1:], b[1:], strict=True)
    )


@settings(max_examples=40)
@given(
    st.integers(1, 70), st.integers(0, 200), st.sampled_from(["iterative", "blocked", "overlap"]),
    st.integers(1, 20), st.integers(0, 4), st.integers(1, 5), st.booleans(),
    st.sampled_from([9000, float("inf")]),
)  # fmt: skip
def test_regions_that_change_are_equal_or_disjoint(rows, more, model, band, depth, strips, qr_first, room):
    """Lowering infers dependencies by comparing regions for equality, so a partial overlap would race."""
    planner = SvdPlanner(
        SvdShape(rows, rows + more, "float64", rows, rows + more), load_machine().host, (), Plan()
    )
    for stage in planner.stages(SvdChoice(model, band, depth, strips, qr_first)).in_order():
        graph = stage.graph(Workers(3, 3, room))
        for tasks in [graph.tasks] if graph.tiled else graph.phases:
            changed = {task.changes for task in tasks}
            regions = changed | {region for task in tasks for region in task.reads}
            assert not [(a, b) for a in changed for b in regions if a != b and overlap(a, b)]
