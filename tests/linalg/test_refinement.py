import numpy as np
import pytest
from matrices import normal, only, positive_definite, solve_ratio
from scipy.linalg import LinAlgWarning

from twinyoke import linalg
from twinyoke.linalg import systems
from twinyoke.runtime import record


@pytest.fixture
def refining(monkeypatch):
    """Solves as if refinement paid, and returns the solution and the notes."""
    monkeypatch.setattr(systems, "_refining_pays", lambda *_: True)

    def solve(a, b, **options):
        with record() as recording:
            return linalg.solve(a, b, assume_a="pos", **options), " ".join(recording.notes)

    return solve


def test_the_planner_refines_a_large_system_with_few_right_hand_sides_only():
    def dtypes(n, sides):
        with record() as recording:
            linalg.solve(np.eye(n) + 0.001, np.ones((n, sides)), assume_a="pos")
        return [run.work.split()[-1] for run in recording.runs if run.work.startswith("cholesky")]

    assert (dtypes(3000, 1), dtypes(50, 1), dtypes(1200, 1200)) == (["float32"], ["float64"], ["float64"])


@pytest.mark.parametrize("scale", [1.0, 1e-290, 1e290])
@pytest.mark.parametrize("plan", ["lapack", linalg.Plan(refinement=3)])
@pytest.mark.parametrize(("order", "lower", "sides"), [("C", True, 2), ("F", True, 9), ("C", False, 9)])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_refinement_reaches_double_accuracy(refining, dtype, order, lower, sides, plan, scale):
    a = positive_definite(150, dtype, 1e4) * scale
    expected = normal((150, sides), dtype) * np.geomspace(1e-9, 1e9, sides)
    b = a @ expected
    x, notes = refining(np.array(only(a, lower), order=order), b, lower=lower, plan=plan)
    assert "refined to" in notes and solve_ratio(a, x, b) < 4
    assert (np.abs(x - expected).max(0) < 1e-11 * np.abs(expected).max(0)).all()


def test_a_badly_scaled_system_is_accurate_in_every_component(refining):
    scales = np.geomspace(1, 1e-3, 120)
    a, expected = positive_definite(120) * scales * scales[:, None], normal((120,)) / scales
    x, notes = refining(a, a @ expected)
    assert "refined to" in notes and np.abs((x - expected) * scales).max() < 1e-13


def test_a_zero_right_hand_side(refining):
    x, notes = refining(positive_definite(40), np.zeros(40))
    assert "refined to" in notes and not x.any()


@pytest.mark.parametrize("condition", [3e7, 1e9, 1e14])
def test_it_falls_back_and_says_why(refining, condition, caplog):
    a, b = positive_definite(150, condition=condition), normal((150,))
    x, notes = refining(a, b)
    assert solve_ratio(a, x, b) < 30
    assert "refined to" in notes or ("again in double precision" in notes and notes in caplog.text)
    assert condition < 1e8 or "again" in notes


def test_an_indefinite_matrix_that_single_precision_accepts_still_raises(refining):
    almost = 1 + 2.0**-24
    a = np.array([[1, almost * (1 - 1e-9)], [almost * (1 - 1e-9), almost * (1 + 1e-9)]])
    np.linalg.cholesky(a.astype("float32"))
    with pytest.raises(np.linalg.LinAlgError, match="2-th leading minor"):
        refining(a, np.zeros(2))


def test_nan_raises_on_the_way(refining):
    a = np.eye(20)
    a[3, 9] = np.nan
    with pytest.raises(ValueError, match="infs or NaNs"):
        refining(a, np.ones(20))


def test_a_nearly_singular_matrix_warns_as_in_scipy(refining):
    with pytest.warns(LinAlgWarning, match="Ill-conditioned") as caught:
        refining(np.diag([1.0, 1e-20]), np.ones(2))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("power", [1015, 1018, 1020])
def test_a_solution_near_overflow_is_not_taken_as_converged(refining, power):
    a = positive_definite(300, condition=1e6)
    b = a @ normal((300,))
    x, _ = refining(a, b * 2.0**power)
    assert solve_ratio(a, x / 2.0**power, b) < 4


def test_the_warning_starts_where_scipys_does():
    with pytest.warns(LinAlgWarning):
        linalg.solve(np.diag([1, 1.5e-16]), np.ones(2), assume_a="pos")


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint16"])
def test_small_integers_are_solved_in_double_precision(dtype):
    x = linalg.solve(np.array([[100, 99], [99, 100]], dtype), np.array([1, 0], dtype), assume_a="pos")
    np.testing.assert_allclose(x, [100 / 199, -99 / 199], rtol=1e-13)
