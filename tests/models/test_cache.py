"""Padding, copies, failures and packing, for the captured model and for the model's own code."""

import contextlib
import copy
import dataclasses

import pytest
import torch
from captured import all_captured, in_int8, in_portions, needs_int8, uncaptured
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_near
from tiny import CACHE, random_tokens, tiny_encoder, tiny_model
from transformers import DynamicCache

from twinyoke.attention import Full, Linear, Window
from twinyoke.attention.learned import FeatureMap
from twinyoke.headplan.plan import ModelPlan
from twinyoke.models import apply
from twinyoke.models.integration import install
from twinyoke.models.saving import plan_of

WINDOWS = [Window(32, sinks=4), Window(5), Full(), Window(70, sinks=1)]


@pytest.fixture(params=["captured", "own code"])
def way(request):
    """A context for calls of a model."""
    return all_captured if request.param == "captured" else torch.enable_grad


def positions_of(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


def padded_portions(model, tokens, mask, portions, cache=None):
    logits, stop = [], 0 if cache is None else cache.get_seq_length()
    for part in tokens[:, stop : stop + sum(portions)].split(portions, 1):
        start, stop = stop, stop + part.shape[1]
        inputs = {"attention_mask": mask[:, :stop], "position_ids": positions_of(mask)[:, start:stop]}
        logits_of_part, cache = model(part, **inputs, **{CACHE: cache})[:2]
        logits.append(logits_of_part.detach())
    return torch.cat(logits, 1), cache


def assert_as_alone(model, logits, tokens, mask):
    for found, row, real in zip(logits, tokens, mask.bool(), strict=True):
        if real.any():
            assert_near(found[real], uncaptured(model, row[None, real])[0])


@pytest.mark.parametrize("side", ["left", "right"])
def test_questions_of_two_lengths_on_a_cached_document(way, side):
    model, tokens = apply(tiny_model(), Window(32, sinks=4)), random_tokens(2, 160)
    tokens[1, :100], mask = tokens[0, :100], torch.ones_like(tokens)
    mask[1, slice(100, 140) if side == "left" else slice(105, 145)] = 0
    with way():
        first, cache = in_portions(model, tokens[:1, :100], [100])
        cache.batch_repeat_interleave(2)
        later, _ = padded_portions(model, tokens, mask, [45] + [1] * 15, cache)
    assert_as_alone(model, torch.cat([first.expand(2, -1, -1), later], 1), tokens, mask)


@st.composite
def masks_and_portions(draw):
    portions = draw(st.lists(st.sampled_from([1, 1, 7, 40, 130]), min_size=1, max_size=4))
    mask = torch.ones(2, sum(portions), dtype=torch.long)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, sum(portions) - 1))
        mask[draw(st.integers(0, 1)), start : start + draw(st.sampled_from([1, 30, 140]))] = 0
    return mask, portions


@settings(max_examples=25)
@given(masks_and_portions(), st.sampled_from([WINDOWS, WINDOWS[0], WINDOWS[3]]), st.integers(0, 4))
def test_padding_anywhere_uses_up_no_window(drawn, heads, captured_calls):
    """The first calls are captured, and the model's own code continues their cache."""
    (mask, portions), model = drawn, apply(tiny_model(), heads)
    tokens, cache, parts = random_tokens(*mask.shape), None, []
    for number, count in enumerate(portions):
        with torch.set_grad_enabled(number >= captured_calls):
            logits, cache = padded_portions(model, tokens, mask, [count], cache)
        parts.append(logits)
    assert_as_alone(model, torch.cat(parts, 1), tokens, mask)
    whole = uncaptured(model, tokens, attention_mask=mask, position_ids=positions_of(mask))
    assert_as_alone(model, whole, tokens, mask)


@settings(max_examples=10)
@given(masks_and_portions())
def test_nor_does_it_move_keys_into_a_tail(drawn):
    (mask, portions), model = drawn, tiny_model()
    heads = (Window(9, sinks=2, tail=8), Linear("elu"), Window(20), Full())
    install(model, ModelPlan((heads,) * 2, learned={str(i): FeatureMap(4, 16, 8) for i in range(2)}))
    tokens = random_tokens(*mask.shape)
    with torch.no_grad():
        assert_as_alone(model, padded_portions(model, tokens, mask, portions)[0], tokens, mask)


def test_rewinding_and_beams_across_a_gap(way):
    model, tokens = apply(tiny_model(), WINDOWS[0]), random_tokens(2, 300)
    mask, order = torch.ones_like(tokens), torch.tensor([1, 1, 0])
    mask[1, 100:230] = 0
    with way():
        first, cache = padded_portions(model, tokens, mask, [200, 40])
        cache.crop(-25)
        cache.reorder_cache(order)
        tokens, mask = tokens[order], mask[order]
        tokens[1, 230:] = tokens[2, 230:]
        later, _ = padded_portions(model, tokens, mask, [20, 1, 64], cache)
    assert_as_alone(model, torch.cat([first[order, :215], later], 1), tokens, mask)


@pytest.mark.parametrize("family", ["mistral", "gpt_neo"])
def test_a_layer_that_is_local_by_design_counts_positions_as_the_original_does(way, family):
    model, tokens = tiny_model(family), random_tokens(2, 60)
    mask = torch.ones_like(tokens)
    mask[1, 30:38] = 0
    expected = uncaptured(model, tokens, attention_mask=mask, position_ids=positions_of(mask))
    with way():
        found, _ = padded_portions(apply(model, Full()), tokens, mask, [35, 24, 1])
    assert_near(found[mask == 1], expected[mask == 1])


@torch.no_grad()
def test_an_encoders_window_counts_real_tokens_too():
    model, tokens = apply(tiny_encoder(), Window(8)).base_model, random_tokens(1, 50)
    mask = torch.ones_like(tokens)
    mask[0, 10:30] = 0
    found = model(tokens, attention_mask=mask, position_ids=positions_of(mask))[0]
    assert_near(found[mask == 1], model(tokens[:, mask[0] == 1])[0][0])


@pytest.mark.parametrize("heads", [Full(), [Full(), Window(3), Window(200), Window(200)]])
def test_a_cache_gives_its_keys_and_values_and_goes_on_from_them(way, heads):
    stock, tokens = tiny_model(), random_tokens(2, 90)
    model, expected = apply(copy.deepcopy(stock), heads), stock(tokens[:, :80])[1].layers[0]
    with way():
        cache = model(tokens[:, :80])[1]
    assert_near(cache.layers[0].keys, expected.keys)
    assert_near(cache.layers[0].values, expected.values)
    rebuilt = DynamicCache([layer[:2] for layer in cache])
    assert_near(model(tokens[:, 80:], **{CACHE: rebuilt}).logits, uncaptured(model, tokens)[:, 80:])
    with pytest.raises(ValueError, match="cannot be given other keys"):
        cache.layers[0].keys = expected.keys


@needs_int8
def test_an_int8_cache_gives_them_as_they_were_rounded():
    tokens = random_tokens(1, 80)
    expected = tiny_model()(tokens)[1].layers[0]
    model = in_int8(products=None)
    with all_captured():
        found = model(tokens)[1].layers[0]
    assert_near(found.keys, expected.keys, 0.02)


@pytest.mark.parametrize("heads", [Window(8), Linear()])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_cache_that_has_dropped_tokens_gives_none(heads, has_gradients):
    with torch.set_grad_enabled(has_gradients):
        cache = apply(tiny_model(), heads)(random_tokens(1, 200))[1]
    with pytest.raises(ValueError, match="do not keep every token"):
        list(cache)


@pytest.mark.parametrize("later", [Window(8), Linear()])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_refused_crop_changes_no_layer(later, has_gradients):
    model, tokens = apply(tiny_model(), [[Full()] * 4, [later] * 4]), random_tokens(1, 205)
    with torch.set_grad_enabled(has_gradients):
        cache = model(tokens[:, :200])[1]
        with pytest.raises(ValueError, match=r"take back|taken back"):
            cache.crop(-120)
        assert [layer.get_seq_length() for layer in cache.layers] == [200, 200]
        assert_near(model(tokens[:, 200:], **{CACHE: cache}).logits, uncaptured(model, tokens)[:, 200:])


@contextlib.contextmanager
def failing(module):
    def fail(*_):
        raise KeyboardInterrupt

    with module.register_forward_pre_hook(fail), pytest.raises(KeyboardInterrupt):
        yield


@pytest.mark.parametrize("heads", [WINDOWS, [Linear(), Window(4)] * 2])
@pytest.mark.parametrize("past", [0, 100])
@pytest.mark.parametrize("place", ["model.layers.1", "lm_head"])
@torch.no_grad()
def test_a_call_that_fails_leaves_the_cache_as_it_was(heads, past, place):
    model, tokens, cache = apply(tiny_model(), heads), random_tokens(1, 250), DynamicCache()
    for part in tokens[:, :past].split(50, 1) if past else ():
        model(part, **{CACHE: cache}, output_hidden_states=True)
    with failing(model.get_submodule(place)):
        model(random_tokens(1, 140), **{CACHE: cache})
    assert_near(model(tokens[:, past:], **{CACHE: cache}).logits, uncaptured(model, tokens)[:, past:])


@torch.no_grad()
def test_so_does_a_captured_call_whose_loss_fails():
    model, tokens = apply(tiny_model(), WINDOWS), random_tokens(1, 30)
    cache = model(tokens)[1]
    with pytest.raises((ValueError, IndexError)):
        model(tokens, labels=tokens + 1000, **{CACHE: cache})
    assert cache.get_seq_length() == 30


@torch.no_grad()
def test_a_cache_that_a_submodule_left_uneven_is_refused():
    model, tokens = apply(tiny_model(), WINDOWS).base_model, random_tokens(1, 30)
    cache = model(tokens)[1]
    with failing(model.layers[1]):
        model(tokens, **{CACHE: cache})
    with pytest.raises(ValueError, match="layers differ in length"):
        model(tokens, **{CACHE: cache})


@pytest.mark.parametrize("later_mask", [None, torch.ones(1, 12, dtype=torch.long)], ids=["none", "ones"])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_leaving_out_the_padding_mask_later_is_refused(later_mask, has_gradients):
    model, tokens = apply(tiny_model(), Full()), random_tokens(1, 6)
    with torch.set_grad_enabled(has_gradients):
        cache = model(tokens, attention_mask=torch.tensor([[0, 0, 1, 1, 1, 1]]))[1]
        with pytest.raises(ValueError, match="pass it with every call"):
            model(tokens, attention_mask=later_mask, **{CACHE: cache})
    assert cache.get_seq_length() == 6


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neo"])
@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize(
    "packing",
    [
        {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]])},
        {
            "position_ids": torch.tensor([[0, 1, 9, 0, 1, 2]]),
            "attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1]]),
        },
        {"cu_seq_lens_q": torch.tensor([0, 3, 6]), "cu_seq_lens_k": torch.tensor([0, 3, 6])},
        {"cu_seq_lens_q": torch.tensor([0, 4])},
    ],
    ids=["positions", "with a mask", "lengths", "other lengths"],
)
def test_packed_sequences_are_refused(family, use_cache, packing):
    model = apply(tiny_model(family), Full())
    for has_gradients in (False, True):
        with torch.set_grad_enabled(has_gradients), pytest.raises(ValueError, match="packed sequences"):
            model(random_tokens(1, 6), use_cache=use_cache, **packing)


def test_padding_in_a_gap_sees_no_later_token():
    model, tokens = apply(tiny_model(), Window(30)), random_tokens(1, 40)
    mask = torch.ones_like(tokens)
    mask[0, 10:20] = 0
    before = uncaptured(model, tokens, attention_mask=mask)
    tokens[0, 20:] = tokens[0, :20]
    assert torch.equal(uncaptured(model, tokens, attention_mask=mask)[0, :20], before[0, :20])


def test_nor_does_it_make_windows_grow_sooner(way):
    model, tokens = apply(tiny_model(), Window(6, sinks=1)), random_tokens(2, 260)
    install(model, dataclasses.replace(plan_of(model), grows_after=64))
    mask = torch.ones_like(tokens)
    mask[0, 70:75] = mask[1, 40:150] = 0
    with way():
        found, _ = padded_portions(model, tokens, mask, [60, 130, 69, 1])
    assert_as_alone(model, found, tokens, mask)


@pytest.mark.parametrize("captured_calls", [0, 1, 3])
def test_a_narrower_window_in_a_local_layer_counts_real_tokens_beside_the_layers_own(captured_calls):
    """With some heads silenced, the model must equal one that has only the other kind."""
    tokens = random_tokens(2, 200)
    mask = torch.ones_like(tokens)
    mask[1, 100:150] = 0
    inputs = {"attention_mask": mask, "position_ids": positions_of(mask)}

    def with_heads(heads, silent=slice(0)):
        model = tiny_model("mistral", num_hidden_layers=1, sliding_window=60)
        model.model.layers[0].self_attn.o_proj.weight.data[:, silent] = 0
        return apply(model, heads)

    mixed = [Window(20, sinks=1), Full(), Full(), Full()]
    for silent, heads in ((slice(16), Full()), (slice(16, 64), mixed[0])):
        model, cache, found = with_heads(mixed, silent), None, []
        for number, count in enumerate([120, 79, 1]):
            with torch.set_grad_enabled(number >= captured_calls):
                logits, cache = padded_portions(model, tokens, mask, [count], cache)
            found.append(logits)
        expected = uncaptured(with_heads(heads, silent), tokens, **inputs)
        for logits in (torch.cat(found, 1), uncaptured(model, tokens, **inputs)):
            assert_near(logits[mask == 1], expected[mask == 1])
    assert_as_alone(model, expected, tokens, mask)


def test_a_batch_that_is_padded_on_the_right_stays_together(monkeypatch):
    model, tokens = apply(tiny_model(), WINDOWS), random_tokens(3, 20)
    monkeypatch.setattr("twinyoke.models.cache.RowCaches", None)
    model(tokens, attention_mask=torch.arange(20) < torch.tensor([[20], [5], [9]]))
