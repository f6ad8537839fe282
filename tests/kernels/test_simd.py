"""The SIMD layer by itself, on every target that this CPU can run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

from twinyoke.kernels.cpu import threads
from twinyoke.kernels.cpu.codegen import jit, vector
from twinyoke.kernels.cpu.codegen.code import Matrix, Word
from twinyoke.kernels.cpu.codegen.values import F32, I64
from twinyoke.kernels.cpu.matmul.microkernel import multiply
from twinyoke.kernels.cpu.target import host_targets

pytestmark = pytest.mark.parametrize("target", host_targets(), ids=lambda target: target.name)


class Addresses(NamedTuple):
    a: Word
    b: Word
    c: Word


@dataclass(frozen=True)
class Snippet:
    body: Callable

    def emit(self, code):
        pointers = [code.pointer(address, F32) for address in code.arguments(Addresses)]
        for task in code.tasks():
            self.body(code, task, *pointers)


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TWINYOKE_CACHE", str(tmp_path))


def job(target, body, *arrays, tasks=1):
    addresses = [array.ctypes.data for array in arrays] + [0] * (3 - len(arrays))
    return threads.Job(jit.load(Snippet(body), target), tasks, Addresses(*addresses))


def elementwise(target, function, x):
    x = np.asarray(x, np.float32)
    padded = np.resize(x, -(-len(x) // 16) * 16)

    def body(code, task, data, *_):
        for i in code.range(0, len(padded), code.lanes):
            data[i] = function(data.load(i, code.lanes))

    threads.run([job(target, body, padded)], 1)
    return padded[: len(x)]


@pytest.mark.parametrize(("coarse", "tolerance"), [(False, 3e-7), (True, 1.2e-4)])
def test_exp2_is_accurate(target, coarse, tolerance):
    x = np.linspace(-125, 126, 100_001, dtype=np.float32)
    result = elementwise(target, lambda v: vector.exp2(v, coarse=coarse), x)
    np.testing.assert_allclose(result, np.exp2(x.astype(float)), rtol=tolerance)


def test_exp2_at_its_edges(target):
    result = elementwise(target, vector.exp2, [0, -127, -1e30, -np.inf, np.nan])
    np.testing.assert_array_equal(result, [1, 0, 0, 0, np.nan])


def test_tanh(target):
    x = np.r_[np.linspace(-12, 12, 5001, dtype=np.float32), -1e30, 1e30]
    np.testing.assert_allclose(elementwise(target, vector.tanh, x), np.tanh(x), atol=3e-7)


def test_bf16_rounds_ties_to_even_and_keeps_nan(target):
    nan_with_low_bits = np.array([0x7FFFFFFF], np.uint32).view(np.float32)[0]
    x = [1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20, np.inf, nan_with_low_bits]
    result = elementwise(target, lambda v: vector.from_bf16(vector.to_bf16(v)), x)
    np.testing.assert_array_equal(result, [1, 1 + 2**-6, -1 - 2**-7, np.inf, np.nan])


@pytest.mark.parametrize("shape", [(1, 16, 1), (13, 48, 7), (24, 80, 32)])
def test_multiply_writes_the_product_and_nothing_else(target, shape):
    rows, columns, depth = shape
    random = np.random.default_rng(0)
    a, b = (
        random.standard_normal((depth, rows), np.float32),
        random.standard_normal((depth, columns), np.float32),
    )
    c = np.full((rows + 1, columns + 16), np.nan, np.float32)

    def body(code, task, a, b, c):
        result = Matrix(c, columns + 16, code.lanes)
        left, right = Matrix(a, rows, code.lanes).T, Matrix(b, columns, code.lanes)
        multiply(code, left, right, shape, lambda row, column, x: result.__setitem__((row, column), x))

    threads.run([job(target, body, a, b, c)], 1)
    np.testing.assert_allclose(c[:rows, :columns], a.T @ b, atol=1e-5)
    assert np.isnan(c).sum() == c.size - rows * columns


def test_transpose(target):
    a, b = np.arange(32 * 48, dtype=np.float32).reshape(32, 48), np.empty((48, 32), np.float32)

    def body(code, task, a, b, _):
        vector.transpose(
            code, Matrix(a, 48, code.lanes), 32, 48, vector.store_rows(Matrix(b, 32, code.lanes))
        )

    threads.run([job(target, body, a, b)], 1)
    np.testing.assert_array_equal(b, a.T)


@pytest.mark.parametrize("count", [1, 2, 7])
def test_every_task_of_every_job_runs_once(target, count):
    def body(code, task, counters, *_):
        (counters.view(I64) + task).take_next()

    counters = [np.zeros(tasks, np.int64) for tasks in (1000, 0, 3)]
    threads.run([job(target, body, counter, tasks=len(counter)) for counter in counters], count)
    assert all((counter == 1).all() for counter in counters)
