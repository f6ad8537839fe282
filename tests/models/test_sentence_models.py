"""`SentenceTransformer` and `CrossEncoder`, as objects and as folders."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from captured import all_captured, needs_int8
from support import assert_near
from tiny import text
from tiny_tasks import padding_tokenizer, sentences, with_head

from twinyoke.attention import Window
from twinyoke.models import apply, convert, load, save
from twinyoke.models.engine.dispatch import numbers_that_ran
from twinyoke.models.saving import plan_of
from twinyoke.models.tasks.embedder import Embedder
from twinyoke.models.tasks.finding import make_task

library = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

TEXT, TEXTS = text()[:4000], [*sentences(2), "short"]
PAIRS = [("a question", passage) for passage in TEXTS]
PROMPTS = {"query": "find: ", "document": "keep: "}
LOOSE = "--text text.txt --min-cosine 0.9 --max-loss 60"


def folder_of(model, path):
    model.save_pretrained(path)
    padding_tokenizer().save_pretrained(path)
    return str(path)


def embedder(path, family="bert", head="", pooling="mean"):
    first = modules.Transformer(folder_of(with_head(head, family), path), max_seq_length=128)
    others = modules.Pooling(64, pooling, include_prompt=False), modules.Dense(64, 24), modules.Normalize()
    return library.SentenceTransformer(modules=[first, *others], prompts=PROMPTS, device="cpu")


def in_int8(model, run):
    with all_captured():
        found = run(model)
    assert "w8a8" in numbers_that_ran(model.transformers_model)
    return found


def encode(model):
    return model.encode_document(TEXTS, convert_to_tensor=True)


def predict(model):
    return model.predict(PAIRS, convert_to_tensor=True)


@torch.no_grad()
def test_it_is_measured_with_its_own_pooling_modules_and_prompts(tmp_path):
    model = embedder(tmp_path).eval()
    inner = model.transformers_model
    task = make_task(Embedder, inner.config, model.tokenizer, None, model)
    for are_queries, method in ((False, model.encode_document), (True, model.encode_query)):
        found = torch.cat(task.run(inner, task.feeder.batch([*TEXTS, TEXT], are_queries)))[:, 0]
        assert_near(found, method([*TEXTS, TEXT], convert_to_tensor=True), 1e-4)


@needs_int8
def test_an_embedder_keeps_its_plan_through_either_save(tmp_path):
    model = embedder(tmp_path / "base")
    original = encode(model)
    assert convert(model, text=TEXT, min_cosine=0.9, max_loss=60) is model
    found = in_int8(model, encode)
    assert torch.cosine_similarity(found, original).mean() > 0.9
    save(model, tmp_path / "ours")
    library.SentenceTransformer(str(tmp_path / "ours")).save(
        str(tmp_path / "theirs"), create_model_card=False
    )
    loaded = library.SentenceTransformer(str(tmp_path / "theirs"))
    assert loaded.prompts == PROMPTS and torch.equal(in_int8(loaded, encode), found)


@needs_int8
@pytest.mark.parametrize(
    ("family", "head"), [("bert", "ForSequenceClassification"), ("qwen3", "ForCausalLM")]
)
def test_a_cross_encoder_keeps_its_plan(family, head, tmp_path):
    name = folder_of(with_head(head, family, num_labels=1), tmp_path / "base")
    if family == "qwen3":  # It scores by the logits of two tokens.
        scoring = pytest.importorskip("sentence_transformers.cross_encoder.modules").LogitScore(5, 6)
        model = library.CrossEncoder(
            modules=[modules.Transformer(name, transformer_task="text-generation"), scoring]
        )
    else:
        model = library.CrossEncoder(name)
    found = in_int8(convert(model, text=TEXT, context=128, max_loss=50), predict)
    assert plan_of(model.transformers_model).conversion.task == "reranker"
    model.save(str(tmp_path / "out"), create_model_card=False)
    assert torch.equal(in_int8(library.CrossEncoder(str(tmp_path / "out")), predict), found)


@needs_int8
@pytest.mark.parametrize(("family", "head"), [("modernbert", "ForMaskedLM"), ("qwen3", "ForCausalLM")])
def test_a_folder_in_bfloat16_that_names_its_pretraining_head(family, head, cli):
    embedder(Path("base"), family, head, "lasttoken").save("model", create_model_card=False)
    with_head(head, family).bfloat16().save_pretrained("model")
    Path("text.txt").write_text(TEXT)
    status, _, err = cli(f"convert model --out fast {LOOSE}")
    assert status == 0, err
    loaded = library.SentenceTransformer("fast")
    assert loaded.prompts == PROMPTS and in_int8(loaded, encode).shape == (3, 24)
    assert plan_of(load("fast")).formats
    report = json.loads(cli("evaluate fast --text text.txt --samples 3 --json")[1])
    assert report["task"] == "embedder" and "w8a8" in report["after"]["numbers"]


def test_remote_code_alone_runs_the_plan(tmp_path):
    save(apply(embedder(tmp_path / "base"), Window(9)), tmp_path / "fast")
    program = (
        "import sys; from sentence_transformers import SentenceTransformer\n"
        "model = SentenceTransformer(sys.argv[1], trust_remote_code=True); model.encode(['some words'])\n"
        "assert model.transformers_model.twinyoke_dispatcher.ran"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "fast"], check=True)


def test_what_is_refused(cli, monkeypatch):
    (model := embedder(Path("base"))).save("model", create_model_card=False)
    with pytest.raises(TypeError, match="has its own tokenizer"):
        convert(model, TEXTS)
    with pytest.raises(ValueError, match="starts with a Dense"):
        apply(library.SentenceTransformer(modules=[modules.Dense(4, 4)]), Window(9))
    with monkeypatch.context() as patched:
        patched.setitem(sys.modules, "sentence_transformers", None)
        assert "pip install 'sentence-transformers" in cli("convert model --out fast")[2]
        assert cli("convert model --out exact --lossless")[0] == 0
    Path("model/modules.json").write_text('[{"type": "mine.Pooling"}]')
    assert "a module of its own (mine.Pooling)" in cli("convert model --out fast")[2]
    Path("model/modules.json").write_text("[")
    assert "modules.json of model is damaged" in cli("convert model --out fast")[2]
