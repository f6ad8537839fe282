"""Tails and learned linear heads against the float64 reference."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TOLERANCE, assert_near, qkv

from twinyoke.attention import FeatureMap, Full, Linear, MixedAttention, Window, attend, learned, portable
from twinyoke.attention.kv_cache import KVCache
from twinyoke.attention.reference import attend_reference
from twinyoke.headplan.routes import routes_of

LEARNED = [Window(1, tail=10), Window(7, 3, 10), Window(40, 1, 10), Window(999, 0, 10), Linear("learned", 10)]
HEADS = st.builds(
    lambda first, others: [others[0], first, *others[1:]],
    st.sampled_from(LEARNED),
    st.lists(st.sampled_from([*LEARNED, Full(), Window(20), Linear("elu")]), min_size=3, max_size=3),
)


def random_map(heads=4, dtype=torch.float32):
    feature_map = FeatureMap(heads, 24, 10).to(dtype)
    for weight in feature_map.parameters():
        weight.data.normal_(0, 0.2)
    return feature_map


def mask_for(tokens, padding, holes):
    mask = torch.rand(2, tokens) >= 0.2 * holes
    mask[0, :padding] = False
    return mask if padding or holes else None


@settings(max_examples=40)
@given(
    heads=HEADS,
    kv_heads=st.sampled_from([1, 2, 4]),
    lengths=st.sampled_from([(1, 50), (3, 9), (63, 63), (40, 131), (300, 300)]),
    padding=st.sampled_from([0, 2, 45]),
    holes=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.float64]),
)
def test_outputs_and_gradients(heads, kv_heads, lengths, padding, holes, dtype):
    tensors = qkv(*lengths, heads=4, kv_heads=kv_heads, dtype=dtype)
    feature_map, mask, g = (
        random_map(dtype=dtype),
        mask_for(lengths[1], padding, holes),
        torch.randn_like(tensors[0]),
    )

    def results(function, precision):
        features, inputs = (
            copy.deepcopy(feature_map).to(precision),
            [x.to(precision).detach() for x in tensors],
        )
        inputs = [x.requires_grad_() for x in inputs]
        out = function(*inputs, heads, key_mask=mask, feature_map=features)
        return out, *torch.autograd.grad(out, [*inputs, features.weight, features.bias], g.to(precision))

    expected = results(attend_reference, torch.float64)
    for found, wanted in zip(results(attend, dtype), expected, strict=True):
        assert (found - wanted).norm() <= TOLERANCE[dtype] * max(wanted.norm(), expected[0].norm())
    with torch.no_grad():
        assert_near(attend(*tensors, heads, key_mask=mask, feature_map=feature_map), expected[0])


@pytest.mark.parametrize("padding", [0, 5])
def test_gradients_of_gradients(padding):
    tensors, feature_map = qkv(50, 50, heads=4, kv_heads=2), random_map()
    heads, mask = [Window(7, 3, 10), Full(), Linear("learned", 10), Window(9)], mask_for(50, padding, False)

    def second(function, dtype):
        inputs = [x.to(dtype).detach().requires_grad_() for x in tensors]
        out = function(*inputs, heads, key_mask=mask, feature_map=copy.deepcopy(feature_map).to(dtype))
        first = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)

    for found, wanted in zip(
        second(attend, torch.float32), second(attend_reference, torch.float64), strict=True
    ):
        assert_near(found, wanted, 1e-4)


@settings(max_examples=40)
@given(
    heads=HEADS,
    kv_heads=st.sampled_from([1, 2, 4]),
    portions=st.lists(st.sampled_from([1, 1, 3, 5, 40, 110]), min_size=2, max_size=6),
    padding=st.sampled_from([0, 2, 105]),
    holes=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.float64, torch.bfloat16]),
)
@torch.no_grad()
def test_any_portions_equal_all_at_once(heads, kv_heads, portions, padding, holes, dtype):
    tensors, feature_map = qkv(sum(portions), heads=4, kv_heads=kv_heads, dtype=dtype), random_map()
    kv_cache, mask, outputs = KVCache(routes_of(heads, kv_heads)), mask_for(sum(portions), padding, holes), []
    for count in portions:
        place = slice(kv_cache.tokens, kv_cache.tokens + count)
        key_mask = None if mask is None or mask[:, place].all() else mask[:, place]
        outputs.append(
            kv_cache.attend(*(x[:, :, place] for x in tensors), key_mask, 24**-0.5, None, feature_map)
        )
    assert_near(
        torch.cat(outputs, 2), attend_reference(*tensors, heads, key_mask=mask, feature_map=feature_map)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("lengths", [(700, 700), (2, 900), (600, 1300)])
@torch.no_grad()
def test_inference_takes_the_kernel_even_where_threads_share_a_head(lengths, dtype, monkeypatch):
    monkeypatch.setattr(learned, "solve_tails", None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    q, k, v = qkv(*lengths, heads=1, kv_heads=1, dtype=dtype)
    options = {"key_mask": mask_for(lengths[1], 45, True), "feature_map": random_map(1)}
    k[:, :, 650] *= 40  # Its features outweigh all before them.
    assert_near(attend(q, k, v, LEARNED[2], **options), attend_reference(q, k, v, LEARNED[2], **options))


def test_a_tail_shares_its_windows_denominator():
    feature_map = FeatureMap(1, 1, 2)
    feature_map.weight.data.zero_()  # Each key in the tail then weighs 2, and the one in the window 1.
    q, v = torch.zeros(1, 1, 3, 1), torch.tensor([1.0, 0.0, 10.0]).view(1, 1, 3, 1)
    out = attend(q, q, v, Window(1, tail=2), feature_map=feature_map)
    assert out.flatten().tolist() == pytest.approx([1, 2 / 3, 12 / 5])


@torch.no_grad()
def test_neither_the_future_nor_padding_leaks():
    (q, k, v), feature_map, heads = qkv(120, heads=4), random_map(), [*LEARNED[:3], LEARNED[4]]
    mask = mask_for(120, 5, True)
    before = attend(q, k, v, heads, key_mask=mask, feature_map=feature_map)
    k[:, :, 90:] *= 30
    k, v = (x.masked_fill(~mask[:, None, :, None], torch.nan) for x in (k, v))
    assert torch.equal(
        attend(q, k, v, heads, key_mask=mask, feature_map=feature_map)[:, :, :90], before[:, :, :90]
    )


@torch.no_grad()
def test_a_tail_remembers_no_more_as_the_past_grows():
    def stored(tokens):
        kv_cache = KVCache(routes_of([LEARNED[2], LEARNED[4]], 1))
        kv_cache.attend(*qkv(tokens, kv_heads=1), None, 1.0, None, random_map(2))
        with pytest.raises(ValueError, match="tail"):
            kv_cache.forget(1)
        return sum(x.nbytes for x in kv_cache.tensors())

    assert stored(300) == stored(3000)


def test_a_learned_linear_head_need_not_be_causal():
    tensors, options = qkv(50, 30, heads=4), {"causal": False, "feature_map": random_map()}
    assert_near(attend(*tensors, LEARNED[4], **options), attend_reference(*tensors, LEARNED[4], **options))


def test_compiled_callers_get_the_same():
    tensors, feature_map = qkv(50, heads=4), random_map()
    compiled = torch.compile(lambda *qkv: attend(*qkv, LEARNED[1], feature_map=feature_map), backend="eager")
    assert_near(compiled(*tensors), attend_reference(*tensors, LEARNED[1], feature_map=feature_map))


@pytest.mark.gpu
def test_a_gpu_says_that_it_takes_the_portable_path(triton):
    tensors, feature_map = qkv(50, heads=4), random_map()
    out = attend(*tensors, LEARNED[1], feature_map=feature_map)
    assert_near(out, attend_reference(*tensors, LEARNED[1], feature_map=feature_map))
    assert "learned features" in triton[0]


def test_a_module_trains_its_features_on_the_kernels(monkeypatch):
    monkeypatch.setattr(portable, "run", None)
    layer = MixedAttention(96, 4, window_share=0.5, window=8, tail=10, feature_map="learned")
    layer(torch.randn(2, 40, 96)).square().sum().backward()
    assert layer.feature_map.weight.grad.flatten(2).any(2).all() and "feature_map.bias" in layer.state_dict()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: attend(x, x, x, LEARNED[0]), "need feature_map="),
        (
            lambda x: attend(x, x, x, LEARNED[0], feature_map=random_map(3)),
            r"needs a FeatureMap\(2, 24, 10\)",
        ),
        (lambda x: attend(x, x, x, LEARNED[0], causal=False, feature_map=random_map(2)), "only a causal"),
        (lambda x: Linear("learned"), "features must be an integer"),
        (lambda x: Window(4, tail=300), "tail must be from 0 to 256"),
        (lambda x: FeatureMap(2, 24, 0), "1 to 256 features"),
        (lambda x: MixedAttention(8, 2, tail=4, feature_map="learned", features=2), "as many features"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call(qkv(5)[0])
