"""Decoders that have no entry in `FAMILIES`. With TWINYOKE_EVERY_DECODER=1 the walk takes every type."""

import contextlib
import copy
import json
import os
import random

import pytest
import torch
from captured import INT8_ERROR, all_captured, in_int8, in_portions, needs_int8, uncaptured
from support import assert_near
from tiny import CONFIGS, VOCABULARY, random_tokens, tiny_model, tiny_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from twinyoke.attention import Full, Window
from twinyoke.models import apply, families, load, loading
from twinyoke.models.evaluate.running import check_logits
from twinyoke.models.proof import random_model, shrunken
from twinyoke.models.saving import plan_of

ALTERNATING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
DENSE = {
    "phi3": {"sliding_window": 12, "partial_rotary_factor": 0.75},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.1},
    "olmo2": {},
    "olmo3": ALTERNATING,
    "smollm3": {"no_rope_layers": [1, 0]},
    "ministral": ALTERNATING,
    "starcoder2": {"sliding_window": 12},
    "gpt_neox": {"num_key_value_heads": None},
}
TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
WALK = TYPES if os.environ.get("TWINYOKE_EVERY_DECODER") else sorted(random.Random(0).sample(TYPES, 20))


def decoder(model_type, **changes):
    settings = {
        "vocab_size": VOCABULARY,
        "initializer_range": 0.15,
        "pad_token_id": 0,
        "eos_token_id": 0,
        "bos_token_id": 0,
    }
    settings |= CONFIGS["llama"] | DENSE.get(model_type, {}) | changes
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **settings), attn_implementation="eager"
    ).eval()


@pytest.mark.parametrize("model_type", WALK)
def test_a_type_is_exact_or_refused(model_type):
    """On other weights, sizes and tokens than the proof's."""
    try:
        config = AutoConfig.for_model(model_type)
    except Exception as error:
        pytest.skip(f"it has no default config: {error}")
    try:
        families.family_of(config)
    except ValueError as error:
        assert "supported" in str(error)
        return
    try:
        config = shrunken(config)
        if getattr(config, "sliding_window", None):
            config.sliding_window = 13
        with contextlib.suppress(AttributeError, NotImplementedError):  # Errors build up over many layers.
            config.num_hidden_layers = min(6, config.num_hidden_layers)
        for name, value in vars(config).items():
            if name.endswith("layer_types") and value:
                setattr(config, name, value[:6])
        stock, tokens = random_model(config), torch.randint(config.vocab_size, (2, 50))
        expected = stock(tokens, use_cache=False).logits
    except Exception as error:
        pytest.skip(f"no small one runs: {error}")
    try:
        model = apply(copy.deepcopy(stock), Full())
    except ValueError as error:
        assert "supported" in str(error)
        return
    if families.family_of(config).causal:
        assert_near(model(tokens, use_cache=False).logits, expected, 1e-4)
        assert_near(*(in_portions(x, tokens, [45, 4, 1])[0] for x in (model, stock)), 1e-4)
        with torch.no_grad():  # Captured, if it can be.
            assert_near(*(in_portions(x, tokens, [45, 4, 1])[0] for x in (model, stock)), 1e-4)


@pytest.mark.parametrize("model_type", DENSE)
def test_a_dense_decoder_is_captured(model_type):
    model, tokens = decoder(model_type), random_tokens(2, 70)
    expected = uncaptured(model, tokens)
    apply(model, Full())
    with all_captured():
        assert_near(in_portions(model, tokens, [68, 1, 1])[0], expected)


@needs_int8
@pytest.mark.parametrize("model_type", DENSE)
def test_and_runs_in_int8(model_type):
    model, tokens = in_int8(decoder(model_type), Window(9, sinks=1)), random_tokens(2, 70)
    with all_captured():
        found = in_portions(model, tokens, [68, 1, 1])[0]
    assert_near(found, uncaptured(model, tokens), INT8_ERROR)


@pytest.mark.parametrize("model_type", ["granite", "gpt_neox", "mixtral"])
def test_the_commands(model_type, cli, monkeypatch):
    monkeypatch.setattr(loading, "default_device", lambda: "cpu")
    for part in (decoder(model_type), tiny_tokenizer()):
        part.save_pretrained("stock")
    status, out, err = cli("convert stock --out fast --context 256 --max-kl 0.1 --json")
    assert status == 0, err
    report = json.loads(out)
    assert report["within_budget"] and report["exact"]["kl"] < 1e-5
    assert plan_of(AutoModelForCausalLM.from_pretrained("fast")).conversion.max_kl == 0.1
    assert cli("generate fast --prompt The --max-new-tokens 3")[0] == 0


def test_a_config_that_transformers_reads_as_another_type(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "default_device", lambda: "cpu")
    for part in (decoder("ministral"), tiny_tokenizer()):
        part.save_pretrained("stock")
    path = tmp_path / "stock/config.json"
    path.write_text(path.read_text().replace('"ministral"', '"mistral"').replace("Ministral", "Mistral"))
    status, _, err = cli("convert stock --out fast --lossless")
    assert status == 0, err
    assert type(load("fast")).__name__ == "MinistralForCausalLM"


def test_phi_3_names_code_that_is_now_transformers_own(cli):
    for part in (
        decoder("phi3", auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}),
        tiny_tokenizer(),
    ):
        part.save_pretrained("stock")
    assert cli("convert stock --out fast --lossless --device cpu")[0] == 0
    assert type(AutoModelForCausalLM.from_pretrained("fast")).__module__.startswith("transformers.")


def test_a_wrong_window_fails_the_proof_and_changes_nothing(monkeypatch):
    monkeypatch.setattr(families, "_FOUND", families.Family(local_window=lambda *_: None))
    model = decoder("starcoder2", num_hidden_layers=1)
    with pytest.raises(ValueError, match="its attention differs"):
        apply(model, Full())
    assert plan_of(model) is None


def test_a_keyword_that_is_not_understood_is_an_error():
    with pytest.raises(ValueError, match="keyword position_bias"):
        apply(tiny_model(), Full())(random_tokens(1, 4), position_bias=torch.ones(1))


def test_an_unusual_output_layer_is_not_measured():
    model = decoder("granite")
    check_logits(model)
    model.config.logit_scale = 3.0
    with pytest.raises(ValueError, match="cannot be measured"):
        check_logits(model)
