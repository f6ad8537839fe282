from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matrices import DTYPES, MODELS, positive_definite
from numpy.linalg import LinAlgError

from twinyoke import arrays, linalg
from twinyoke.linalg import Plan

WAYS = [
    {},
    *(
        {"plan": Plan(model=model, refinement=4), "devices": devices}
        for model in MODELS
        for devices in (None, ["cpu"])
    ),
]
solve = partial(linalg.solve, assume_a="pos")


@pytest.mark.parametrize("way", WAYS)
def test_the_failing_minor_is_named(way):
    with pytest.raises(LinAlgError, match=r"^2-th leading minor"):
        linalg.cholesky([[4, 2], [2, 0]], **way)
    with pytest.raises(LinAlgError, match=r"^2-th leading minor.*matrix \[1\] of the batch"):
        solve(np.stack([np.eye(5), np.ones((5, 5))]), np.ones(5), **way)
    a = positive_definite(500, "complex64")
    a[477, 477] = -1
    with pytest.raises(LinAlgError, match=r"^478-th leading minor"):
        linalg.cho_factor(a, **way)


def test_the_failing_minor_is_named_when_a_device_factors_the_panel(monkeypatch):
    from twinyoke.linalg import running

    monkeypatch.setattr(
        running, "fastest", lambda tried: next(choice for choice in tried if choice.offload_panels)
    )
    a = np.eye(44)
    a[43, 43] = 0
    with pytest.raises(LinAlgError, match=r"^44-th leading minor"):
        linalg.cholesky(a, devices="cpu", plan=Plan(model="overlap", refinement=11))


@settings(max_examples=150)
@given(
    st.sampled_from(WAYS), st.sampled_from(DTYPES), st.sampled_from([np.nan, np.inf, -np.inf]),
    st.integers(0, 29), st.integers(0, 29), st.booleans(), st.booleans(),
)  # fmt: skip
def test_nan_and_inf_raise_wherever_they_are(way, dtype, bad, i, j, check_finite, overwrite):
    a, b = np.eye(30, dtype=dtype), np.ones(30, dtype)
    a[min(i, j), max(i, j)] = bad
    way = way | {"check_finite": check_finite}
    for call in (
        lambda: linalg.cholesky(a.copy("F"), overwrite_a=overwrite, **way),
        lambda: solve(a.copy("F"), b, overwrite_a=overwrite, **way),
        lambda: linalg.solve_triangular(a, b, **way),
        lambda: linalg.cho_solve((a, False), b, **way),
        lambda: solve(np.eye(30), a, **way),
    ):
        with pytest.raises(ValueError, match="infs or NaNs"):
            call()


def test_a_singular_triangle_and_an_overflowing_solution():
    with pytest.raises(LinAlgError, match="singular matrix: resolution failed at diagonal 1"):
        linalg.solve_triangular(np.diag([1.0, 0, 1]), np.ones(3))
    with pytest.raises(LinAlgError, match="overflows"):
        linalg.solve_triangular([[1e-200]], [1e200])


@pytest.mark.parametrize("way", WAYS)
def test_empty_problems(way):
    empty = np.empty((0, 0), "float32")
    assert linalg.cholesky(empty, **way).shape == (0, 0)
    assert solve(empty, np.empty(0), **way).shape == (0,)
    assert linalg.cho_solve((empty, True), np.empty((0, 3)), **way).shape == (0, 3)
    assert linalg.solve_triangular(np.eye(2), np.empty((2, 0)), **way).shape == (2, 0)


@pytest.mark.parametrize(
    "call", [linalg.cholesky, lambda a: solve(a, a[..., :1]), lambda a: linalg.solve(a, a)]
)
def test_too_large_is_refused_before_allocating(call):
    with pytest.raises(ValueError, match=r"50000 x 50000 is too large.*32-bit"):
        call(np.broadcast_to(np.int8(1), (50_000, 50_000)))
    with pytest.raises(MemoryError, match="too large: it needs"):
        call(np.broadcast_to(1.0, (10**8, 30_000, 30_000)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.cholesky(np.ones((2, 3))), r"square.*\(2, 3\)"),
        (lambda: linalg.cholesky(np.ones(3)), "square"),
        (lambda: linalg.cholesky([["a"]]), "numbers"),
        (lambda: linalg.cholesky(scipy.sparse.eye(3)), "sparse"),
        (lambda: linalg.cholesky(torch.eye(3, requires_grad=True)), "gradient"),
        (lambda: solve(np.eye(3), np.ones(4)), r"\(3, 3\) and b \(4,\)"),
        (lambda: solve(np.ones((2, 1, 1)), np.ones((3, 1, 1))), "incompatible"),
        (lambda: linalg.solve_triangular(np.eye(3), np.ones(3), trans="X"), "trans"),
        (lambda: linalg.cholesky(np.eye(3), plan="quick"), "model"),
        (lambda: linalg.cholesky(np.eye(3), plan=Plan(accelerators=1)), "accelerators=1, with 0"),
        (lambda: linalg.cholesky(np.eye(3), devices=["warp"]), "cannot use the device 'warp'"),
        (lambda: linalg.cholesky(np.eye(3), devices=["meta"]), "cannot use the device 'meta'"),
        (lambda: linalg.solve(np.eye(3), np.ones(3), plan="overlap"), "assume_a='pos'"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.fixture
def no_free_memory(monkeypatch):
    monkeypatch.setattr(arrays, "_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(arrays.memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=2000))


@pytest.mark.usefixtures("no_free_memory")
@pytest.mark.parametrize(
    "call",
    [
        lambda a: linalg.cholesky(np.broadcast_to(a, a.shape), True, True, plan="overlap"),
        lambda a: linalg.cholesky(a, True, True, plan="lapack"),
        lambda a: linalg.solve_triangular(a[:30, :30], np.ones(30)),
        lambda a: linalg.cho_solve((a[:30, :30], True), np.ones(30)),
    ],
)
def test_a_hidden_copy_counts_against_the_memory(call):
    with pytest.raises(MemoryError):
        call(np.eye(40))


@pytest.mark.usefixtures("no_free_memory")
def test_work_in_place_needs_no_memory():
    b = np.ones((4, 1000), order="F")
    assert (linalg.solve_triangular(2 * np.eye(4), b, overwrite_b=True) == 0.5).all()
    assert (linalg.cholesky(4 * np.eye(40), True, True, plan="overlap") == 2 * np.eye(40)).all()


def test_nan_in_the_imaginary_part_of_the_diagonal():
    with pytest.raises(ValueError, match="infs or NaNs"):
        linalg.cholesky(np.diag([1, complex(1, np.nan)]))
