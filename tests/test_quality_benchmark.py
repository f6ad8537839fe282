"""benchmarks/quality, on models and data small enough to show only that it compares what it says."""

import importlib
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_near, qkv
from tiny import text, tiny_encoder, tiny_tokenizer
from transformers import PreTrainedTokenizerFast, ViTImageProcessor

from twinyoke.attention import Window
from twinyoke.attention.reference import attend_reference

FOLDER = Path(__file__).parents[1] / "benchmarks/quality"
SIZES = "--layers 1 --heads 4 --head-size 16 --features 16 --batch 4"


@pytest.fixture
def scores(monkeypatch, tmp_path):
    """Runs the benchmark once in this process, and returns its scores."""
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(text()[:20_000], encoding="utf-8")

    def run(command, attention="mix", seed=0):
        monkeypatch.setattr(sys, "argv", ["quality", *command.split(), *SIZES.split()])
        script = runpy.run_path(str(FOLDER / "__main__.py"))
        options = script["parse"]()
        return script["PARTS"][options.part].run(options, attention, seed)

    return run


@pytest.mark.parametrize("causal", [True, False])
def test_big_bird_is_a_window_with_global_and_random_keys(causal, scores):
    mechanisms = importlib.import_module("mechanisms")
    mask, blank = mechanisms.big_bird_mask(200, 8, causal, 0), torch.zeros(1, 1, 200, 1)
    near = attend_reference(blank, blank, torch.eye(200)[None, None], Window(8, 2), causal=causal)[0, 0] > 0
    extra = (mask & ~near)[2:].sum(1)
    assert (mask >= near).all() and extra.max() == 2 and extra.float().mean() > 1.5
    assert not mask.triu(1).any() if causal else mask[:2].all()
    tensors = qkv(30)
    out = mechanisms.big_bird(99, 0, *tensors, None, causal, 24**-0.5, None)
    assert_near(out, attend_reference(*tensors, Window(99), causal=causal))


def test_the_gpts_learn_and_differ_only_in_attention(scores):
    command = "gpt --train text.txt --test text.txt --vocabulary 300 --context 64 --steps 12 --window"
    attentions = ("softmax", "performer", "bigbird", "mix")
    found = [scores(f"{command} 8", attention)["perplexity"] for attention in attentions]
    assert len(set(found)) == 4 and max(found) < 200
    assert scores(f"{command} 64", "bigbird")["perplexity"] == pytest.approx(found[0], rel=1e-3)


def test_the_command_prints_a_table_with_the_spread(scores):
    options = "--train text.txt --test text.txt --vocabulary 300 --context 64 --steps 2 --seeds 2 --jobs 1"
    command = [sys.executable, FOLDER, "gpt", *f"{options} --attention bigbird {SIZES}".split()]
    row = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1]
    assert row.startswith("| bigbird | ") and " ± " in row


@pytest.mark.parametrize("start", ["", "--pretrain text.txt --pretrain-steps 2"])
def test_glue_learns_an_easy_task(start, scores, tmp_path):
    tiny_encoder(initializer_range=0.02).save_pretrained("model")
    special = dict.fromkeys(("pad_token", "cls_token", "mask_token"), "<end>")
    PreTrainedTokenizerFast(tokenizer_object=tiny_tokenizer().backend_tokenizer, **special).save_pretrained(
        "model"
    )
    for task, rows in (("CoLA", "yes\t1\nno way\t0\n"), ("STS-B", "yes\tyes\t5.0\nno\tway\t0.5\n")):
        (tmp_path / task).mkdir()
        for name in ("train_sample.tsv", "dev.tsv"):
            (tmp_path / task / name).write_text("sentence\tlabel\n" + rows * 8)
    found = scores(f"glue --model model --data . --tasks CoLA STS-B --tokens 500 --rate 3e-3 {start}")
    assert found == pytest.approx({"CoLA": 100, "STS-B": 100, "mean": 100})


@pytest.fixture
def images_command(scores):
    """For photos of black cats and white dogs, and a ViT whose classifier tells them apart."""
    for name, shade in (("cat", 0), ("dog", 255)):
        Path("photos", name).mkdir(parents=True)
        for number in range(4):
            Image.fromarray(np.full((9, 9, 3), shade, np.uint8)).save(f"photos/{name}/{number}.png")
    model = tiny_encoder("vit", initializer_range=0.02).requires_grad_(False)
    pixels = torch.tensor([-1.0, 1.0]).view(2, 1, 1, 1).expand(2, 3, 32, 32)
    features = model.base_model(pixels).last_hidden_state[:, 0]
    logits = torch.tensor([[2.0, 0, -2], [-2, 0, 2]])  # Of cat, sea lion and dog.
    model.classifier.weight.copy_((features.pinverse() @ logits).T)
    model.save_pretrained("model")
    ViTImageProcessor().save_pretrained("model")
    return "images --model model --train photos --size 16 --window 4 --rate 3e-3"


def test_images_learn_an_easy_task(images_command, scores):
    assert scores(f"{images_command} --test photos") == {"top-1": 100}


def test_with_no_test_images_the_model_learns_the_originals_predictions(images_command, scores, monkeypatch):
    """When those swap cats for dogs, so does the model, although the labels are right."""
    assert scores(images_command) == {"top-1": 100}
    images = importlib.import_module("images")
    original = images.original_predictions
    monkeypatch.setattr(images, "original_predictions", lambda *arguments: original(*arguments).flip(1))
    assert scores(images_command) == {"top-1": 0}
