import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_near
from tiny import ENCODERS, random_tokens, tiny_encoder
from tiny_tasks import padding_tokenizer, sentences
from transformers import AutoModel, ViTImageProcessorPil

from twinyoke.attention import Full, Linear, Window
from twinyoke.attention.reference import attend_reference
from twinyoke.models import apply, convert, load, save
from twinyoke.models.attending import attend_layer
from twinyoke.models.evaluate.examples import open_image
from twinyoke.models.saving import plan_of
from twinyoke.models.tasks.measures import changed_classes

MIX = [Full(), Window(9), Linear(), Linear("elu")]


def inputs_for(family):
    if family == "vit":
        return {"pixel_values": torch.randn(2, 3, 32, 32)}
    return {
        "input_ids": random_tokens(2, 300),
        "attention_mask": torch.arange(300) < torch.tensor([[300], [33]]),
    }


@pytest.fixture
def tokenizer():
    return padding_tokenizer()


@pytest.mark.parametrize("family", ENCODERS)
@torch.no_grad()
def test_full_heads_are_the_original_and_a_mix_is_saved_with_its_head(family, tmp_path):
    model, inputs = tiny_encoder(family), inputs_for(family)
    original = model(**inputs).logits
    assert_near(apply(model, Full())(**inputs).logits, original, 1e-4)
    mixed = apply(model, MIX)(**inputs).logits
    assert not torch.allclose(mixed, original, atol=1e-2)
    save(model, tmp_path / "out")
    assert_near(load(tmp_path / "out")(**inputs).logits, mixed)


@torch.no_grad()
def test_padding_changes_nothing_and_a_bare_encoder_loads(tmp_path):
    save(apply(AutoModel.from_config(tiny_encoder().config), MIX), tmp_path / "out")
    model, inputs = load(tmp_path / "out"), inputs_for("bert")
    assert_near(model(**inputs)[0][1, :33], model(inputs["input_ids"][1:, :33])[0][0], 1e-4)


@torch.no_grad()
def test_a_vit_takes_any_resolution():
    stock, pixels = tiny_encoder("vit"), torch.randn(1, 3, 48, 64)
    expected = stock(pixels, interpolate_pos_encoding=True).logits
    assert_near(apply(stock, Full())(pixels).logits, expected, 1e-4)


def test_the_class_token_sees_and_is_seen_by_all():
    inputs = q, k, v = [torch.randn(1, 2, 50, 24, requires_grad=True) for _ in range(3)]
    out = attend_layer(q, k, v, [Window(5), Linear()], False, 24**-0.5, None, None)
    rows = [attend_reference(q, k, v, heads, causal=False) for heads in (Full(), [Window(5, 1), Linear()])]
    expected = torch.cat([rows[0][:, :, :1], rows[1][:, :, 1:]], 2)
    assert_near(out, expected)
    for found, wanted in zip(
        *(torch.autograd.grad(x.sin().sum(), inputs) for x in (out, expected)), strict=True
    ):
        assert_near(found, wanted)


def test_changes_are_counted_and_also_expected_from_all_pairs():
    def changes(found, original):
        return changed_classes("predictions", original, found, len(found))[1:3]

    original = torch.tensor([[1.0, 0], [0, 3], [5, 0], [9, 0]])
    assert changes(original, original) == (0, 0)
    # 2 of the 16 pairs overturn. The rows' means have a variance of 3 / 64, and the columns' of 1 / 64.
    expected = 2 / 16 + (4 / 64 / 4) ** 0.5
    assert changes(original - torch.tensor([[0, 0], [0, 0], [4, 0], [0, 0]]), original) == (0, expected)
    assert changes(original.flip(1), original)[0] == 1


@torch.no_grad()
def test_a_larger_budget_buys_a_cheaper_plan(tokenizer):
    def windows(max_loss):
        model = convert(tiny_encoder(), tokenizer, sentences(40), max_loss=max_loss)
        assert plan_of(model).conversion.checked_loss <= max_loss
        return sum(isinstance(kind, Window) for layer in plan_of(model).layers for kind in layer)

    assert windows(0) < windows(100) == 8


@pytest.mark.parametrize(
    ("model", "data", "error", "cause"),
    [
        (tiny_encoder, sentences(5), ValueError, "at least 20"),
        (tiny_encoder, "one text", TypeError, "list of examples"),
        (tiny_encoder, [1] * 30, TypeError, "must be strings"),
    ],
)
def test_what_cannot_be_converted(tokenizer, model, data, error, cause):
    with pytest.raises(error, match=cause):
        convert(model(), tokenizer, data)


@pytest.fixture
def vit(cli):
    tiny_encoder("vit").save_pretrained("vit")
    ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained("vit")
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (24, 40, 50, 3), np.uint8)):
        folder = Path("images", ("Cat", "sea_lion")[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.{('PNG', 'jpg')[number % 2]}")
    Path("images/.DS_Store").touch()
    Path("images/Cat/._0.PNG").touch()


def test_a_vit_is_converted_and_evaluated_at_another_size(cli, vit):
    status, out, err = cli("convert vit --images images --image-size 48 --max-loss 50 --out fast")
    assert status == 0 and "up to 145 tokens" in out and "a budget of 50%" in out, err
    report = json.loads(cli("evaluate fast --images images --json")[1])
    assert report["context"] == 145 and report["work_share"] < 1
    assert report["before"]["agreeing"] == report["after"]["examples"] == 24
    assert report["before"]["right"] is not None
    assert "is not converted" in cli("evaluate vit --images images --examples 3")[1]


def test_the_image_size_holds_for_a_processor_that_crops(cli, vit):
    sizes = {"size": {"height": 40, "width": 40}, "crop_size": {"height": 32, "width": 32}}
    ViTImageProcessorPil(do_center_crop=True, **sizes).save_pretrained("vit")
    assert json.loads(cli("evaluate vit --images images --image-size 48 --json")[1])["context"] == 145


def test_deep_greys_are_scaled_and_not_clipped(tmp_path):
    Image.fromarray(np.array([[0, 0x8080, 0xFFFF]], np.uint16)).save(tmp_path / "deep.png")
    assert np.asarray(open_image(tmp_path / "deep.png"))[0, :, 1].tolist() == [0, 128, 255]
    Image.new("F", (2, 2)).save(tmp_path / "float.tif")
    with pytest.raises(ValueError, match="no known range"):
        open_image(tmp_path / "float.tif")


def test_a_bert_is_converted_on_pairs(cli, tokenizer):
    tiny_encoder().save_pretrained("bert")
    tokenizer.save_pretrained("bert")
    rows = [" ".join(text.split()) for text in sentences(30)]
    Path("data.tsv").write_text(
        "sentence1\tsentence2\tlabel\n" + "".join(f"{text}\t{text[:50]}\tdog\n" for text in rows)
    )
    status, out, err = cli("convert bert --table data.tsv --context 100 --max-loss 100 --out fast --json")
    assert status == 0 and json.loads(out)["conversion"]["context"] == 100, err
    assert "of 30" in cli("evaluate fast --table data.tsv")[1]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("convert vit --out fast", "give its data with --images"),
        ("convert vit --out fast --images empty", "holds no images"),
        ("convert vit --out fast --images missing", "not a folder"),
        ("convert vit --out fast --images images", "cut.jpg cannot be read"),
        ("evaluate vit --images images --image-size 33", "multiple of"),
        ("evaluate vit --images images --context 33", "--context is not for vit"),
        ("generate vit --prompt hello", "is an encoder"),
    ],
)
def test_bad_input(cli, vit, command, cause):
    Path("empty").mkdir()
    Path("images/cut.jpg").write_bytes(Path("images/sea_lion/1.jpg").read_bytes()[:900])
    status, _, err = cli(command)
    assert status == 1 and cause in err and not Path("fast").exists()
