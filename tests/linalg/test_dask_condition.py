"""`solve` on Dask warns where SciPy does. `cli/test_scheduler.py` has the same on real workers."""

import warnings

import dask
import dask.array as da
import numpy as np
import pytest
from matrices import DTYPES, only, positive_definite
from scipy.linalg import LinAlgWarning, hilbert

from twinyoke import linalg
from twinyoke.linalg import Plan
from twinyoke.linalg.cluster import condition


def solution(a, lower=True, tiles=3):
    lazy = da.from_array(only(a, lower), 5)
    return linalg.solve(lazy, a[:, 0], lower, assume_a="pos", plan=Plan(refinement=tiles))


@pytest.mark.parametrize("scheduler", ["synchronous", "threads"])
@pytest.mark.parametrize("a", [hilbert(12), hilbert(6).astype("f"), np.diag([1e300, 1, 1e-300])])
def test_an_ill_conditioned_matrix_warns_once_whatever_is_computed(a, scheduler):
    x = solution(a)
    for derived in (x, x[:1] + 1):
        with pytest.warns(LinAlgWarning, match="Ill-conditioned") as caught:
            derived.compute(scheduler=scheduler)
        assert len(caught) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("power", [-0.8, 0, 0.8])
@pytest.mark.parametrize(("n", "lower", "tiles"), [(1, True, 1), (23, True, 4), (40, False, 3)])
def test_the_estimate_is_close_at_any_scale(dtype, power, n, lower, tiles, monkeypatch):
    found, judge = [], condition._judge
    monkeypatch.setattr(condition, "_judge", lambda *given: found.append(judge(*given)))
    a = positive_definite(n, dtype, condition=1e3)
    with dask.config.set(scheduler="synchronous"):
        solution(a * float(np.finfo(dtype).max) ** power, lower, tiles).compute()
    assert 0.999 < found[0] * np.linalg.cond(a, 1).real < 2


def test_a_filter_at_the_call_makes_the_warning_an_error():
    with warnings.catch_warnings():
        warnings.simplefilter("error", LinAlgWarning)
        x = solution(hilbert(12))
        warnings.filterwarnings("ignore", "ill-conditioned")
        solution(hilbert(12)).compute()
    with pytest.raises(LinAlgWarning):
        x.compute()
