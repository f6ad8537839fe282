"""Converting, saving and loading mixtures of experts, hybrids, multimodal models and a `PeftModel`."""

import copy
import json

import peft
import pytest
import torch
from captured import all_captured, in_int8, in_portions, needs_int8, uncaptured
from modern import EXPERTS, IMAGE_TOKEN, MULTIMODAL, modern_model, multimodal_model
from support import assert_near
from tiny import random_tokens, text, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM

from twinyoke.attention import Full, Window
from twinyoke.models import apply, convert, load, loading, mapped, save
from twinyoke.models.saving import plan_of
from twinyoke.runtime import record

pytestmark = needs_int8


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next", "lfm2", "gemma4", "multimodal"])
def test_the_commands(name, cli, monkeypatch):
    monkeypatch.setattr(loading, "default_device", lambda: "cpu")
    stock = (
        multimodal_model("qwen3_5") if name == "multimodal" else modern_model(name, initializer_range=0.05)
    )
    for part in (stock, tiny_tokenizer()):
        part.save_pretrained("stock")
    status, out, err = cli("convert stock --out fast --context 256 --max-kl 0.1 --json")
    assert status == 0, err
    report = json.loads(out)
    assert report["within_budget"] and report["exact"]["kl"] < 1e-5
    model = AutoModelForCausalLM.from_pretrained("fast")
    assert type(model).__name__ == type(stock).__name__ and plan_of(model).conversion.max_kl == 0.1
    assert name not in EXPERTS or any("experts.down_proj" in key for key in plan_of(model).formats)
    with all_captured():
        model.generate(random_tokens(1, 5) % IMAGE_TOKEN, max_new_tokens=2)
    assert cli("generate fast --prompt The --max-new-tokens 3")[0] == 0


@pytest.mark.parametrize("name", EXPERTS)
@pytest.mark.parametrize("is_int8", [False, True], ids=["exact", "int8"])
def test_loaded_experts_stay_in_their_file(name, is_int8, tmp_path):
    model, tokens = modern_model(name), random_tokens(1, 30)
    model = in_int8(model) if is_int8 else apply(model, Full())
    save(model, tmp_path)
    loaded = load(tmp_path)
    with all_captured():
        assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    with mapped.unread():
        assert all(mapped.source_of(x) for key, x in loaded.named_parameters() if key.endswith("down_proj"))
    assert_near(uncaptured(loaded, tokens), uncaptured(model, tokens))


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_a_multimodal_model_s_text_is_captured(model_type, tmp_path):
    stock, tokens = multimodal_model(model_type), random_tokens(2, 40) % IMAGE_TOKEN
    expected, model = uncaptured(stock, tokens), apply(copy.deepcopy(stock), Full())
    save(model, tmp_path)
    marks = {"token_type_ids" if model_type == "gemma3" else "mm_token_type_ids": torch.zeros_like(tokens)}
    marks = {} if model_type == "llava" else marks
    answer = stock.generate(tokens, max_new_tokens=4, **marks)
    for each in (model, load(tmp_path)):
        with all_captured():
            assert_near(in_portions(each, tokens, [38, 1, 1])[0], expected, 1e-4)
            assert torch.equal(each.generate(tokens, max_new_tokens=4, **marks), answer)
        assert_near(uncaptured(each, tokens, **marks), expected, 1e-4)


@pytest.mark.parametrize("model_type", ["llava", "qwen3_5", "gemma3"])
@torch.no_grad()
def test_an_image_gives_the_original_s_result_or_an_error(model_type):
    stock, tokens = multimodal_model(model_type), random_tokens(1, 20) % IMAGE_TOKEN
    tokens[0, 3:7] = IMAGE_TOKEN
    marks = (tokens == IMAGE_TOKEN).long()
    image = {
        "llava": {"pixel_values": torch.randn(1, 3, 16, 16)},
        "gemma3": {"pixel_values": torch.randn(1, 3, 16, 16), "token_type_ids": marks},
        "qwen3_5": {
            "pixel_values": torch.randn(16, 1536),
            "image_grid_thw": torch.tensor([[1, 4, 4]]),
            "mm_token_type_ids": marks,
        },
    }[model_type]
    expected, model = stock(tokens, **image).logits, apply(copy.deepcopy(stock), Full())
    if model_type == "gemma3":  # Its image tokens see each other both ways.
        with pytest.raises(ValueError, match="custom mask"):
            model(tokens, **image)
        return
    assert_near(model(tokens, **image).logits, expected, 1e-4)
    assert torch.equal(*(x.generate(tokens, max_new_tokens=4, **image) for x in (model, stock)))


def with_lora(**options):
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj", "v_proj", "down_proj"], **{"init_lora_weights": False} | options
    )
    return peft.get_peft_model(tiny_model(), config).eval()


def test_a_peft_model_is_captured_and_follows_its_adapter():
    model, tokens = with_lora(), random_tokens(2, 30)
    expected = uncaptured(model, tokens)
    assert apply(model, Full()) is model
    with all_captured():
        assert_near(in_portions(model, tokens, [29, 1])[0], expected)
        with model.disable_adapter():
            without = model(tokens).logits
        model.merge_adapter()
        assert_near(model(tokens).logits, expected)
    assert_near(without, uncaptured(tiny_model(), tokens))
    model.unmerge_adapter()
    with torch.no_grad():
        model(tokens)
        model.model.model.layers[0].mlp.down_proj.scaling["default"] = 0.1
        assert_near(model(tokens).logits, uncaptured(model, tokens))


def test_a_peft_model_is_converted_saved_and_loaded(tmp_path):
    model, tokens = (
        convert(with_lora(), tiny_tokenizer(), text(), context=256, max_kl=0.1),
        random_tokens(1, 30),
    )
    save(model, tmp_path)
    loaded = load(tmp_path)
    assert plan_of(loaded) == plan_of(model) and plan_of(model).formats
    with all_captured():
        assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    with torch.no_grad(), model.disable_adapter():
        assert_near(model(tokens).logits, uncaptured(model, tokens))
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 1}))
    with record() as recording:
        assert not plan_of(load(tmp_path)).formats
    assert any("have changed" in note for note in recording.notes)


def test_an_adapter_that_changed_the_original_weights_is_loaded_as_it_was(tmp_path):
    model, tokens = apply(with_lora(init_lora_weights="pissa"), Full()), random_tokens(1, 9)
    save(model, tmp_path)
    assert_near(uncaptured(load(tmp_path), tokens), uncaptured(model, tokens))


def test_an_adapter_that_could_not_be_loaded_again_is_not_saved(tmp_path):
    model = apply(with_lora(), Window(8))
    model.merge_adapter()
    with pytest.raises(ValueError, match="merged but not unloaded"):
        save(model, tmp_path)
    with pytest.raises(ValueError, match="DoRA"):
        save(apply(with_lora(use_dora=True), Full()), tmp_path)
