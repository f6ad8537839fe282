import emulated
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.codegen.rows import Strided
from twinyoke.kernels.cpu.huge_pages import aligned_zeros
from twinyoke.kernels.cpu.matmul import quantize, rotation
from twinyoke.kernels.cpu.matmul.bfloat import BFloatProduct
from twinyoke.kernels.cpu.matmul.floating import FloatProduct
from twinyoke.kernels.cpu.matmul.int8 import Int8Weight, activation_words, block_size
from twinyoke.kernels.cpu.matmul.panels import Stack
from twinyoke.kernels.cpu.matmul.streaming import float_job
from twinyoke.kernels.cpu.matmul.weight import Weight, matmul
from twinyoke.kernels.cpu.step import rows
from twinyoke.kernels.cpu.step.driver import JobList
from twinyoke.kernels.cpu.target import TARGETS, host_int8_target, host_target
from twinyoke.kernels.cpu.threads import Job

pytestmark = pytest.mark.skipif(host_int8_target() is None, reason="this CPU cannot multiply bytes")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def product(x, w, passes=1, smoothing=None, target=None, threads=2):
    """With NaN around the result, which must stay there."""
    target, (tokens, depth), width = target or host_int8_target(), x.shape, rotation.rotated_width(x.shape[1])
    for_input, for_weights = rotation.factors(np.ones(depth) if smoothing is None else smoothing)
    weight = Int8Weight(len(w), depth, target, aligned_zeros(Int8Weight.size(len(w), depth, target)))
    weight.pack(0, len(w), Strided(w.ctypes.data, 0, 0, depth, 1, depth), "float32", for_weights, threads)
    scaled = np.pad(x * for_input, ((0, 0), (0, width - depth)))
    rounded = np.empty((tokens, passes * activation_words(target, width, block_size(width))), np.int32)
    out = np.full((tokens + 1, len(w) + 3), np.nan, np.float32)
    program = rows.RowProgram((None, None), (rows.Quantize(0, 1, width, block_size(width), passes, 1),))
    slots = [rows.Slot(array.ctypes.data, array.strides[0]) for array in (scaled, rounded)]
    first = Job(jit.load(program, target), tokens, (rows.Arguments(tokens, 1), *slots))
    second = weight.job(rounded.ctypes.data, tokens, passes, out.ctypes.data, out.shape[1], threads)
    JobList([first, second], threads, target).run()
    assert np.isnan(out[tokens:]).all() and np.isnan(out[:, len(w) :]).all()
    return out[:tokens, : len(w)]


def error(found, x, w):
    expected = x.astype(np.float64) @ w.T
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def reference(x, w):
    depth = x.shape[1]
    matrix = rotation.rotation_matrix(rotation.rotated_width(depth))[:depth]
    sides = []
    for values, factors, side in zip(
        (x, w), rotation.factors(np.ones(depth)), (quantize.ACTIVATIONS, quantize.WEIGHTS), strict=True
    ):
        blocks = ((values * factors) @ matrix).reshape(len(values), -1, block_size(matrix.shape[1]))
        scale = quantize.reference_scale(blocks, side)
        if side == quantize.WEIGHTS:  # Up to a bfloat16.
            fraction, exponent = np.frexp(scale)
            scale = np.ldexp(np.ceil(fraction * 256) / 256, exponent)
        sides.append((np.round(blocks / scale) * scale).reshape(len(values), -1))
    return sides[0] @ sides[1].T


@settings(max_examples=40)
@given(st.integers(1, 70), st.integers(1, 150), st.sampled_from([17, 100, 576, 1500]), st.integers(1, 5))
def test_a_product_is_its_reference(tokens, count, depth, threads):
    x, w = normal(tokens, depth), normal(count, depth, seed=1)
    found = product(x, w, threads=threads)
    # A value that lies on a tie may round the other way, which moves a sum by about 0.001 sqrt(depth) or
    # less.
    assert np.abs(found - reference(x, w)).max() < 0.2
    assert np.linalg.norm(found - x @ w.T) < 0.05 * np.sqrt(depth * found.size)


def test_rounding_loses_what_the_search_assumes_and_two_passes_only_the_weights_part():
    x, w = normal(40, 576), normal(100, 576, seed=1)
    assert 0.0095 < error(product(x, w), x, w) < 0.0115
    assert 0.006 < error(product(x, w, passes=2), x, w) < 0.007
    assert np.linalg.norm(product(x, w) - reference(x, w)) < 3e-4 * np.linalg.norm(reference(x, w))


def worst_rows():
    """Rows that come out of the rotation flat or in bursts. Times itself, each is at the limits."""
    patterns = [
        np.ones(64),
        np.tile([1, -1], 32),
        np.tile([1, 1, 0, 0], 16),
        np.arange(64) < 16,
        np.arange(64) < 2,
    ]
    rotated = np.array([sign * 1.0 * pattern for pattern in patterns for sign in (1, -1)])
    factors = rotation.factors(np.ones(64))[0]
    return (rotated @ np.linalg.inv(rotation.rotation_matrix(64)) / factors).astype(np.float32)


@pytest.mark.parametrize(
    "target", emulated.INT8_TARGETS, ids=lambda target: f"{target.name} {target.byte_dot}"
)
@pytest.mark.parametrize("passes", [1, 2])
def test_every_instruction_gives_the_same_sums_and_none_overflows(target, passes, monkeypatch):
    x = np.concatenate([worst_rows(), normal(13, 64)])
    here = product(x, x, passes)
    assert error(here, x, x) < 0.01
    there = product(x, x, passes, target=emulated.emulate(target, monkeypatch))
    np.testing.assert_allclose(there, here, atol=2e-3 * np.abs(here).max())


def test_an_outlier_in_one_channel_is_smoothed_away():
    x, w, smoothing = normal(20, 100), normal(50, 100, seed=1), np.ones(100)
    x[:, 7] *= 1e4
    w[:, 7] /= 1e4
    smoothing[7] = 1e4
    assert error(product(x, w, smoothing=smoothing), x, w) < 0.015 and error(product(x, w), x, w) > 1


@pytest.mark.parametrize("factor", [0, 1e-25, 1e4, 1e30, np.nan, np.inf])
@pytest.mark.parametrize("passes", [1, 2])
def test_one_token_or_weight_row_of_any_size_leaves_the_others_alone(factor, passes):
    x, w = normal(5, 100), normal(50, 100, seed=1)
    plain, odd_x, odd_w = product(x, w, passes), x.copy(), w.copy()
    odd_x[0] *= factor
    odd_w[0] *= factor
    for found, expected in ((product(odd_x, w, passes), plain), (product(x, odd_w, passes).T, plain.T)):
        assert np.array_equal(found[1:], expected[1:])
        if np.isfinite(factor):
            np.testing.assert_allclose(found[0], factor * expected[0], atol=0.3 * factor)
        else:
            assert np.isnan(found[0]).all()


@pytest.mark.parametrize("width", [1, 100, 576, 11008, 13824, 18944, 28672])
def test_padding_wastes_little(width):
    assert width <= rotation.rotated_width(width) <= max(width + 15, 1.05 * width)


@settings(max_examples=60)
@given(
    st.integers(1, 20),
    st.integers(1, 200),
    st.sampled_from([5, 100]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.booleans(),
)
def test_float_weights_are_read_in_place_in_either_layout(tokens, count, depth, dtype, transposed):
    x, w = normal(tokens, depth), torch.from_numpy(normal(count, depth, seed=1)).to(dtype)
    stored = w.T.contiguous() if transposed else w
    data = Stack(stored.data_ptr(), 0, 0, stored.shape[1] * stored.itemsize)
    weight = Weight(FloatProduct(str(dtype)[6:], transposed), host_target(), (1, 1, count, depth), data)
    out = np.full((tokens, count + 1), np.nan, np.float32)
    into = Stack(out.ctypes.data, 0, 0, out.strides[0])
    JobList(
        [float_job(weight, Stack(x.ctypes.data, 0, 0, 4 * depth), tokens, into, 2)], 2, host_target()
    ).run()
    np.testing.assert_allclose(out[:, :-1], x @ w.float().numpy().T, atol=1e-4)
    assert np.isnan(out[:, -1]).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "target", [None, *(x for x in TARGETS if x.bf16_dot)], ids=lambda x: x.name if x else "host"
)
def test_the_bfloat16_product_rounds_both_sides_and_no_more(target, dtype, monkeypatch):
    target = emulated.emulate(target, monkeypatch) if target else BFloatProduct("float32").best_target()
    if target is None:
        pytest.skip("this CPU has no bfloat16 dot instruction")
    x, w = torch.from_numpy(normal(23, 1120)), torch.from_numpy(normal(70, 1120, seed=1)).to(dtype)
    data = Stack(w.data_ptr(), 0, 0, 1120 * w.itemsize)
    found = matmul(x.numpy(), Weight(BFloatProduct(str(dtype)[6:]), target, (1, 1, *w.shape), data), 2)
    np.testing.assert_allclose(found, x.bfloat16().float() @ w.bfloat16().float().T, atol=2e-4)


def run_rows(program, *arrays, repeats=1, threads=2):
    slots = [rows.Slot(array.ctypes.data, array.strides[0]) for array in arrays]
    jobs = []
    for number in range(repeats):
        order = slots[::-1] if number % 2 else slots
        # Tasks of changing size, so that a row passes from thread to thread.
        per_task = 1 + number % 3
        jobs.append(
            Job(
                jit.load(program, host_target()),
                -(-len(arrays[0]) // per_task),
                (len(arrays[0]), per_task, *order),
            )
        )
    JobList(jobs, threads, host_target()).run()


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_each_job_sees_all_of_the_one_before_with_more_threads_than_cores(threads):
    first, second = np.zeros((2, 50, 4096), np.float32)
    increment = rows.Loop(1, 4096, rows.Apply("add", (rows.Place(0), 1.0)), rows.Place(1))
    run_rows(rows.RowProgram((None, None), (increment,)), first, second, repeats=300, threads=threads)
    assert (first == 300).all() and (second == 299).all()


@pytest.mark.parametrize("name", ["sin", "cos", "silu", "gelu", "gelu_tanh", "relu", "softplus"])
def test_row_functions_are_torchs(name):
    x = torch.cat([torch.randn(4, 21) * 3, torch.rand(4, 21) * 2e6 - 1e6, torch.full((1, 21), torch.nan)])
    found = np.empty(x.shape, np.float32)
    run_rows(
        rows.RowProgram((None, None), (rows.Loop(1, 21, rows.Apply(name, (rows.Place(0),)), rows.Place(1)),)),
        x.numpy(),
        found,
    )
    functions = {
        "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
        "sin": torch.sin,
        "cos": torch.cos,
    }
    expected = (functions.get(name) or getattr(torch.nn.functional, name))(x.double())
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)
