import time
import tracemalloc

import numpy as np
import pytest
import scipy.linalg
from matrices import normal, svd_ratios

from twinyoke import linalg
from twinyoke.devices import TorchDevice
from twinyoke.linalg import Plan
from twinyoke.linalg.singular import bidiagonal, lapack, routes
from twinyoke.runtime import record

DEEP = Plan(band=4, depth=2)


@pytest.mark.parametrize("plan", [None, DEEP])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, complex(0, np.nan), complex(1, np.inf)])
@pytest.mark.parametrize("shape", [(1, 1), (30, 30), (200, 9), (3, 9, 9), (2100, 2100)])
def test_nan_and_inf_raise_before_any_work(shape, value, plan):
    a = np.ones(shape, type(value))
    a.flat[-1] = value
    with record() as recording:
        for function in (linalg.svd, linalg.svdvals):
            with pytest.raises(ValueError, match="a must not contain infs or NaNs"):
                function(a, check_finite=False, plan=plan)
        with pytest.raises(ValueError, match="x must"):
            linalg.pca(a, 1, plan=plan)
    assert not recording.runs


def fail(monkeypatch, routine, spoil):
    """Make LAPACK's `routine` run, and then either return wrong values or report a failure."""
    real = bidiagonal.converges

    def converges(name, *arguments):
        result = real(name, *arguments)
        if name == routine and spoil:
            arguments[2][:2] = arguments[2][1::-1].copy()
        return result and (spoil or name != routine)

    monkeypatch.setattr(bidiagonal, "converges", converges)


@pytest.mark.parametrize(
    ("routine", "spoil", "note"),
    [
        ("lasd0", False, "a leaf"),
        ("lasd0", True, "a leaf"),
        ("lasd8", False, "secular"),
        ("lasq1", False, "dqds"),
    ],
)
def test_what_does_not_converge_is_retried_by_qr_iteration(monkeypatch, routine, spoil, note):
    fail(monkeypatch, routine, spoil)
    a = normal((120, 120))
    with record() as recording:
        assert (svd_ratios(a, *linalg.svd(a, plan=DEEP)) < 50).all()
        np.testing.assert_allclose(linalg.svdvals(a, plan=DEEP), scipy.linalg.svdvals(a), atol=1e-12)
    (message,) = recording.notes
    assert note in message and "QR iteration" in message


def test_so_is_lapacks_divide_and_conquer(monkeypatch):
    real, failing = lapack._prepared, ["gesdd"]

    def prepared(driver, *rest):
        return (lambda a: (None, None, None, 1)) if driver in failing else real(driver, *rest)

    monkeypatch.setattr(lapack, "_prepared", prepared)
    a = normal((9, 9))
    with record() as recording:
        assert (svd_ratios(a, *linalg.svd(a, overwrite_a=True)) < 50).all()
    assert "QR iteration" in recording.notes[0]
    failing.append("gesvd")
    with pytest.raises(np.linalg.LinAlgError, match="did not converge"):
        linalg.svd(a)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((10**6, 10**6), {}, "too large"),
        ((10**6, 2), {}, "1000000 x 1000000 is too large"),
        ((10**6, 0), {}, "too large"),
        ((10**9, 100, 100), {}, "too large"),
        ((25000, 25000), {"plan": "lapack"}, "too large"),
    ],
)
def test_too_large_is_refused_before_allocating(shape, options, message):
    tracemalloc.start()
    begin = time.perf_counter()
    with pytest.raises((ValueError, MemoryError), match=message):
        linalg.svd(np.broadcast_to(np.float32(1), shape), **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7 and time.perf_counter() - begin < 20


@pytest.mark.parametrize("plan", [None, DEEP])
def test_a_value_that_overflows(plan):
    a = np.full((4, 4), np.finfo("float32").max / 2)
    for function in (linalg.svd, linalg.svdvals):
        with pytest.raises(np.linalg.LinAlgError, match="overflows float32"):
            function(a, plan=plan)
    with pytest.raises(np.linalg.LinAlgError, match="overflows float32"):
        linalg.pca(a * np.eye(4, dtype="float32"), 1, plan=plan)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: linalg.svd(a[0]), r"shape \(9,\)"),
        (lambda a: linalg.svd(a.astype(str)), "must hold numbers"),
        (lambda a: linalg.svd(a, lapack_driver="gejsv"), "lapack_driver must"),
        (lambda a: linalg.svd(a, lapack_driver="gesvd", plan=DEEP), "asks for LAPACK"),
        (lambda a: linalg.svd(a, plan="recursive"), "recursive is for Cholesky"),
        (lambda a: linalg.svd(a, plan=Plan(band=257)), "band must be from 1 to 256"),
        (lambda a: linalg.svd(a, plan=Plan(model="lapack", depth=0)), "no band"),
        (lambda a: linalg.svd(a, plan=Plan(accelerators=1)), "0 usable"),
        (
            lambda a: linalg.svd(a, devices=[TorchDevice("cpu", memory_bytes=99)], plan="blocked"),
            "room for 99",
        ),
        (lambda a: linalg.cholesky(a, plan=DEEP), "for the SVD alone"),
        (lambda a: linalg.pca(a, 10), "components must be from 1 to 9"),
        (lambda a: linalg.pca(a[:1], 1), "two or more samples"),
    ],
)
def test_a_bad_call_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.eye(9))


def test_a_finite_matrix_on_which_some_builds_of_gesdd_fail():
    i, j = np.ogrid[:900, :900]
    a = np.cos(np.pi * (i + 0.5) * j / 900)
    for plan in (None, "overlap"):
        assert (svd_ratios(a, *linalg.svd(a, plan=plan)) < 50).all()


def test_a_long_matrix_whose_panels_do_not_fit_the_device():
    a, device = normal((2000, 100)), TorchDevice("cpu", memory_bytes=10**6)
    assert (svd_ratios(a, *linalg.svd(a, False, devices=[device])) < 50).all()


def test_numpys_integers_as_counts():
    a = normal((303, 303))
    plan = Plan(band=np.uint8(6), refinement=np.uint8(6), depth=np.uint8(3))
    assert linalg.pca(a, np.uint8(3), plan=plan).scores.shape == (303, 3)


def test_harmless_underflow_is_not_the_callers():
    i, j = np.ogrid[:150, :150]
    a = np.exp(-((i - j) ** 2) / 20).astype("float32")
    tiny, x = (1e-30 / (i + j + 1)).astype("float32"), np.array([[1e-25, 0], [0, 1], [0, 3]], "float32")
    with np.errstate(all="raise"):
        results = [(matrix, linalg.svd(matrix, plan=DEEP)) for matrix in (a, tiny)]
        variance = linalg.pca(x).explained_variance
    assert all((svd_ratios(matrix, *result) < 50).all() for matrix, result in results)
    assert variance[0] == pytest.approx(7 / 3)


def test_a_cpu_with_no_kernels_gets_lapack(monkeypatch):
    monkeypatch.setattr(routes, "has_kernels", lambda: False)
    with record() as recording:
        assert linalg.svdvals(np.eye(1301))[-1] == 1
    assert recording.runs[0].plan == "one LAPACK call" and "AVX2" in recording.notes[0]
    with pytest.raises(ValueError, match="AVX2"):
        linalg.svdvals(np.eye(1301), plan="overlap")
    routes._search.cache_clear()
    routes.route_for.cache_clear()
