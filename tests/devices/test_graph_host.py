"""The kernels of the ggml device host, against NumPy. tests/ggml holds them to ggml itself."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from twinyoke.ggml.devices import operations
from twinyoke.ggml.devices.device import Op, Tensor
from twinyoke.ggml.devices.host import Host
from twinyoke.kernels.cpu.matmul.formats import FORMATS
from twinyoke.kernels.cpu.target import BYTE_TARGETS, host_targets

HALVES = {"q8_0": [0], "q4_0": [0], "q5_0": [0], "q4_K": [0, 2], "q5_K": [0, 2], "q6_K": [208]}
"""Where a block has its float16 scales."""


def fields(raw, bits):
    """[..., n] bytes as [..., field, n]."""
    return (raw[..., None, :] >> np.arange(0, 8, bits)[:, None] & (1 << bits) - 1).astype(np.int32)


def decoded(kind, blocks):
    """[block, byte] as [block, weight]."""
    step, *floor = (blocks[:, at : at + 2].copy().view(np.float16).astype(np.float64) for at in HALVES[kind])
    count = len(blocks)
    if kind == "q8_0":
        return step * blocks[:, 2:].view(np.int8)
    if kind == "q4_0":
        return step * (fields(blocks[:, 2:], 4).reshape(count, 32) - 8)
    if kind == "q5_0":
        fifth = np.unpackbits(blocks[:, 2:6], axis=1, bitorder="little")
        return step * (fields(blocks[:, 6:], 4).reshape(count, 32) + 16 * fifth - 16)
    if kind == "q6_K":
        low = fields(blocks[:, :128].reshape(count, 2, 64), 4).reshape(count, 16, 16)
        high = fields(blocks[:, 128:192].reshape(count, 2, 32), 2).reshape(count, 16, 16)
        return step * (blocks[:, 192:208, None].view(np.int8) * (low + 16 * high - 32)).reshape(count, 256)
    a, b, c = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales, minima = (np.hstack([own & 63, rest | own >> 6 << 4]) for own, rest in ((a, c & 15), (b, c >> 4)))
    values = fields(blocks[:, -128:].reshape(count, 4, 32), 4).reshape(count, 8, 32)
    values += 16 * fields(blocks[:, 16:48], 1) if kind == "q5_K" else 0
    return ((step * scales)[..., None] * values - (floor[0] * minima)[..., None]).reshape(count, 256)


def described(array, kind="f32"):
    return Tensor("", kind, array.shape, array.strides, 1, array.itemsize, array.ctypes.data, "", None)


def guarded(*shape):
    """A result, and the array around it, which must stay NaN."""
    whole = np.full((*shape[:2], shape[2] + 1, shape[3] + 3), np.nan, np.float32)
    return whole[:, :, :-1, :-3], whole


def multiplied(host, weights, x, threads):
    out, whole = guarded(*x.shape[:3], weights.shape[2])
    op = Op("MUL_MAT", (weights, described(x)), described(out), {"hint": 0})
    assert host.refuses(op) is None
    host.repeat(object(), lambda: op, threads)
    assert np.isnan(whole[:, :, -1]).all() and np.isnan(whole[..., -3:]).all()
    return out


def random_blocks(kind, rows, count, random):
    own = FORMATS[kind]
    blocks = random.integers(0, 256, (rows * count, own.block_bytes), np.uint8)
    for at in HALVES[kind]:
        blocks[:, at : at + 2] = random.normal(size=(len(blocks), 1)).astype(np.float16).view(np.uint8)
    strides = 0, 0, count * own.block_bytes, own.block_bytes
    shape = 1, 1, rows, count * own.block
    return blocks, Tensor("", kind, shape, strides, own.block, own.block_bytes, blocks.ctypes.data, "", None)


@pytest.mark.parametrize("target", host_targets(BYTE_TARGETS), ids=lambda target: target.name)
@pytest.mark.parametrize("kind", FORMATS)
@settings(max_examples=15)
@given(
    st.integers(1, 70), st.sampled_from([1, 2, 7, 27]), st.sampled_from([1, 5, 33, 600]), st.integers(1, 2)
)
def test_a_quantized_product_is_exact_for_activations_that_are_bytes(
    kind, target, rows, count, tokens, threads
):
    random, host = np.random.default_rng(rows), Host()
    host.byte_target = target
    blocks, weights = random_blocks(kind, rows, count, random)
    x = random.integers(-127, 128, (1, 2, tokens, weights.shape[3] // 32, 32))
    x[..., 0] = 127
    x[0, 0, 0] = -127  # With the weights' own extremes, this is what would overflow 16 bits.
    x = (x * np.exp2(random.integers(-3, 3, (*x.shape[:4], 1)))).reshape(1, 2, tokens, -1).astype(np.float32)
    matrix = decoded(kind, blocks).reshape(rows, -1)
    error = np.abs(multiplied(host, weights, x, threads) - x @ matrix.T)
    assert (error <= 2e-6 * (np.abs(x) @ np.abs(matrix).T)).all()


@pytest.mark.skipif(not host_targets(BYTE_TARGETS), reason="this CPU has no dot products of bytes")
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_an_activation_that_is_not_finite_reaches_its_own_results_only(poison):
    blocks, weights = random_blocks("q4_0", 20, 2, np.random.default_rng(0))
    x = np.ones((1, 1, 9, 64), np.float32)
    x[0, 0, 3, 40], x[0, 0, 5] = poison, 0
    out = multiplied(Host(), weights, x, 1)[0, 0]
    assert not np.isfinite(out[3]).any() and not out[5].any()
    assert np.allclose(out[4], decoded("q4_0", blocks).reshape(20, -1).sum(1), rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("f32", torch.float32), ("f16", torch.half), ("bf16", torch.bfloat16)]
)
@settings(max_examples=15)
@given(
    st.integers(1, 70), st.sampled_from([1, 17, 64, 1100]), st.sampled_from([1, 7, 550]), st.integers(1, 2)
)
def test_a_float_product_shares_its_weights_among_matrices(kind, dtype, rows, depth, tokens, threads):
    weights, x = torch.randn(1, 2, rows, depth).to(dtype), torch.randn(2, 4, tokens, depth)
    stored = weights.view(torch.int16 if dtype.itemsize == 2 else dtype).numpy()
    out = multiplied(Host(), described(stored, kind), x.numpy(), threads)
    expected = x.double() @ weights.double().repeat_interleave(2, 1).mT
    assert np.allclose(out, expected, rtol=0, atol=2e-5 * depth**0.5)


@settings(max_examples=40)
@given(
    st.sampled_from([1, 19, 130, 530]),
    st.sampled_from([1, 40, 256, 701]),
    st.sampled_from(["none", "causal", "window", "scattered", "alibi"]),
    st.sampled_from([0.0, 3.0]),
    st.booleans(),
)
def test_attention_takes_any_mask(queries, keys, pattern, softcap, has_sinks):
    q, (k, v) = torch.randn(2, 6, queries, 24), torch.randn(2, 2, 3, keys, 24).half()
    distance = (torch.arange(queries) + keys - queries)[:, None] - torch.arange(keys)
    hidden = {"window": (distance < 0) | (distance > 50), "scattered": torch.rand(queries, keys) < 0.7}
    mask = (-distance.abs() * (pattern == "alibi")).half()
    mask = (
        None
        if pattern == "none"
        else mask.masked_fill(hidden.get(pattern, distance < 0), -np.inf)[None, None]
    )
    inputs = [q, k, v, mask, torch.randn(1, 1, 1, 6) if has_sinks else None, None]
    kinds = {torch.float32: "f32", torch.half: "f16"}
    tensors = tuple(None if own is None else described(own.numpy(), kinds[own.dtype]) for own in inputs)
    out, whole = guarded(2, queries, 6, 24)
    options = {"scale": 0.3, "max_bias": 8.0 * (pattern == "alibi"), "softcap": softcap}
    op = Op("FLASH_ATTN_EXT", tensors, described(out), options)
    Host().repeat(0, lambda: op, 2)
    assert np.allclose(out, operations.compute(op, inputs), rtol=0, atol=1e-4)
    assert np.isnan(whole[:, :, -1]).all() and np.isnan(whole[..., -3:]).all()
