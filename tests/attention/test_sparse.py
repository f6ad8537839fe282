"""Sparse heads keep to their definition: what they leave out is small, and the rest is exact."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TOLERANCE, assert_near, qkv

from twinyoke.attention import Full, Linear, Sparse, Window, attend
from twinyoke.attention.kv_cache import KVCache
from twinyoke.attention.reference import attend_reference
from twinyoke.headplan.growth import Growth
from twinyoke.headplan.routes import routes_of

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def weights_of(attention, q, k, heads, **options):
    """[batch, heads, queries, keys]: values that are one-hot show each key's weight."""
    one_hot = torch.eye(k.shape[2], 32 * math.ceil(k.shape[2] / 32), dtype=k.dtype).expand(
        *k.shape[:2], -1, -1
    )
    return torch.cat([attention(q, k, v, heads, **options) for v in one_hot.split(32, 3)], 3).double()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=25)
@given(
    st.sampled_from([(1, 700), (3, 290), (17, 17), (150, 300), (300, 300)]),
    st.sampled_from([1e-3, 0.03, 0.5, 1.0]),
    st.booleans(),
    st.booleans(),
)
def test_only_small_weights_are_left_out(dtype, lengths, threshold, causal, is_masked):
    q, k, _ = qkv(*lengths, heads=4, kv_heads=2, dtype=dtype)
    options = {"causal": causal, "scale": 0.45, "key_mask": None}
    if is_masked:
        options["key_mask"] = (torch.rand(2, lengths[1]) > 0.3) & (torch.arange(lengths[1]) > lengths[1] // 3)
    heads = [Sparse(threshold), Full(), Sparse(threshold), Sparse(threshold)]
    found, exact = (weights_of(attention, q, k, heads, **options) for attention in (attend, attend_reference))
    # float16 rounds the least weights to zero by itself.
    left_out = (found == 0) & (exact > 1e-6)
    assert (exact <= 1.001 * threshold * exact.amax(3, keepdim=True))[left_out].all()
    assert not left_out[:, 1].any() and (left_out.any() or lengths[1] < 100)
    kept = exact * ~left_out
    assert_near(found, (kept / kept.sum(3, keepdim=True)).nan_to_num(), max(TOLERANCE[dtype], 1e-4))


@pytest.mark.parametrize("queries", [1, 2000])
def test_flat_attention_loses_nothing_and_one_far_key_is_found(queries):
    q, k, v = qkv(queries, 2000, batch=1)
    assert_near(attend(q / 50, k, v, Sparse(0.1)), attend_reference(q / 50, k, v, Full()))
    k[:, :, 777] = 20 * q[:, :, -1]
    assert_near(attend(q, k, v, Sparse(0.1))[:, :, -1], v[:, :, 777])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("queries", "cut"), [(500, 131), (500, 377), (4, 498)])
def test_no_later_token_and_no_other_row_changes_a_bit(dtype, queries, cut):
    q, k, v = qkv(500, heads=4, kv_heads=2, dtype=dtype)
    before = attend(q[:, :, -queries:], k, v, Sparse(0.01), scale=0.6)
    q[0], k[0] = q[0].flip(1), k[0].flip(1)
    q[:, :, cut:], k[:, :, cut:] = 0, 5 * k[:, :, cut:]  # The later queries now keep every key.
    after, earlier = attend(q[:, :, -queries:], k, v, Sparse(0.01), scale=0.6), cut - (500 - queries)
    assert torch.equal(after[1, :, :earlier], before[1, :, :earlier])


def test_a_decode_step_does_not_read_the_values_that_it_skips():
    q, k, v = qkv(1, 3000, batch=1)
    k[:, :, 0] = 20 * q[:, :, 0]
    v[:, :, 1:] = math.nan
    assert_near(attend(q, k, v, Sparse(1e-3))[:, :, 0], v[:, :, 0])


@pytest.mark.parametrize("queries", [1, 300])
def test_a_key_that_is_nan_is_not_skipped(queries):
    q, k, v = qkv(queries, 300, batch=1)
    k[:, :, 0], k[:, :, 100] = 20 * q[:, :, -1], math.nan
    assert attend(q, k, v, Sparse(0.1))[:, :, -1].isnan().all()


def test_it_runs_as_full_for_gradients_and_on_the_portable_path():
    tensors = qkv(200)
    assert not torch.allclose(attend(*tensors, Sparse(0.5)), attend(*tensors, Full()), atol=0.01)
    doubles = [x.double() for x in tensors]
    assert torch.equal(attend(*doubles, Sparse(0.5)), attend(*doubles, Full()))
    inputs = [x.requires_grad_() for x in tensors]
    found, expected = (
        (out := attend(*inputs, kind), *torch.autograd.grad(out.square().sum(), inputs))
        for kind in (Sparse(0.5), Full())
    )
    assert all(map(torch.equal, found, expected))


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 70])
def test_it_runs_as_full_on_a_gpu(triton, queries):
    tensors, heads = qkv(queries, 70, heads=3), [Sparse(0.5), Window(9), Linear()]
    assert_near(attend(*tensors, heads), attend_reference(*tensors, heads))


def test_it_compiles_with_no_graph_break():
    compiled, tensors = torch.compile(attend, fullgraph=True, backend="aot_eager"), qkv(200)
    for threshold in (0.1, 0.02):
        assert torch.equal(compiled(*tensors, Sparse(threshold)), attend(*tensors, Sparse(threshold)))


def test_its_cache_keeps_every_token_and_rewinds_freely():
    (q, k, v), cache = qkv(400), KVCache(routes_of([Sparse(1e-7)] * 2, 2))
    cache.attend(q, k, v, None, 0.5, None)
    cache.forget(350)
    again = cache.attend(q[:, :, 50:], k[:, :, 50:], v[:, :, 50:], None, 0.5, None)
    assert_near(again, attend_reference(q, k, v, Full(), scale=0.5)[:, :, 50:])


def test_past_the_checked_length_the_threshold_falls_in_proportion():
    growth = Growth(1024)
    assert [growth.kind_at(Sparse(0.5), position) for position in (1023, 1024, 2048, 4100)] == [
        Sparse(0.5), Sparse(0.5), Sparse(0.25), Sparse(0.125),
    ]  # fmt: skip
    assert growth.bidirectional(Sparse(0.75), 2048) == Sparse(0.25)


@given(st.floats(0, 1))
def test_every_threshold_survives_its_encoding(threshold):
    assert Sparse.decode(*Sparse(threshold).encode()) == Sparse(threshold)


@pytest.mark.parametrize("threshold", [-0.1, 1.5, math.nan, math.inf, "0.1", None, True])
def test_a_bad_threshold_is_refused(threshold):
    with pytest.raises((TypeError, ValueError), match="Sparse's threshold must be"):
        Sparse(threshold)
