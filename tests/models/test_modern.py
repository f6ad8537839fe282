"""Mixtures of experts, hybrids and Gemma 4 give their own code's results, captured or not."""

import copy
import pickle

import pytest
import torch
from captured import all_captured, in_int8, in_portions, needs_int8, uncaptured
from hypothesis import given, settings
from hypothesis import strategies as st
from modern import EXPERTS, HYBRIDS, MODERN, modern_model
from support import assert_near
from tiny import CACHE, random_tokens

from twinyoke.attention import Full, Linear, Window
from twinyoke.models import apply
from twinyoke.models.cache import cache_bytes
from twinyoke.models.engine import running
from twinyoke.models.engine.capture import graph_of
from twinyoke.models.integration import remove
from twinyoke.runtime import record

pytestmark = needs_int8
HEADS = [Window(5, sinks=2), Full(), Window(70, sinks=1), Window(9)]


@pytest.mark.parametrize("name", MODERN)
def test_exact_heads_in_chunks_and_steps_with_padding(name):
    model, tokens = modern_model(name), random_tokens(2, 300)
    mask = torch.ones_like(tokens)
    mask[0, :70] = 0
    expected, is_real = uncaptured(model, tokens, attention_mask=mask), mask.bool()
    apply(model, Full())
    with all_captured():
        assert_near(in_portions(model, tokens, [270, 1, 1, 3, 25], mask)[0][is_real], expected[is_real], 1e-4)
        assert_near(model(tokens, attention_mask=mask, logits_to_keep=3).logits, expected[:, -3:], 1e-4)
    assert_near(in_portions(model, tokens, [270, 1, 29], mask)[0][is_real].detach(), expected[is_real], 1e-4)
    remove(model)
    assert torch.equal(uncaptured(model, tokens, attention_mask=mask), expected)


@pytest.mark.parametrize("name", MODERN)
def test_int8_with_windows(name):
    """These models amplify errors very differently, so the yardstick is noise of int8's size in their
    weights."""
    model, tokens = (
        in_int8(modern_model(name), HEADS, calibration=random_tokens(1, 50)[0]),
        random_tokens(2, 90),
    )
    with all_captured():
        found = in_portions(model, tokens, [80, *[1] * 10])[0]
    expected = uncaptured(model, tokens)
    for weight in (x for name, x in model.named_parameters() if x.ndim > 1 and "embed" not in name):
        weight.data *= 1 + 0.012 * torch.randn_like(weight)
    errors, noise = ((x - expected).norm(dim=2) for x in (found, uncaptured(model, tokens)))
    assert 0.3 < errors.median() / noise.median() < 2 and errors[:, -10:].median() < 2.5 * noise.median()


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4", "qwen3_5", "lfm2"])
def test_a_captured_cache_goes_on_in_the_model_s_own_code(name):
    model, tokens = apply(modern_model(name), HEADS), random_tokens(2, 150)
    with all_captured():
        cache = model(tokens[:, :140], logits_to_keep=1)[CACHE]
    with torch.no_grad():
        cache = pickle.loads(pickle.dumps(cache))
        found = [
            model(x, output_hidden_states=True, **{CACHE: cache}).logits
            for x in tokens[:, 140:].split([1, 9], 1)
        ]
    assert_near(torch.cat(found, 1), uncaptured(model, tokens)[:, 140:], 1e-4)
    assert cache.get_seq_length() == 150 and cache_bytes(cache)


@pytest.mark.parametrize("name", ["mixtral", "gemma4", "qwen3_5", "lfm2"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_generate(name, options):
    model, tokens = modern_model(name), random_tokens(1, 10).repeat(1, 3)
    try:
        expected = model.generate(tokens, max_new_tokens=8, **options)
    except ValueError as error:
        pytest.skip(f"the original cannot: {error}")
    assert torch.equal(apply(model, Full()).generate(tokens, max_new_tokens=8, **options), expected)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(0, 5))
@settings(max_examples=8, deadline=None, derandomize=True)
def test_a_state_does_not_depend_on_the_portions(portions, keep):
    model, tokens = modern_model("qwen3_5"), random_tokens(3, sum(portions) + 1)
    expected, cache = uncaptured(model, tokens)[:, -1], None
    apply(model, Full())
    with all_captured():
        for part in tokens.split([*portions, 1], 1):
            output = model(part, logits_to_keep=keep, **{CACHE: cache})
            cache = output[CACHE]
    assert_near(output.logits[:, -1], expected, 1e-4)


@pytest.mark.parametrize("name", HYBRIDS)
@torch.no_grad()
def test_a_copy_of_a_state_and_a_failed_call_leave_it_whole(name, monkeypatch):
    model, tokens = apply(modern_model(name), Full()), random_tokens(1, 20)
    cache, expected = model(tokens[:, :17])[CACHE], uncaptured(model, tokens)[:, 17:]
    in_portions(model, random_tokens(1, 3), [1, 1, 1], cache=copy.deepcopy(cache))
    real = running.Schedule.run

    def interrupted(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(running.Schedule, "run", interrupted)
        model(tokens[:, :1], **{CACHE: cache})
    with pytest.raises(ValueError, match="cannot be taken back"):
        cache.crop(-1)
    assert_near(in_portions(model, tokens[:, 17:18], [1], cache=cache)[0], expected[:, :1], 1e-4)
    with torch.enable_grad():
        assert_near(
            in_portions(model, tokens[:, 18:19], [1], cache=cache)[0].detach(), expected[:, 1:2], 1e-4
        )
    with pytest.raises(IndexError):  # In the loss, after every layer has run.
        model(tokens[:, :2], labels=torch.full((1, 2), 9999), **{CACHE: cache})
    assert_near(in_portions(model, tokens[:, 19:], [1], cache=cache)[0], expected[:, 2:], 1e-4)


@pytest.mark.parametrize("name", EXPERTS)
def test_a_router_is_never_rounded(name):
    graph = graph_of(
        apply(model := modern_model(name, num_experts=32, num_local_experts=32), Full())
    )  # As wide as keys.
    routers = [node for node in graph.products if node not in graph.roundable_products]
    assert len(routers) == model.config.num_hidden_layers and all(len(x.projections) == 1 for x in routers)


def test_a_changed_expert_ends_int8():
    model, tokens = in_int8(modern_model("mixtral")), random_tokens(1, 20)
    with record() as recording, torch.no_grad():
        model(tokens)
        model.model.layers[0].mlp.experts.down_proj.data[3, 2] += 1
        assert_near(model(tokens).logits, uncaptured(model, tokens))
    assert any("experts.down_proj has changed" in note for note in recording.notes)


def test_layers_that_borrow_their_keys_take_no_memory():
    sizes = []
    for shared in (0, 2):
        model = apply(modern_model("gemma4", num_kv_shared_layers=shared), Full())
        with all_captured():
            sizes.append(cache_bytes(model(random_tokens(1, 200))[CACHE]))
    assert sizes[0] == 2 * sizes[1]


def test_learned_sinks_have_gradients_and_refuse_linear_heads():
    stock, tokens = modern_model("gpt_oss"), random_tokens(2, 30)
    model = apply(copy.deepcopy(stock), Full())
    for each in (stock, model):
        each(tokens, labels=tokens, use_cache=False).loss.backward()
    for name in ("sinks", "q_proj.weight"):
        assert_near(*(x.model.layers[0].self_attn.get_parameter(name).grad for x in (model, stock)), 1e-4)
    with pytest.raises(ValueError, match="learned sinks"):
        apply(model, Linear())(tokens)
