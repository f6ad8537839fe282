"""The ggml device host, without llama.cpp. test_backend_ops.py compares it with ggml itself."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from twinyoke.ggml.devices import operations
from twinyoke.ggml.devices.device import Op, Tensor
from twinyoke.ggml.devices.host import Host
from twinyoke.kernels.cpu.matmul.weight import Weight, matmul


def described(array, kind="f32"):
    return Tensor("", kind, array.shape, array.strides, 1, array.itemsize, array.ctypes.data, "", None)


def guarded(*shape):
    """A result, and the array around it, which must stay NaN."""
    whole = np.full((*shape[:2], shape[2] + 1, shape[3] + 3), np.nan, np.float32)
    return whole[:, :, :-1, :-3], whole


@pytest.mark.parametrize(("kind", "name"), [("f32", "float32"), ("f16", "float16"), ("q8_0", "q8_0")])
@settings(max_examples=15)
@given(st.integers(1, 70), st.sampled_from([1, 7, 550]), st.integers(1, 2))
def test_a_product_is_written_between_the_gaps_of_its_output(kind, name, rows, tokens, threads):
    random, host = np.random.default_rng(rows), Host()
    if kind == "q8_0":
        if host.byte_target is None:
            pytest.skip("this CPU has no dot products of bytes")
        data = random.integers(0, 64, (1, 2, rows, 3 * 34), np.uint8)
        strides = *data.strides[:3], 34
        weights = Tensor("", kind, (1, 2, rows, 96), strides, 32, 34, data.ctypes.data, "", None)
    else:
        data = random.normal(size=(1, 2, rows, 96)).astype(name)
        weights = described(data, kind)
    x, (out, whole) = torch.randn(2, 4, tokens, 96).numpy(), guarded(2, 4, tokens, rows)
    op = Op("MUL_MAT", (weights, described(x)), described(out), {"hint": 0})
    assert host.refuses(op) is None
    host.repeat(0, lambda: op, threads)
    assert np.array_equal(out, matmul(x, Weight.pack(data, name)))
    assert np.isnan(whole[:, :, -1]).all() and np.isnan(whole[..., -3:]).all()


@settings(max_examples=70)
@given(
    st.sampled_from([1, 4, 19, 130, 530]),
    st.sampled_from([1, 40, 256, 701]),
    st.sampled_from(["none", "causal", "window", "scattered", "alibi"]),
    st.sampled_from([0.0, 3.0]),
    st.booleans(),
    st.sampled_from([(), (1e-8, 0) * 3]),
)
def test_attention_takes_any_mask(queries, keys, pattern, softcap, has_sinks, thresholds):
    q, (k, v) = torch.randn(2, 6, queries, 24), torch.randn(2, 2, 3, keys, 24).half()
    distance = (torch.arange(queries) + keys - queries)[:, None] - torch.arange(keys)
    hidden = {"window": (distance < 0) | (distance > 50), "scattered": torch.rand(queries, keys) < 0.7}
    mask = (-distance.abs() if pattern == "alibi" else torch.zeros(queries, keys)).half()
    mask = (
        None
        if pattern == "none"
        else mask.masked_fill(hidden.get(pattern, distance < 0), -np.inf)[None, None]
    )
    inputs = [q, k, v, mask, torch.randn(1, 1, 1, 6) if has_sinks else None, None]
    kinds = {torch.float32: "f32", torch.half: "f16"}
    tensors = tuple(None if x is None else described(x.numpy(), kinds[x.dtype]) for x in inputs)
    out, whole = guarded(2, queries, 6, 24)
    options = {"scale": 0.3, "max_bias": 8.0 if pattern == "alibi" else 0.0, "softcap": softcap}
    op = Op("FLASH_ATTN_EXT", tensors, described(out), options)
    host = Host()
    host.thresholds = lambda op: thresholds
    for _ in range(2):  # The second time, the launch is replayed.
        out[:] = np.nan
        host.repeat(0, lambda: op, 2)
    assert np.allclose(out, operations.compute(op, inputs), rtol=0, atol=1e-4)
    assert np.isnan(whole[:, :, -1]).all() and np.isnan(whole[..., -3:]).all()


@pytest.mark.parametrize("queries", [1, 40])
def test_attention_reads_a_q8_0_cache(queries):
    random, q = np.random.default_rng(0), torch.randn(1, 4, queries, 64)
    blocks = np.empty((2, 1, 2, 300, 2), [("scale", np.float16), ("bytes", np.int8, 32)])
    blocks["scale"], blocks["bytes"] = (
        random.random(blocks.shape) / 50,
        random.integers(-127, 128, (*blocks.shape, 32)),
    )
    k, v = torch.from_numpy(blocks["scale"][..., None].astype(np.float32) * blocks["bytes"]).flatten(-2)
    cache = [Tensor("", "q8_0", k.shape, x.strides, 32, 34, x.ctypes.data, "", None) for x in blocks]
    out, options = np.empty((1, queries, 4, 64), np.float32), {"scale": 0.2, "max_bias": 0.0, "softcap": 0.0}
    op = Op("FLASH_ATTN_EXT", (described(q.numpy()), *cache, None, None, None), described(out), options)
    assert Host().refuses(op) is None
    Host().repeat(0, lambda: op, 2)
    assert np.allclose(out, operations.compute(op, [q, k, v, None, None, None]), rtol=0, atol=1e-4)


@settings(max_examples=30)
@given(
    st.sampled_from([(1, 1), (7, 1), (6, 3), (32, 8)]),
    st.integers(1, 4),
    st.sampled_from([3, 129, 700]),
    st.sampled_from([1, 2, 16]),
    st.sampled_from([0, 1e-8]),
)
def test_a_decode_step_over_llamas_cache(head_counts, queries, keys, threads, threshold):
    """It lies [key, head], and cells that the mask hides may hold anything."""
    heads, kv_heads = head_counts
    q, k, v = (
        torch.randn(1, heads, queries, 32),
        *(torch.randn(1, keys, kv_heads, size).half().transpose(1, 2) for size in (32, 20)),
    )
    unused = torch.rand(keys) < 0.3
    unused[-1] = False
    mask = torch.zeros(1, 1, queries, keys).half().masked_fill(unused, -np.inf)
    (out, whole), options = guarded(1, queries, heads, 20), {"scale": 0.3, "max_bias": 0.0, "softcap": 0.0}
    tensors = described(q.numpy()), *(described(x.numpy(), "f16") for x in (k, v, mask)), None, None
    op, host = Op("FLASH_ATTN_EXT", tensors, described(out), options), Host()
    expected = operations.compute(op, [q, k, v, mask, None, None])
    k[:, :, unused] = v[:, :, unused] = np.nan
    host.thresholds = lambda op: [threshold] * heads
    host.repeat(0, lambda: op, threads)
    assert np.allclose(out, expected, rtol=0, atol=1e-4) and np.isnan(whole[..., -3:]).all()
