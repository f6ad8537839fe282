"""A captured base model gives the results of its own code, and computes no padding."""

import copy
import dataclasses

import pytest
import torch
from captured import INT8_ERROR, all_captured, in_int8, needs_int8
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_near
from tiny import ENCODERS, random_tokens, tiny_encoder, tiny_model
from transformers import AutoModelForMultipleChoice, AutoModelForQuestionAnswering, BertConfig

from twinyoke.attention import Full, Sparse, Window
from twinyoke.models import apply
from twinyoke.models.engine import encoder
from twinyoke.models.integration import install, remove
from twinyoke.models.saving import plan_of
from twinyoke.runtime import record

pytestmark = needs_int8
FAMILIES = [*(family for family in ENCODERS if family != "vit"), "mpnet"]
HEADS = [Window(5), Full(), Window(70, sinks=3), Sparse(1e-6)]


def padded(lengths, pad=0, left=False):
    tokens = random_tokens(len(lengths), max(lengths)).clamp(min=2)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask
    return {"input_ids": tokens.masked_fill(~mask, pad), "attention_mask": mask.long()}


def own_code(model, inputs):
    with torch.enable_grad():
        return model(**inputs)[0].detach()


def assert_hidden(model, inputs, expected, tolerance):
    with all_captured():
        found = model(**inputs)[0]
    is_real = inputs["attention_mask"].bool()
    assert_near(found[is_real], expected[is_real], tolerance)
    assert not found[~is_real].any()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_int8", [False, True], ids=["exact", "int8"])
def test_every_family_against_the_original(family, is_int8):
    model = tiny_encoder(family, pad_token_id=int(family == "mpnet"))
    inputs = padded([300, 1, 77, 64, 500, 260], model.config.pad_token_id)
    if family in ("bert", "electra"):
        inputs["token_type_ids"] = torch.randint(2, inputs["input_ids"].shape)
    logits, hidden = own_code(model, inputs), own_code(model.base_model, inputs)
    model, tolerance = (in_int8(model), INT8_ERROR) if is_int8 else (apply(model, Full()), 1e-5)
    assert_hidden(model.base_model, inputs, hidden, tolerance)
    with all_captured():
        assert_near(model(**inputs).logits, logits, 2 * tolerance)
    assert_near(own_code(model, inputs), logits)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@given(lengths=st.lists(st.integers(1, 330), min_size=1, max_size=5))
@settings(max_examples=8, deadline=None, derandomize=True)
def test_windows_and_the_class_token(family, lengths):
    model, inputs = apply(tiny_encoder(family), HEADS), padded(lengths)
    assert_hidden(model.base_model, inputs, own_code(model.base_model, inputs), 1e-4)
    with all_captured():
        logits = model(**inputs).logits
    assert_near(logits, own_code(model, inputs), 1e-4)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_windows_grow_past_the_checked_length(family):
    model, inputs = apply(tiny_encoder(family).base_model, HEADS), padded([130])
    install(model, dataclasses.replace(plan_of(model), grows_after=100))
    assert_hidden(model, inputs, own_code(model, inputs), 1e-4)


def test_a_local_layer_has_no_global_token():
    """Whatever the other heads of its layer are, an exact head is the original's."""
    model, inputs = tiny_encoder("modernbert").base_model, padded([60])
    model.layers[1].attn.Wo.weight.data[:, :16] = 0  # Its first head no longer matters.
    expected = own_code(model, inputs)
    apply(model, [[Full()] * 4, [Window(3), *[Full()] * 3], [Full()] * 4])
    assert_near(own_code(model, inputs), expected)
    assert_hidden(model, inputs, expected, 1e-5)


def test_no_padding_is_computed_and_a_classifier_s_last_layer_takes_one_token(monkeypatch):
    model, inputs, rows = apply(tiny_encoder(), Full()), padded([200, 10, 30]), [0, 0, 0]
    real = encoder._Runner._run_pass

    def count(runner, engine, observe, number, extent, block):
        rows[number] += 0 if observe else extent.rows
        real(runner, engine, observe, number, extent, block)

    monkeypatch.setattr(encoder._Runner, "_run_pass", count)
    with all_captured():
        model(**inputs)
    assert rows == [240, 240, 3]


def test_masked_tokens_that_are_not_padding_are_computed():
    model, inputs = tiny_encoder().base_model, padded([40, 9], pad=7)
    expected = model(**inputs)
    with all_captured():
        found = apply(model, Full())(**inputs)
    assert type(found) is type(expected)
    assert_near(found.last_hidden_state, expected.last_hidden_state)
    assert_near(found.pooler_output, expected.pooler_output)


class MeanHead(torch.nn.Module):
    def forward(self, hidden):
        return hidden.mean(1)[:, :3]


def test_a_head_of_the_user_s_gets_every_token():
    model, inputs = tiny_encoder("roberta"), padded([40, 9])
    model.classifier = MeanHead()
    expected = own_code(model, inputs)
    with all_captured():
        assert_near(apply(model, Full())(**inputs).logits, expected)


def test_a_head_that_finds_the_first_token_after_padding():
    model = AutoModelForMultipleChoice.from_config(tiny_encoder("modernbert").config).eval()
    inputs = {name: x[None] for name, x in padded([40, 9], left=True).items()}
    expected = own_code(model, inputs)
    with all_captured():
        assert_near(apply(model, Full())(**inputs).logits, expected)


def test_question_answering_has_the_original_s_logits_at_padding():
    model, inputs = (
        AutoModelForQuestionAnswering.from_config(
            BertConfig(**tiny_encoder().config.to_dict() | {"id2label": None})
        ).eval(),
        padded([40, 9]),
    )
    expected = own_code(model, inputs)
    with all_captured():
        assert_near(apply(model, Full())(**inputs)[0], expected)


@pytest.mark.parametrize("left", [False, True])
def test_a_decoder_that_embeds(left):
    model, inputs = (
        tiny_model("qwen2", pad_token_id=None).base_model,
        padded([300, 5, 90], left=left) | {"use_cache": False},
    )
    apply(model, HEADS)
    install(model, dataclasses.replace(plan_of(model), grows_after=100))
    assert_hidden(model, inputs, own_code(model, inputs), 1e-4)
    with torch.no_grad():
        assert len(model(inputs["input_ids"])) == 2  # By default it still returns a cache.
    assert_hidden(in_int8(model), inputs, own_code(model, inputs), INT8_ERROR)


def test_a_call_that_is_not_captured_says_why():
    model, inputs = in_int8(tiny_encoder()), padded([20])
    with record() as recording, torch.no_grad():
        assert len(model(**inputs, output_hidden_states=True).hidden_states) == 3
    assert "because the call has output_hidden_states" in recording.notes[0]
    with torch.no_grad(), pytest.raises(IndexError):
        model(torch.tensor([[600]]))


def test_changed_weights_copies_and_removing():
    model, inputs = in_int8(tiny_encoder()), padded([300])
    with all_captured():
        first = model(**inputs).logits
        assert torch.equal(copy.deepcopy(model)(**inputs).logits, first)
    model.bert.encoder.layer[0].output.dense.weight.data[3] += 1
    with torch.no_grad():
        assert_near(model(**inputs).logits, expected := own_code(model, inputs))
    remove(model)
    assert_near(own_code(model, inputs), expected)


def test_mpnet_takes_only_exact_heads():
    with pytest.raises(ValueError, match="scores have biases"):
        apply(tiny_encoder("mpnet"), Window(8))
