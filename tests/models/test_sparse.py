"""Sparse heads in a captured model, and in the search."""

import emulated
import pytest
import torch
from captured import all_captured, in_int8, in_portions, needs_int8, uncaptured
from support import assert_near, qkv
from tiny import random_tokens, tiny_model

from twinyoke.attention import Full, Sparse, Window
from twinyoke.models import apply, load, save
from twinyoke.models.engine import capture
from twinyoke.models.saving import plan_of
from twinyoke.models.search.density import Density
from twinyoke.models.search.sensitivity import Attended

pytestmark = needs_int8
PORTIONS = [290, 1, 1, 8]
both_numbers = pytest.mark.parametrize("is_int8", [False, True], ids=["exact", "int8"])


def peaked(heads, is_int8, family="llama", sharpness=4):
    """One layer, whose queries give nearly all their weight to a few keys."""
    model = tiny_model(family, num_hidden_layers=1)
    model.model.layers[0].self_attn.q_proj.weight.data *= sharpness
    return in_int8(model, heads, products=None) if is_int8 else apply(model, heads)


def logits(model, tokens, mask=None):
    with all_captured():
        return in_portions(model, tokens, PORTIONS, mask)[0]


def assert_near_in_prefill_and_decode(found, expected, tolerance):
    for part in (slice(290), slice(290, None)):
        assert_near(found[:, part], expected[:, part], tolerance)


@both_numbers
def test_leaving_out_negligible_keys_changes_nothing(is_int8):
    tokens = random_tokens(2, 300)
    mask = torch.ones_like(tokens)
    mask[0, :70] = mask[1, 100:120] = 0
    found, expected = (
        logits(peaked([kind, Full(), kind, Window(40, 2)], is_int8), tokens, mask)
        for kind in (Sparse(1e-5), Full())
    )
    assert_near_in_prefill_and_decode(found, expected, 0.01 if is_int8 else 1e-4)


@both_numbers
def test_a_large_threshold_leaves_keys_out_as_attend_does(is_int8):
    tokens, model = random_tokens(1, 300), peaked(Sparse(0.3), is_int8, sharpness=1)
    exact = uncaptured(model, tokens)
    with torch.no_grad():
        by_attend = apply(peaked(Full(), False, sharpness=1), Sparse(0.3))(tokens, use_cache=False).logits
    for part in (slice(290), slice(290, None)):
        ours, theirs = ((x - exact)[:, part].norm() for x in (logits(model, tokens), by_attend))
        assert 0.5 < ours / theirs < 2 and theirs > 0.05 * exact[:, part].norm()


@both_numbers
@pytest.mark.parametrize("sharpness", [0.5, 1, 3])
def test_no_later_token_changes_a_bit(is_int8, sharpness):
    """Other queries in the tile change its list of keys, and whether it uses one at all."""
    model, tokens = peaked(Sparse(0.02), is_int8, sharpness=sharpness), random_tokens(1, 300)
    before = logits(model, tokens)
    for cut in (65, 130, 203, 257, 281):
        changed = torch.cat([tokens[:, :cut], tokens[:, cut:].flip(1)], 1)
        assert torch.equal(logits(model, changed)[:, :cut], before[:, :cut])


@pytest.mark.parametrize(
    "target", emulated.INT8_TARGETS, ids=lambda target: f"{target.name} {target.byte_dot}"
)
def test_with_each_instruction(target, monkeypatch):
    tokens = random_tokens(1, 300)
    expected = logits(peaked(Full(), True), tokens)
    monkeypatch.setattr(capture, "host_int8_target", lambda: emulated.emulate(target, monkeypatch))
    assert_near_in_prefill_and_decode(logits(peaked(Sparse(1e-5), True), tokens), expected, 0.01)


def test_a_plan_with_sparse_heads_is_saved_and_loaded(tmp_path):
    save(model := peaked([Sparse(1.5e-3), Full(), Sparse(1), Window(9)], False), tmp_path / "model")
    assert plan_of(load(tmp_path / "model")).layers == plan_of(model).layers


def test_a_head_is_priced_by_the_keys_that_its_tiles_visit():
    q, k, v = qkv(512, batch=1, heads=2, kv_heads=1)
    q[:, 0], q[:, 1], k[:, :, 0] = 0, 1, 10  # One head is flat, and the other wants only the first key.
    density = Density([None, 4096], 2, [Full(), Sparse(1e-3)], 8)
    for layer in range(2):
        density.add(Attended(layer, q, k, v, 0.2, None, None))
    assert (density.shares()[1] == 1).all()  # In a local layer a sparse head is exact, and saves nothing.
    (full, flat), (_, peaked_head) = density.shares()[0].tolist()
    assert full == 1 < flat and peaked_head < 0.6
