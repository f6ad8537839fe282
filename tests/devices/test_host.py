import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matrices import DTYPES, eps, factor_ratio, normal, only, positive_definite, solve_ratio

from twinyoke.devices import host

SIZES = st.sampled_from([1, 2, 7, 16, 31, 33, 64, 97, 257, 290, 530])
LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "spread": lambda a: a.repeat(2, 1)[:, ::2],
}
layouts, dtypes = st.sampled_from(list(LAYOUTS)), st.sampled_from(DTYPES)


def guarded(a):
    """A view of `a` inside a frame of 7s, and a check that the frame is intact."""
    frame = np.pad(a, 20, constant_values=7)
    outside = np.pad(np.zeros(a.shape, bool), 20, constant_values=True)
    return frame[20:-20, 20:-20], lambda: (frame[outside] == 7).all()


@settings(max_examples=60)
@given(SIZES, SIZES, SIZES, dtypes, layouts, st.booleans())
def test_update(rows, columns, depth, dtype, layout, triangle):
    a, b = normal((rows, depth), dtype, 1), LAYOUTS[layout](normal((columns, depth), dtype, 2))
    c, intact = guarded(normal((rows, columns), dtype))
    product = a @ b.conj().T
    expected = c - (np.tril(product) if triangle else product)
    host.update(c, a, b, triangle=triangle)
    assert np.abs(c - expected).max() < 30 * (depth + 1) * eps(dtype) and intact()


@settings(max_examples=60)
@given(SIZES, SIZES, dtypes, layouts, st.booleans(), st.booleans())
def test_solve(rows, size, dtype, layout, lower, unit):
    t = only(normal((size, size), dtype) / size, lower, 0)
    np.fill_diagonal(t, 1 if unit else 1 + normal((size,), dtype) ** 2)
    given_t, b = only(t, lower), normal((rows, size), dtype, 1)
    if unit:
        np.fill_diagonal(given_t, np.nan)
    x, intact = guarded(b)
    host.solve(x, LAYOUTS[layout](given_t), lower=lower, unit=unit)
    assert solve_ratio(t, x.conj().T, b.conj().T) < 30 and intact()


@settings(max_examples=40)
@given(SIZES, SIZES, dtypes, layouts, st.sampled_from([None, 0, 1]), st.booleans())
def test_copy(rows, columns, dtype, layout, diagonal, narrow):
    source = LAYOUTS[layout](normal((rows, columns + 1), dtype))
    single = "complex64" if "complex" in dtype else "float32"
    into, intact = guarded(np.zeros(source.shape, single if narrow else dtype))
    host.copy(into, source, diagonal=diagonal, scale=4.0)
    expected = (4 * source).astype(into.dtype)
    assert (into == (expected if diagonal is None else np.tril(expected, diagonal))).all() and intact()


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_factor_with_kernels_and_on_a_cpu_that_has_none(dtype, kernels, monkeypatch):
    monkeypatch.setattr(host, "has_kernels", lambda: kernels)
    a = positive_definite(601, dtype)
    tile, intact = guarded(only(a, True, 5))
    host.factor(tile)
    assert factor_ratio(a, np.tril(tile)) < 30 and intact()
    assert (tile[np.triu_indices(601, 1)] == 5).all()


@settings(max_examples=120)
@given(SIZES, SIZES, st.sampled_from([1, 7, 64, 97, 3100]), dtypes, layouts, layouts)
def test_subtract_in_thin_shapes_too(rows, columns, depth, dtype, left, right):
    a, b = LAYOUTS[left](normal((rows, depth), dtype, 1)), LAYOUTS[right](normal((depth, columns), dtype, 2))
    c, intact = guarded(normal((rows, columns), dtype))
    expected = c - a @ b
    host.subtract(c, a, b)
    assert np.abs(c - expected).max() < 30 * (depth + 1) * eps(dtype) and intact()
