"""Faults that attention libraries are known for. float32 takes the kernels, float64 the portable path."""

import pytest
import torch
from support import KINDS, assert_near, qkv

from twinyoke.attention import Full, Linear, Window, attend, portable
from twinyoke.attention.problem import Problem
from twinyoke.attention.reference import attend_reference
from twinyoke.headplan.routes import routes_of

pytestmark = pytest.mark.usefixtures("kernels")

both_paths = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str
)


def column(*values, dtype):
    return torch.tensor(values, dtype=dtype).view(1, 1, len(values), -1)


@every_dtype
@pytest.mark.parametrize(("tokens", "t"), [(3, 2), (150, 1), (150, 40), (150, 129)])
@pytest.mark.parametrize("size", [1, 20])
def test_a_token_never_changes_an_earlier_output(dtype, tokens, t, size):
    q, k, v = qkv(tokens, heads=5, dtype=dtype)
    k *= size
    before = attend(q, k, v, KINDS)
    # Among large keys, a small one has far larger FAVOR+ features.
    q[:, :, t], k[:, :, t], v[:, :, t] = 9, 20 / size**2, 1e4
    after = attend(q, k, v, KINDS)
    assert torch.equal(after[:, :, :t], before[:, :, :t])
    assert not torch.equal(after[:, :, t], before[:, :, t])


@every_dtype
@pytest.mark.parametrize("tokens", [3, 40])
def test_a_window_is_not_one_too_wide(dtype, tokens):
    v = column(1, *[0] * (tokens - 1), dtype=dtype)
    q = torch.zeros_like(v)
    assert attend(q, q, v, Window(2)).flatten()[:3].tolist() == [1, 0.5, 0]
    assert attend(q, q, v, Window(3), causal=False).flatten()[:3].sign().tolist() == [1, 1, 0]


@both_paths
def test_the_query_is_applied_after_the_running_sum(dtype):
    q, k, v = (column(*x, dtype=dtype) for x in [(0, 2), (0, 0), (0, 1)])
    assert attend(q, k, v, Linear("elu")).flatten().tolist() == pytest.approx([0, 0.5])


@every_dtype
@pytest.mark.parametrize("tokens", [3, 70])
def test_a_query_that_sees_no_key_gives_zeros(dtype, tokens):
    q, k, v = qkv(tokens, heads=5, dtype=dtype)
    mask = torch.zeros(2, tokens, dtype=torch.bool)
    mask[0, -1] = True
    out = attend(q, k, v, KINDS, key_mask=mask)
    assert not out[0, :, :-1].any() and not out[1].any()
    assert_near(out[0, :, -1], v[0, :, -1])
    assert not attend(q, k, v, KINDS, key_mask=mask, causal=False)[1].any()


@both_paths
@pytest.mark.parametrize(("padding", "tokens"), [(2, 2), (2, 60), (150, 60)])
@pytest.mark.parametrize("causal", [True, False])
def test_padding_changes_nothing_whatever_it_holds(dtype, padding, tokens, causal):
    q, k, v = qkv(padding + tokens, heads=5, dtype=dtype)
    k[:, :, :padding], v[:, :, :padding] = torch.nan, torch.inf
    mask = (torch.arange(padding + tokens) >= padding).expand(2, -1)
    alone = attend(*(x[:, :, padding:] for x in (q, k, v)), KINDS, causal=causal)
    assert_near(attend(q, k, v, KINDS, key_mask=mask, causal=causal)[:, :, padding:], alone)


def test_padding_gets_no_gradient_and_spoils_none():
    q, k, v = qkv(90, heads=5)
    k[:, :, :70], v[:, :, :70] = torch.nan, torch.inf
    mask = (torch.arange(90) >= 70).expand(2, -1)
    inputs = [x.requires_grad_() for x in (q, k, v)]
    for gradient in torch.autograd.grad(attend(*inputs, KINDS, key_mask=mask).sum(), inputs):
        assert not gradient[:, :, :70].any() and gradient.isfinite().all() and gradient.any()


@every_dtype
@pytest.mark.parametrize("queries", [1, 100])
def test_huge_logits_give_averages_of_values(dtype, queries):
    q, k, v = qkv(queries, 100, heads=5, dtype=dtype)
    out = attend(q * 3000, k * 3000, torch.ones_like(v), KINDS)
    assert_near(out, torch.ones_like(out))


@pytest.mark.parametrize("kind", [Linear(), Linear("elu")], ids=str)
@pytest.mark.parametrize("queries", [2, 200])
def test_linear_features_far_outside_the_range_of_float32(kind, queries):
    """Each key's features dwarf those before it, so the offsets must rise at nearly every token."""
    q, k, v = qkv(queries, 200)
    k = k - torch.linspace(300 if kind.feature_map == "elu" else 10, 0, 200)[:, None]
    expected = attend_reference(q * 8, k, v, kind)
    assert_near(attend(q * 8, k, v, kind), expected)
    out = torch.empty_like(q)
    portable.run(Problem(q * 8, k, v, out, routes_of([kind] * 2, 2), True, 24**-0.5))
    assert_near(out, expected)


@pytest.mark.parametrize("gradients", [False, True])
def test_float16_sums_do_not_overflow(gradients):
    q = torch.zeros(1, 5, 3000, 24, dtype=torch.float16, requires_grad=gradients)
    v = torch.full_like(q, 60_000)
    assert_near(attend(q, q, v, KINDS), v)


@both_paths
@pytest.mark.parametrize("queries", [1, 40])
def test_nan_in_a_visible_key_is_not_hidden(dtype, queries):
    q, k, v = qkv(queries, 40, heads=5, dtype=dtype)
    k[:, :, -1, 3] = torch.nan
    out = attend(q, k, v, KINDS)
    assert out[:, :, -1].isnan().all() and out[:, :, :-1].isfinite().all()


def test_sizes_beyond_any_length_mean_full():
    q, k, v = qkv(50)
    assert_near(attend(q, k, v, [Window(10**30), Window(1, sinks=10**30)]), attend(q, k, v, Full()))
