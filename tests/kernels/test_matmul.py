"""Products with a `Weight`, against NumPy in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from twinyoke.kernels.cpu.matmul.weight import FORMATS, Weight, matmul
from twinyoke.kernels.cpu.target import BYTE_TARGETS, host_targets

needs_byte_dots = pytest.mark.skipif(not host_targets(BYTE_TARGETS), reason="no dot products of bytes")

HALVES = {"q8_0": [0], "q4_0": [0], "q5_0": [0], "q4_K": [0, 2], "q5_K": [0, 2], "q6_K": [208]}
"""Where a block has its float16 scales."""


def fields(raw, bits):
    """[..., n] bytes as [..., field, n]."""
    return (raw[..., None, :] >> np.arange(0, 8, bits)[:, None] & (1 << bits) - 1).astype(np.int32)


def decoded(kind, blocks):
    """[block, byte] as [block, weight]."""
    scale, *minimum = (
        blocks[:, at : at + 2].copy().view(np.float16).astype(np.float64) for at in HALVES[kind]
    )
    count = len(blocks)
    if kind == "q8_0":
        return scale * blocks[:, 2:].view(np.int8)
    if kind == "q4_0":
        return scale * (fields(blocks[:, 2:], 4).reshape(count, 32) - 8)
    if kind == "q5_0":
        fifth = np.unpackbits(blocks[:, 2:6], axis=1, bitorder="little")
        return scale * (fields(blocks[:, 6:], 4).reshape(count, 32) + 16 * fifth - 16)
    if kind == "q6_K":
        low = fields(blocks[:, :128].reshape(count, 2, 64), 4).reshape(count, 16, 16)
        high = fields(blocks[:, 128:192].reshape(count, 2, 32), 2).reshape(count, 16, 16)
        return scale * (blocks[:, 192:208, None].view(np.int8) * (low + 16 * high - 32)).reshape(count, 256)
    a, b, c = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales, minima = (np.hstack([low & 63, rest | low >> 6 << 4]) for low, rest in ((a, c & 15), (b, c >> 4)))
    values = fields(blocks[:, -128:].reshape(count, 4, 32), 4).reshape(count, 8, 32)
    values += 16 * fields(blocks[:, 16:48], 1) if kind == "q5_K" else 0
    return ((scale * scales)[..., None] * values - (minimum[0] * minima)[..., None]).reshape(count, 256)


def random_blocks(kind, rows, count, random):
    """[row, byte], and the weights that they stand for."""
    blocks = random.integers(0, 256, (rows * count, FORMATS[kind].block[2]), np.uint8)
    for at in HALVES[kind]:
        blocks[:, at : at + 2] = random.normal(size=(len(blocks), 1)).astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1), decoded(kind, blocks).reshape(rows, -1)


@pytest.mark.parametrize("target", host_targets(BYTE_TARGETS), ids=lambda target: target.name)
@pytest.mark.parametrize("kind", HALVES)
@settings(max_examples=15)
@given(
    st.integers(1, 70), st.sampled_from([1, 2, 7, 27]), st.sampled_from([1, 5, 33, 600]), st.integers(1, 2)
)
def test_a_quantized_product_is_exact_for_activations_that_are_bytes(
    kind, target, rows, count, tokens, threads
):
    random = np.random.default_rng(rows)
    blocks, matrix = random_blocks(kind, rows, count, random)
    x = random.integers(-127, 128, (1, 2, tokens, matrix.shape[1] // 32, 32))
    x[..., 0] = 127
    x[0, 0, 0] = -127  # With the weights' own extremes, this is what would overflow 16 bits.
    x = (x * np.exp2(random.integers(-3, 3, (*x.shape[:4], 1)))).reshape(1, 2, tokens, -1).astype(np.float32)
    error = np.abs(matmul(x, Weight.pack(blocks, kind, target), threads) - x @ matrix.T)
    assert (error <= 2e-6 * (np.abs(x) @ np.abs(matrix).T)).all()


@needs_byte_dots
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_an_activation_that_is_not_finite_reaches_only_its_token(poison):
    blocks, matrix = random_blocks("q4_0", 20, 2, np.random.default_rng(0))
    x = np.ones((9, 64), np.float32)
    x[3, 40], x[5] = poison, 0
    out = matmul(x, Weight.pack(blocks, "q4_0"))
    assert not np.isfinite(out[3]).any() and not out[5].any()
    assert np.allclose(out[4], matrix.sum(1), rtol=1e-4)


@pytest.mark.skipif(not FORMATS["q4_0 interleaved"].best_target(), reason="this layout is for x86")
def test_interleaved_rows_give_the_same_result():
    random = np.random.default_rng(0)
    blocks, _ = random_blocks("q4_0", 40, 3, random)
    by_block = blocks.reshape(5, 8, 3, 18).swapaxes(1, 2)
    nibbles = by_block[..., 2:].reshape(5, 3, 8, 2, 8).swapaxes(2, 3) ^ 0x88
    stored = np.concatenate([by_block[..., :2].reshape(5, 3, -1), nibbles.reshape(5, 3, -1)], -1)
    x = random.normal(size=(7, 96)).astype(np.float32)
    out = matmul(x, Weight.pack(stored.reshape(40, -1), "q4_0 interleaved"))
    assert np.array_equal(out, matmul(x, Weight.pack(blocks, "q4_0")))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@settings(max_examples=15)
@given(
    st.integers(1, 70), st.sampled_from([1, 17, 64, 1100]), st.sampled_from([1, 7, 550]), st.integers(1, 2)
)
def test_a_float_product_shares_its_weights_among_matrices(dtype, rows, depth, tokens, threads):
    weights, x = torch.randn(1, 2, rows, depth).to(getattr(torch, dtype)), torch.randn(2, 4, tokens, depth)
    out = matmul(x.numpy(), Weight.pack(weights.view(torch.uint8).numpy(), dtype), threads)
    expected = x.double() @ weights.double().repeat_interleave(2, 1).mT
    assert np.allclose(out, expected, rtol=0, atol=2e-5 * depth**0.5)


@pytest.mark.parametrize("shape", [(37,), (0, 37), (3, 5, 37)])
def test_operands_may_have_any_strides(shape):
    matrix = torch.randn(37, 65).numpy()
    x = torch.randn(shape[::-1]).numpy().T
    out = matmul(x, Weight.pack(matrix.T, "float32"))
    assert out.shape == (*shape[:-1], 65) and np.allclose(out, x @ matrix.astype(float), rtol=0, atol=1e-4)


def test_contiguous_data_is_not_copied():
    matrix = np.ones((3, 5), np.float16)
    assert Weight.pack(matrix, "float16").data.address == matrix.ctypes.data


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (np.zeros((2, 32), np.uint8), "q2_K", "no kernel for q2_K"),
        (np.zeros((2, 32), np.float32), "float16", "cannot be float32"),
        (np.zeros(32, np.float32), "float32", r"of shape \(32,\)"),
        (np.zeros((2, 0), np.float32), "float32", "2 rows of 0 bytes"),
        pytest.param(np.zeros((2, 35), np.uint8), "q8_0", "2 rows of 35 bytes", marks=needs_byte_dots),
    ],
)
def test_bad_weights_are_refused(data, name, message):
    with pytest.raises(ValueError, match=message):
        Weight.pack(data, name)


@pytest.mark.parametrize("shape", [(2, 3, 6), (3, 3, 5), (1, 1, 2, 3, 5)])
def test_activations_that_do_not_fit_are_refused(shape):
    with pytest.raises(ValueError, match=r"does not fit a weight of shape \(1, 2, 4, 5\)"):
        matmul(np.zeros(shape, np.float32), Weight.pack(np.zeros((2, 4, 5), np.float32), "float32"))
