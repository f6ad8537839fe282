import inspect

import numpy as np
import pytest
import scipy.io
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matrices import DTYPES, MODELS, eps, factor_ratio, normal, only, positive_definite, solve_ratio

from twinyoke import linalg
from twinyoke.devices import TorchDevice, torch_device
from twinyoke.linalg import Plan
from twinyoke.runtime import record

plans = st.just("lapack") | st.builds(Plan, model=st.sampled_from(MODELS), refinement=st.integers(1, 7))
options = st.fixed_dictionaries({"plan": plans, "devices": st.sampled_from([None, ["cpu"], ["cpu", "cpu"]])})
layouts = st.sampled_from([np.ascontiguousarray, np.asfortranarray, lambda a: a[::-1].copy()[::-1]])
sizes, dtypes = st.integers(1, 150), st.sampled_from(DTYPES)


def frozen(a):
    a.flags.writeable = False
    return a


@pytest.mark.parametrize("name", ["cholesky", "cho_factor", "cho_solve", "solve_triangular", "solve"])
def test_signatures_are_scipys(name):
    ours, theirs = (
        inspect.signature(getattr(module, name)).parameters.values() for module in (linalg, scipy.linalg)
    )
    assert [(p.name, p.default) for p in ours if p.kind != p.KEYWORD_ONLY] == [
        (p.name, p.default) for p in theirs
    ]


@settings(max_examples=120)
@given(sizes, dtypes, st.booleans(), layouts, options)
def test_cholesky_reads_one_triangle_and_changes_nothing(n, dtype, lower, layout, options):
    a = positive_definite(n, dtype)
    given_a = layout(only(a, lower))
    factor = linalg.cholesky(given_a, lower, **options)
    assert factor.dtype == dtype and (factor == only(factor, lower, 0)).all()
    assert factor_ratio(a, factor if lower else factor.conj().T) < 30
    np.testing.assert_array_equal(given_a, only(a, lower))


@settings(max_examples=120)
@given(
    sizes,
    st.sampled_from([1, 2, 70]),
    dtypes,
    st.booleans(),
    st.sampled_from("NTC"),
    st.booleans(),
    layouts,
    options,
)
def test_solve_triangular(n, sides, dtype, lower, trans, unit, layout, options):
    t, b = only(normal((n, n), dtype) / n, lower, 0), normal((n, sides), dtype, 1)
    np.fill_diagonal(t, 1 if unit else 3 + normal((n,), dtype) / 2)
    given_t = only(t, lower)
    if unit:
        np.fill_diagonal(given_t, np.nan)
    x = linalg.solve_triangular(frozen(layout(given_t)), frozen(layout(b)), trans, lower, unit, **options)
    assert solve_ratio({"N": t, "T": t.T, "C": t.conj().T}[trans], x, b) < 30


@settings(max_examples=80)
@given(sizes, st.sampled_from([(), (3,), (40,)]), dtypes, st.booleans(), layouts, options)
def test_solve_and_cho_solve(n, sides, dtype, lower, layout, options):
    a, b = positive_definite(n, dtype), frozen(normal((n, *sides), dtype))
    given_a = frozen(layout(only(a, lower)))
    for x in (
        linalg.solve(given_a, b, lower, assume_a="pos", **options),
        linalg.cho_solve(linalg.cho_factor(given_a, lower, **options), b, **options),
        linalg.cho_solve(scipy.linalg.cho_factor(a, lower), b, **options),
    ):
        assert x.shape == b.shape and x.dtype == dtype and solve_ratio(a, x, b) < 30


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize("kind", ["mild", "root", "worst", "tiny", "huge"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_lapacks_kinds_of_matrix(dtype, kind):
    condition = {"root": (0.1 / eps(dtype)) ** 0.5, "worst": 0.1 / eps(dtype)}.get(kind, 2.0)
    small = float(np.finfo(dtype).tiny) / eps(dtype) / 4
    a = positive_definite(200, dtype, condition) * {"tiny": small, "huge": 1 / small}.get(kind, 1.0)
    b = a @ normal((200, 2), dtype)
    for model in MODELS:
        for devices in (None, ["cpu"]):
            options = {"plan": Plan(model=model, refinement=3), "devices": devices}
            assert factor_ratio(a, linalg.cholesky(a, lower=True, **options)) < 30
            assert solve_ratio(a, linalg.solve(a, b, assume_a="pos", **options), b) < 30


@pytest.mark.parametrize("name", ["bcsstk03", "494_bus", "1138_bus", "bcsstk14"])
def test_real_matrices(data, name):
    a = scipy.io.mmread(data / "matrices" / f"{name}.mtx").toarray()
    b = normal((len(a),))
    for plan in (None, *MODELS):
        assert factor_ratio(a, linalg.cholesky(a, lower=True, plan=plan)) < 30
        assert solve_ratio(a, linalg.solve(a, b, assume_a="pos", plan=plan), b) < 30


def test_small_problems_go_to_lapack_and_large_ones_do_not():
    with record() as recording:
        linalg.cholesky(np.eye(30))
        linalg.cholesky(np.eye(2000))
    small, large = recording.runs
    assert small.plan == "one LAPACK call" and "host only" in large.plan and large.steps["host"] > 4


def test_a_device_that_would_not_help_is_left_idle_with_a_reason(caplog):
    with record() as recording:
        linalg.cholesky(np.eye(30), devices="cpu")
    assert recording.notes == ["no work goes to cpu, because that is predicted to be faster"]
    assert recording.notes[0] in caplog.text


@pytest.mark.parametrize("model", MODELS)
def test_a_matrix_larger_than_a_torch_device(model):
    a = positive_definite(200, "complex128")
    with record() as recording:
        factor = linalg.cholesky(
            a, True, devices=[TorchDevice("cpu", memory_bytes=a.nbytes // 10)], plan=model
        )
    assert factor_ratio(a, factor) < 30 and recording.runs[0].steps["cpu compute"] > 0


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_device_multiplies_in_lower_precision_only_if_allowed(monkeypatch, dtype):
    profile = torch_device.assumed_profile(torch.device("cpu"))
    engine = profile.engines[0].model_copy(update={"rates": {"matmul": {"float16": 1e12}}})
    monkeypatch.setattr(
        torch_device, "assumed_profile", lambda _: profile.model_copy(update={"engines": (engine,)})
    )
    a = positive_definite(90, dtype) * 1e200
    with record() as recording:
        exact = linalg.cholesky(a, True, devices="cpu", plan=Plan(model="blocked", refinement=3))
        allowed = Plan(model="blocked", refinement=3, lowest_precision="float16")
        coarse = linalg.cholesky(a, True, devices="cpu", plan=allowed)
    assert [run.steps.get("cpu compute") for run in recording.runs] == [None, 4]
    assert factor_ratio(a, exact) < 30 < factor_ratio(a, coarse) < eps("float16") / eps(dtype)
    assert "gets no work" in recording.notes[0] and "multiplies in float16" in recording.notes[1]


@pytest.mark.parametrize("plan", [None, Plan(refinement=2)])
@pytest.mark.parametrize(
    ("a_batch", "b_shape"),
    [((2, 3), (6,)), ((3,), (2, 1, 6, 4)), ((), (2, 3, 6, 4)), ((0,), (6, 2)), ((2,), (6, 0))],
)
def test_batches_broadcast(a_batch, b_shape, plan):
    g, b = normal((*a_batch, 6, 9), "complex128"), normal(b_shape)
    a = g @ g.conj().swapaxes(-1, -2)
    factor = linalg.cholesky(a, lower=True, plan=plan)
    np.testing.assert_allclose(factor, np.linalg.cholesky(a), atol=1e-12)
    for ours, matrix in (
        (linalg.solve(a, b, assume_a="pos", plan=plan), a),
        (linalg.cho_solve((factor, np.ones(a_batch, bool)), b, plan=plan) if a.size else None, a),
        (linalg.solve_triangular(factor, b, lower=True, plan=plan), factor),
    ):
        if ours is not None:
            expected = (
                np.linalg.solve(matrix, b[:, None])[..., 0] if b.ndim == 1 else np.linalg.solve(matrix, b)
            )
            np.testing.assert_allclose(ours, expected, atol=1e-10, strict=True)


def test_tensors_in_give_tensors_out():
    a, b = torch.from_numpy(positive_definite(40, "complex64")), torch.ones(40)
    factor = linalg.cholesky(a.mH, lower=True, plan=Plan(refinement=3))
    torch.testing.assert_close(factor, torch.linalg.cholesky(a))
    for x in (linalg.solve(a, b, assume_a="pos"), linalg.cho_solve((factor, True), b.numpy())):
        torch.testing.assert_close(a @ x, b.to(a.dtype), atol=1e-4, rtol=0)
    assert linalg.cholesky(torch.eye(2).bfloat16()).dtype == torch.float32


@pytest.mark.parametrize("dtype", ["int64", "int8", "bool", "float16", ">f8", "longdouble"])
def test_other_types_are_converted_as_in_scipy(dtype):
    expected = "float32" if dtype in ("int8", "bool", "float16") else "float64"
    for plan in (None, Plan(refinement=2)):
        np.testing.assert_array_equal(
            linalg.cholesky(np.eye(3, dtype=dtype), plan=plan), np.eye(3, dtype=expected), strict=True
        )
    assert linalg.cholesky(4.0).tolist() == [[2.0]]


@pytest.mark.parametrize("plan", ["lapack", Plan(refinement=3)])
@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("order", "CF")
def test_overwriting(plan, lower, order):
    a, b = positive_definite(50), normal((50, 2))
    spent = np.array(only(a, lower), order=order)
    factor = linalg.cholesky(spent, lower, overwrite_a=True, plan=plan)
    assert factor_ratio(a, factor if lower else factor.T) < 30
    assert np.shares_memory(factor, spent) == (order == ("C" if lower and plan != "lapack" else "F"))
    x = linalg.solve(a.copy(order), b.copy(order), lower, True, True, assume_a="pos", plan=plan)
    assert solve_ratio(a, x, b) < 30
    linalg.solve(frozen(a.copy(order)), frozen(b.copy(order)), lower, True, True, assume_a="pos", plan=plan)


def test_a_batch_that_shares_its_operands_is_safe_to_overwrite():
    a, b = positive_definite(5), normal((3, 5, 1))
    x = linalg.solve(np.asfortranarray(a)[None], b.copy(), True, True, True, assume_a="pos")
    np.testing.assert_allclose(a @ x, b, atol=1e-13)


def test_other_kinds_of_system_go_to_scipy_and_say_so(caplog):
    a, b = normal((5, 5)), normal((5,))
    np.testing.assert_allclose(a @ linalg.solve(a, b), b, atol=1e-12)
    assert "SciPy solves this system" in caplog.text
