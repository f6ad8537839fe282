import math

import numba
import numpy as np
import pytest

from twinyoke.analysis import analyze


@numba.njit
def multiply(a, b, c):
    for i in numba.prange(a.shape[0]):
        for k in range(a.shape[1]):
            for j in range(b.shape[1]):
                c[i, j] += a[i, k] * b[k, j]


@numba.njit
def layers(a, b):
    c = np.zeros((a.shape[0], b.shape[1]), a.dtype)
    multiply(a, b, c)
    return np.exp(c) @ b.T


@numba.njit
def cholesky(a):
    for i in range(len(a)):
        for j in range(i + 1):
            total = a[i, j]
            for k in range(j):
                total -= a[i, k] * a[j, k]
            a[i, j] = math.sqrt(total) if i == j else total / a[j, j]


@numba.njit
def squares(x, n, step=2):
    return x[0] if n < 0 else sum_of_squares(x[:n:step])


@numba.njit
def sum_of_squares(x):
    total = 0.0
    for value in x:
        total += value**2
    return total


def test_arrays_give_shapes_and_types_and_are_left_alone():
    a, b, c = np.ones((30, 20), np.float32), np.ones((20, 10), np.float32, order="F"), np.ones((30, 20), "f4")
    result = analyze(multiply, values={"a": a, "b": b, "c": c[:, ::2]})
    assert result.total.operations == {"float32": {"add": 6000, "multiply": 6000}}
    assert (result.total.bytes_read, result.total.bytes_written) == (4 * (600 + 200 + 300), 4 * 300)
    assert result.tasks[0].kind == "matmul" and result.exact
    assert (c == 1).all() and not multiply.signatures


def test_calls_array_expressions_and_blas_are_followed():
    result = analyze(layers, values={"a": "float32[300, 200]", "b": "float32[200,100]"})
    assert result.total.flops == 2 * 2 * 300 * 200 * 100 + 300 * 100
    assert {"multiply", "sgemm"} <= {task.name for task in result.tasks if task.kind == "matmul"}


def test_a_file_is_read_with_its_lines():
    result = analyze(__file__, entry="cholesky", values={"a": "1000x1000"})
    first = cholesky.py_func.__code__.co_firstlineno
    assert [loop.line - first for loop in result.loops] == [2, 3, 5]
    assert result.total.flops == 333_833_500 and "cholesky(a" in result.tasks[0].call


def test_numbers_defaults_and_slices():
    result = analyze(squares, values={"x": "[1000]", "n": "101"})
    assert (result.total.flops, result.total.bytes_read) == (2 * 51, 8 * 51)


@pytest.mark.parametrize(
    ("values", "message"),
    [({}, "--set a=100"), ({"a": "real[3]"}, "not an array"), ({"a": 3}, "numba cannot compile cholesky")],
)
def test_bad_arguments_are_named(values, message):
    with pytest.raises(ValueError, match=message):
        analyze(cholesky, values=values)


def test_a_plain_function_is_refused():
    with pytest.raises(TypeError, match=r"numba\.njit"):
        analyze(cholesky.py_func)


def test_buffers_that_change_places_are_followed_for_any_number_of_steps():
    @numba.njit
    def smooth(a, b, steps):
        for _ in range(steps):
            for i in range(1, len(a)):
                b[i] = a[i - 1] + a[i]
            a, b = b, a

    assert analyze(smooth, values={"a": "[50]", "b": "[50]", "steps": 1000}).total.flops == 49_000
