"""Every path against the float64 reference."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import KINDS, assert_near, qkv

from twinyoke.attention import Full, Linear, Window, attend, portable
from twinyoke.attention.api import attend_checked
from twinyoke.attention.dispatch import solve
from twinyoke.attention.problem import Problem
from twinyoke.attention.reference import attend_reference
from twinyoke.headplan.kinds.linear import directions
from twinyoke.headplan.routes import per_head, routes_of

pytestmark = pytest.mark.usefixtures("kernels")

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def check(q, k, v, heads, **options):
    out = attend(q, k, v, heads, **options)
    assert out.dtype == q.dtype
    expected = attend_reference(q, k, v, heads, **options)
    for head in range(q.shape[1]):
        assert_near(out[:, head], expected[:, head])


def both_gradients(q, k, v, heads, *, causal=True, scale=None, key_mask=None, softcap=None):
    """Ours and the reference's: the output, then the gradients at q, k and v."""
    scale = q.shape[3] ** -0.5 if scale is None else scale
    ours, exact = (
        [x.detach().to(dtype).requires_grad_() for x in (q, k, v)] for dtype in (q.dtype, torch.float64)
    )
    out = attend_checked(*ours, per_head(heads, q.shape[1]), causal, scale, key_mask, softcap)
    expected = attend_reference(*exact, heads, causal=causal, scale=scale, key_mask=key_mask, softcap=softcap)
    g = torch.randn_like(out)
    return (out, *torch.autograd.grad(out, ours, g)), (
        expected,
        *torch.autograd.grad(expected, exact, g.double()),
    )


def check_gradients(*problem, tolerance=None, **options):
    for found, wanted in zip(*both_gradients(*problem, **options), strict=True):
        assert_near(found, wanted, tolerance)


@pytest.mark.parametrize("causal", [True, False])
def test_the_reference_agrees_with_sdpa(causal):
    q, k, v = qkv(33, heads=4, kv_heads=2, dtype=torch.float64)
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    assert_near(attend_reference(q, k, v, Full(), causal=causal), expected)


def test_the_reference_is_elu_attention_as_written():
    q, k, v = qkv(9, dtype=torch.float64)
    weights = ((F.elu(q) + 1) @ (F.elu(k) + 1).mT).tril()
    assert_near(
        attend_reference(q, k, v, Linear("elu"), scale=5.0), weights @ v / weights.sum(3, keepdim=True)
    )


def test_favor_approaches_softmax_as_features_grow():
    q, k, v = qkv(64, dim=16)
    exact = attend(q / 2, k / 2, v, Full(), causal=False)
    few, many = (attend(q / 2, k / 2, v, Linear(features=n), causal=False).dist(exact) for n in (16, 1024))
    assert many < few / 4


def test_random_features_never_change():
    """Stored plans hold only the seed."""
    assert directions(3, 2, 7).flatten().tolist() == pytest.approx(
        [0.7887770976, 0.0153134575, -0.0340601128, 1.7543939389, 0.4846736837, -0.2978691889], abs=1e-9
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "lengths", [(1, 1), (63, 63), (65, 65), (1, 700), (4, 130), (5, 300), (150, 190)], ids=str
)
def test_every_kind_at_awkward_lengths(dtype, causal, lengths):
    check(*qkv(*lengths, heads=5, dtype=dtype), KINDS, causal=causal)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("kind", [Full(), Window(300, 2), Window(64), Linear(features=5)], ids=str)
def test_a_long_head_is_split_among_threads(dtype, causal, kind, set_threads):
    set_threads(3)
    mask = torch.rand(1, 1700) > 0.1
    check(*qkv(1100, 1700, batch=1, heads=1, dtype=dtype), kind, causal=causal, key_mask=mask)


@pytest.mark.parametrize(("dim", "value_dim"), [(1, 1), (60, 60), (64, 64), (80, 17), (512, 256), (513, 8)])
@pytest.mark.parametrize("queries", [2, 70])
def test_head_sizes(dim, value_dim, queries):
    check(
        *qkv(queries, 70, batch=1, heads=3, dim=dim, value_dim=value_dim), [Full(), Linear(), Linear("elu")]
    )


def test_the_most_features_that_gpu_kernels_take():
    check(*qkv(70, batch=1, dim=64, dtype=torch.bfloat16), Linear(features=256))


@pytest.mark.parametrize("queries", [1, 3, 16])
def test_a_long_decode_step_over_ragged_rows(queries):
    lengths = torch.tensor([2300, 1200, 3, 0])[:, None]
    mask = torch.arange(2300) >= 2300 - lengths
    heads = [Full(), Window(1500, 4), Window(3, 40)]
    check(*qkv(queries, 2300, batch=4, heads=3, kv_heads=1), heads, key_mask=mask)
    check(*qkv(queries, 2300, batch=4, heads=3, kv_heads=1), heads, key_mask=mask.flip(1))


def test_more_queries_than_keys_when_not_causal():
    check(*qkv(300, 9, heads=5), KINDS, causal=False)


def test_many_query_heads_on_one_key_head():
    check(*qkv(2, 90, heads=40, kv_heads=1), KINDS * 8)


softmax_kinds = st.one_of(st.just(Full()), st.builds(Window, st.integers(1, 300), st.integers(0, 40)))
kinds = (
    softmax_kinds
    | st.just(Linear("elu"))
    | st.builds(Linear, st.just("favor"), st.integers(17, 32), st.integers(0, 2))
)
LAYOUTS = [
    lambda x: x,
    lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    lambda x: x.mT.contiguous().mT,
    lambda x: x.repeat_interleave(2, 3)[..., ::2],
    lambda x: F.pad(x, (1, 2, 3, 4), value=torch.nan)[:, :, 3:-4, 1:-2],
    lambda x: x[:1].expand_as(x),
]


def random_problem(data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    keys = data.draw(st.integers(1, 200))
    queries = data.draw(st.integers(1, keys))
    kv_heads, group = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 3))
    dim, dtype = data.draw(st.integers(17, 32)), data.draw(st.sampled_from(DTYPES))
    tensors = qkv(queries, keys, heads=kv_heads * group, kv_heads=kv_heads, dim=dim, dtype=dtype)
    mask = (torch.rand(keys, 2) < data.draw(st.sampled_from([0.05, 0.7]))).T
    tensors = [data.draw(st.sampled_from(LAYOUTS))(x) for x in tensors]
    options = {
        "causal": data.draw(st.booleans()),
        "scale": data.draw(st.sampled_from([None, 0.0, -0.3, 1.0])),
        "key_mask": data.draw(st.sampled_from([None, mask])),
    }
    return tensors, [data.draw(kinds) for _ in range(kv_heads * group)], options


# On a GPU, each layout is more kernels to compile.
@settings(max_examples=15 if torch.cuda.is_available() else 150)
@given(st.data())
def test_random_problems(data):
    tensors, heads, options = random_problem(data)
    check(*tensors, heads, **options)


@settings(max_examples=6 if torch.cuda.is_available() else 40)
@given(st.data())
def test_gradients_of_random_problems(data):
    """The three are judged together, since those at q and k are exactly 0 where each query sees one key."""
    tensors, heads, options = random_problem(data)
    both = both_gradients(*tensors, heads, **options)
    assert_near(*(torch.cat([x.flatten() for x in results[1:]]) for results in both))


@pytest.mark.parametrize("queries", [1, 37])
def test_kernels_write_their_heads_and_nothing_else(queries):
    q, k, v = qkv(queries, 37, heads=6)
    canvas = torch.full((2, 6, queries + 40, 24 + 16), torch.nan)
    out = canvas[:, :, 1 : queries + 1, 1:25]
    solve(Problem(q, k, v, out, routes_of([*KINDS, Full()], 6)[:5], True, 24**-0.5))
    assert_near(out[:, :5], attend_reference(q[:, :5], k[:, :5], v[:, :5], KINDS))
    assert canvas.isnan().sum() == canvas.numel() - out[:, :5].numel()


def test_offsets_past_32_bits(monkeypatch):
    """The pages in between are never touched, so on a CPU this takes no real memory."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    q, k, v = qkv(6, batch=1, heads=5, dtype=torch.bfloat16)
    far = torch.empty(2**31 + 2**29 + 200, dtype=torch.bfloat16).as_strided(k.shape, (0, 24, 2**29, 1))
    check(q, far.copy_(k), v, KINDS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("queries", [1, 50])
def test_softcap(dtype, queries):
    q, k, v = qkv(queries, 50, dtype=dtype)
    heads = [Full(), Window(9, 1)]
    out = attend_checked(q, k, v, heads, True, 1.0, None, 2.0)
    assert_near(out, attend_reference(q, k, v, heads, scale=1.0, softcap=2.0))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("causal", [True, False])
def test_gradients(dtype, causal, monkeypatch):
    monkeypatch.setattr(portable, "QUERY_BLOCK", 16)
    monkeypatch.setattr(portable, "CHUNK", 16)
    mask = torch.rand(2, 50) > 0.3
    mask[0, :9] = False
    check_gradients(*qkv(45, 50, heads=10, kv_heads=2, dtype=dtype), KINDS * 2, causal=causal, key_mask=mask)


@pytest.mark.parametrize("kind", [Full(), Window(150, 70), Linear(), Linear("elu")], ids=str)
@pytest.mark.parametrize(
    ("queries", "keys", "causal"), [(700, 700, True), (300, 900, True), (2, 300, True), (600, 290, False)]
)
def test_gradients_of_a_long_head(kind, queries, keys, causal):
    check_gradients(*qkv(queries, keys, batch=1, heads=1), kind, causal=causal)


@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (80, 17), (128, 128), (256, 256)])
def test_gradients_at_each_head_size(dim, value_dim):
    heads = [Full(), Window(9, 1)] + [Linear()] * (dim <= 128)
    check_gradients(
        *qkv(70, batch=1, heads=len(heads), dim=dim, value_dim=value_dim, dtype=torch.bfloat16), heads
    )


@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=str)
@pytest.mark.parametrize("kind", [Linear(), Linear("elu")], ids=str)
@pytest.mark.parametrize("causal", [True, False])
def test_each_linear_gradient_when_values_share_a_mean(dtype, kind, causal):
    q, k, v = qkv(32, 2000, batch=1, heads=1, dtype=dtype)
    for found, wanted in zip(*both_gradients(q, k, v + 1, kind, causal=causal), strict=True):
        assert_near(found, wanted)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("first", [0, 70])
def test_linear_heads_take_huge_values(first, masked, causal):
    """With a scale of 1, one key's features can be 2^30 times those of the keys before it."""
    q, k, v = torch.randn(3, 2, 2, 150, 16)
    v[:, :, first:] *= 1e30
    key_mask = torch.rand(2, 150) > 0.3 if masked else None
    check_gradients(q, k, v, Linear(), causal=causal, scale=1.0, key_mask=key_mask)


@pytest.mark.parametrize("queries", [1, 100])
def test_elu_features_may_be_huge(queries):
    q, k, v = torch.randn(3, 2, 2, 100, 16) * 1e30
    check(q[:, :, -queries:], k, v, Linear("elu"))
    check_gradients(q[:, :, -queries:], k, v / 1e30, Linear("elu"))


def test_gradients_with_a_softcap():
    check_gradients(*qkv(70), [Full(), Window(9, 1)], scale=1.0, softcap=2.0)


@pytest.mark.parametrize("kind", [Linear(), Linear("elu")], ids=str)
@pytest.mark.parametrize("rising", [True, False])
def test_gradients_of_features_beyond_the_range_of_float32(kind, rising):
    q, k, v = qkv(150, batch=1)
    drift = torch.linspace(200 if kind.feature_map == "elu" else 8, 0, 150)[:, None]
    check_gradients(q, k - (drift if rising else drift.flip(0)), v, kind, tolerance=1e-4)


@pytest.mark.parametrize("shape", [(0, 2, 5, 8), (1, 2, 0, 8)])
def test_empty_input_gives_empty_output(shape):
    x = torch.zeros(shape)
    assert attend(x, x, x, Full()).shape == shape
