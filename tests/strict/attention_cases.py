"""`attend` on the strict device, against the reference on the CPU."""

import copy

import pytest
import strict_device
import torch
from support import KINDS, assert_near, qkv

from twinyoke.attention import FeatureMap, Full, Linear, MixedAttention, Sparse, Window, attend, portable
from twinyoke.attention.kv_cache import KVCache
from twinyoke.attention.reference import attend_reference
from twinyoke.headplan.routes import routes_of

DEVICE = strict_device.register()

LEARNED = [Window(5, 2, 8), Linear("learned", 8)]
MIXED = [*KINDS, Sparse(1e-30), *LEARNED]


def key_mask(tokens):
    """Padding on the left of one row, and in the middle of the other."""
    mask = torch.ones(2, tokens, dtype=torch.bool)
    mask[0, :7] = mask[1, 11:14] = False
    return mask


def on_device(*tensors):
    return [None if x is None else x.detach().to(DEVICE).requires_grad_(x.requires_grad) for x in tensors]


def feature_maps(heads):
    feature_map = FeatureMap(heads, 24, 8)
    return feature_map, copy.deepcopy(feature_map).to(DEVICE)


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize(
    ("kind", "causal"), [(x, True) for x in MIXED] + [(x, False) for x in MIXED if x != LEARNED[0]], ids=str
)
@torch.no_grad()
def test_each_kind_of_head(kind, causal, has_mask):
    inputs, mask = qkv(29, 63, heads=4, kv_heads=2, value_dim=20), key_mask(63) if has_mask else None
    maps, (*ours, our_mask) = feature_maps(4), on_device(*inputs, mask)
    found = attend(*ours, kind, causal=causal, key_mask=our_mask, feature_map=maps[1])
    assert found.device == DEVICE
    assert_near(
        found.cpu(), attend_reference(*inputs, kind, causal=causal, key_mask=mask, feature_map=maps[0])
    )


@pytest.fixture
def with_autocast(monkeypatch):
    monkeypatch.setattr(torch.strict, "get_amp_supported_dtype", lambda: [torch.float16], raising=False)


@pytest.mark.usefixtures("with_autocast")
def test_a_device_that_has_autocast_has_it_switched_off():
    with torch.autocast("strict"):
        with portable.without_autocast("strict"):
            assert not torch.is_autocast_enabled("strict")
        assert torch.is_autocast_enabled("strict")


@pytest.mark.usefixtures("with_autocast")  # torch's `checkpoint` needs it.
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_mixed_heads_and_their_gradients_over_several_blocks(dtype, monkeypatch):
    monkeypatch.setattr(portable, "QUERY_BLOCK", 32)
    monkeypatch.setattr(portable, "CHUNK", 32)
    inputs = [x.requires_grad_() for x in qkv(63, heads=8, kv_heads=2, dtype=dtype)]
    mask, maps, grad_out = key_mask(63), feature_maps(8), torch.randn(2, 8, 63, 24).to(dtype)
    *ours, our_mask = on_device(*inputs, mask)
    found = attend(*ours, MIXED, key_mask=our_mask, feature_map=maps[1])
    expected = attend_reference(*inputs, MIXED, key_mask=mask, feature_map=maps[0])
    assert_near(found.cpu(), expected)
    gradients = torch.autograd.grad(found, [*ours, maps[1].weight], grad_out.to(DEVICE))
    wanted = torch.autograd.grad(expected, [*inputs, maps[0].weight], grad_out.double())
    for gradient, right in zip(gradients, wanted, strict=True):
        assert_near(gradient.cpu().to(dtype), right)


@torch.no_grad()
def test_a_cache_in_portions_gives_what_one_call_gives():
    inputs, mask, maps = qkv(150, heads=8, kv_heads=8), key_mask(150), feature_maps(8)
    mask[1] = True
    (*ours, our_mask), cache, portions = (
        on_device(*inputs, mask),
        KVCache(routes_of(MIXED, 8)),
        [100, 1, 1, 48],
    )
    parts = zip(*(x.split(portions, 2) for x in ours), our_mask.split(portions, 1), strict=True)
    found = torch.cat([cache.attend(*part, 24**-0.5, None, maps[1]) for part in parts], 2)
    assert_near(found.cpu(), attend_reference(*inputs, MIXED, key_mask=mask, feature_map=maps[0]))
    assert {x.device for x in cache.tensors()} == {DEVICE}


@pytest.mark.parametrize("options", [{}, {"tail": 8, "feature_map": "learned"}], ids=str)
def test_the_module_moves_to_the_device_with_its_state(options):
    module, x = MixedAttention(32, 4, window=5, kv_heads=2, **options), torch.randn(2, 30, 32)
    module.redraw_features()
    with DEVICE:
        moved = MixedAttention(32, 4, window=5, kv_heads=2, **options)
    moved.load_state_dict(module.state_dict())
    assert_near(moved(x.to(DEVICE)).cpu(), module(x))


def test_the_portable_path_is_announced(caplog):
    portable.announce.cache_clear()
    attend(*on_device(*qkv(5)), Full())
    assert "portable path, because there are no kernels for strict devices" in caplog.text


def test_an_argument_left_on_the_host_is_named():
    q, k, v = on_device(*qkv(20))
    with pytest.raises(ValueError, match="one device, not strict:0, cpu and strict:0"):
        attend(q, k.cpu(), v, Full())
    with pytest.raises(ValueError, match="key_mask is on cpu"):
        attend(q, k, v, Full(), key_mask=key_mask(20))
    with pytest.raises(ValueError, match="feature_map is on cpu"):
        attend(q, k, v, LEARNED, feature_map=FeatureMap(2, 24, 8))
