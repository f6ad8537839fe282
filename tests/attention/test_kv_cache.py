import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import KINDS, assert_near, qkv

from twinyoke.attention import Full, Linear, Window
from twinyoke.attention.kv_cache import KVCache
from twinyoke.attention.learned import FeatureMap
from twinyoke.attention.reference import attend_reference
from twinyoke.headplan.growth import Growth, confine
from twinyoke.headplan.routes import routes_of

pytestmark = pytest.mark.usefixtures("kernels")

SCALE = 24**-0.5


def feed(kv_cache, tensors, portions, mask=None, feature_map=None):
    outputs = []
    for count in portions:
        place = slice(kv_cache.tokens, kv_cache.tokens + count)
        new_mask = None if mask is None or mask[:, place].all() else mask[:, place]
        outputs.append(
            kv_cache.attend(*(x[:, :, place] for x in tensors), new_mask, SCALE, None, feature_map)
        )
    return torch.cat(outputs, 2)


@settings(max_examples=60)
@given(
    heads=st.lists(st.sampled_from([*KINDS, Window(1), Window(2, 9)]), min_size=6, max_size=6),
    kv_heads=st.sampled_from([1, 3, 6]),
    portions=st.lists(st.sampled_from([1, 1, 3, 5, 40, 110]), min_size=2, max_size=6),
    padding=st.sampled_from([0, 2, 105]),
    holes=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_any_portions_equal_all_at_once(heads, kv_heads, portions, padding, holes, dtype):
    tensors = qkv(sum(portions), heads=6, kv_heads=kv_heads, dtype=dtype)
    mask = torch.rand(2, sum(portions)) >= 0.2 * holes
    mask[0, :padding] = False
    out = feed(KVCache(routes_of(heads, kv_heads)), tensors, portions, mask)
    assert_near(out, attend_reference(*tensors, heads, key_mask=mask))


def test_a_long_portion_continues_a_state():
    tensors = qkv(1400, batch=1, heads=2, kv_heads=1)
    out = feed(KVCache(routes_of([Linear()] * 2, 1)), tensors, [600, 799, 1])
    assert_near(out, attend_reference(*tensors, Linear()))


def test_each_group_keeps_only_what_it_needs():
    def stored(heads, portions):
        kv_cache = KVCache(routes_of(heads, 2))
        feed(kv_cache, qkv(sum(portions), batch=1, heads=4, kv_heads=2), portions)
        return sum(x.nbytes for x in kv_cache.tensors())

    token, state = 2 * 24 * 4, 26 * 24 * 4
    windows = [Window(100, 4), Window(10), Linear(), Linear()]
    assert stored(windows, [1000]) == stored(windows, [200] + [1] * 70) == (4 + 99 + 64) * token + state
    assert stored([Full(), *windows[1:]], [3200]) == 3300 * token + state


def test_kernels_and_the_portable_path_continue_each_other():
    tensors = [x.requires_grad_() for x in qkv(30, heads=5)]
    kv_cache, outputs = KVCache(routes_of(KINDS, 5)), []
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            outputs.append(feed(kv_cache, tensors, [6]))
    assert_near(torch.cat(outputs, 2), attend_reference(*tensors, KINDS))


def test_gradients_flow_through_the_past():
    tensors = [x.requires_grad_() for x in qkv(130, heads=5)]
    out = feed(KVCache(routes_of(KINDS, 5)), tensors, [100, 20, 5, 5])
    ours, expected = (
        torch.autograd.grad(x.square().sum(), tensors) for x in (out, attend_reference(*tensors, KINDS))
    )
    for gradient, reference in zip(ours, expected, strict=True):
        assert_near(gradient, reference)


def test_taking_tokens_back():
    heads, tensors = [Window(7, 2), Full()], qkv(200)
    kv_cache = KVCache(routes_of(heads, 2))
    feed(kv_cache, tensors, [200])
    with pytest.raises(ValueError, match="cannot take back 33 tokens"):
        kv_cache.forget(33)
    kv_cache.forget(32)
    assert_near(feed(kv_cache, tensors, [32]), attend_reference(*tensors, heads)[:, :, -32:])

    kv_cache = KVCache(routes_of([Linear()] * 2, 2))
    feed(kv_cache, tensors, [5])
    with pytest.raises(ValueError, match="Linear"):
        kv_cache.forget(1)


def test_tokens_of_another_batch_are_refused():
    kv_cache = KVCache(routes_of(KINDS, 5))
    feed(kv_cache, qkv(5, heads=5), [5])
    with pytest.raises(ValueError, match="the cache was filled with"):
        feed(kv_cache, qkv(9, batch=3, heads=5), [1])


def grown_reference(tensors, heads, growth, mask=None, feature_map=None):
    """Each query's row, from attention over the whole sequence with that query's kinds."""
    outputs, rows = {}, []
    for i in range(tensors[0].shape[2]):
        kinds = tuple(growth.kind_at(kind, i) for kind in heads)
        if kinds not in outputs:
            outputs[kinds] = attend_reference(*tensors, kinds, key_mask=mask, feature_map=feature_map)
        rows.append(outputs[kinds][:, :, i])
    return torch.stack(rows, 2)


def growing(kinds):
    return given(
        heads=st.lists(st.sampled_from(kinds), min_size=4, max_size=4),
        kv_heads=st.sampled_from([1, 2, 4]),
        growth=st.builds(Growth, st.sampled_from([1, 41, 110]), st.sampled_from([None, None, 12, 50])),
        portions=st.lists(st.sampled_from([1, 1, 3, 31, 40, 110]), min_size=2, max_size=5),
        padding=st.sampled_from([0, 2, 105]),
        holes=st.booleans(),
    )


def check_growth(heads, kv_heads, growth, portions, padding, holes):
    heads = [confine(kind, growth.local_window) for kind in heads]
    tensors, feature_map = qkv(sum(portions), heads=4, kv_heads=kv_heads), FeatureMap(4, 24, 16)
    mask = torch.rand(2, sum(portions)) >= 0.2 * holes
    mask[0, :padding] = False
    with torch.no_grad():
        out = feed(KVCache(routes_of(heads, kv_heads), growth), tensors, portions, mask, feature_map)
        assert_near(out, grown_reference(tensors, heads, growth, mask, feature_map))


@settings(max_examples=40)
@growing([*KINDS, Window(1), Window(2, 9)])
def test_growing_in_any_portions(heads, kv_heads, growth, portions, padding, holes):
    check_growth(heads, kv_heads, growth, portions, padding, holes)


@pytest.mark.parametrize("kernels", ["host"])  # A GPU has none for learned features.
@settings(max_examples=20)
@growing([Window(7, 3), Window(5, 2, 16), Linear("learned", 16)])
def test_learned_heads_turn_exact_in_any_portions(heads, kv_heads, growth, portions, padding, holes):
    check_growth(heads, kv_heads, growth, portions, padding, holes)


@pytest.mark.parametrize("local_window", [None, 50])
@pytest.mark.parametrize("length", [110, 135, 200])
def test_taking_tokens_back_across_a_step(length, local_window):
    heads, tensors, growth = [Window(7, 2), Window(3)], qkv(240, batch=1), Growth(100, local_window)
    kv_cache = KVCache(routes_of(heads, 2), growth)
    feed(kv_cache, tensors, [length - 1, 1])
    kv_cache.forget(32)
    with pytest.raises(ValueError, match="cannot take back"):
        kv_cache.forget(kv_cache.tokens - 60)
    out = feed(kv_cache, tensors, [1, 271 - length])
    assert_near(out, grown_reference(tensors, heads, growth)[:, :, length - 32 :])


def test_a_linear_head_takes_back_only_tokens_that_it_saw_exactly():
    heads, tensors, growth = [Linear(), Window(3)], qkv(60, batch=1), Growth(40)
    kv_cache, expected = KVCache(routes_of(heads, 2), growth), grown_reference(tensors, heads, growth)
    feed(kv_cache, tensors, [30, 30])
    with pytest.raises(ValueError, match="Linear"):
        kv_cache.forget(21)
    kv_cache.forget(20)
    assert_near(feed(kv_cache, tensors, [20]), expected[:, :, 40:])
    kv_cache.forget(60)
    assert_near(feed(kv_cache, tensors, [30, 30]), expected)


@pytest.mark.parametrize(
    ("kind", "local_window", "kept"),
    [(Window(20, 4), None, 4 + 19 + 200 + 32), (Window(20, 4), 50, 4 + 49 + 32), (Linear(), None, 400)],
)
def test_what_a_growing_head_keeps(kind, local_window, kept):
    kv_cache = KVCache(routes_of([kind], 1), Growth(200, local_window))
    feed(kv_cache, qkv(400, batch=1, heads=1), [400])
    assert [x.shape[2] for x in kv_cache.tensors()] == [kept + 32] * 2
