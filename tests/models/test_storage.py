import json
import shutil
from pathlib import Path

import pytest
import torch
from tiny import random_tokens, tiny_model
from transformers import AutoModelForCausalLM

from twinyoke.attention import Full, Linear, Window
from twinyoke.headplan.plan import Conversion, ModelPlan, read_plan
from twinyoke.models import apply, load, save
from twinyoke.models.integration import install
from twinyoke.models.saving import plan_of
from twinyoke.runtime import record

FORMAT_1 = Path(__file__).with_name("plan_format_1.json")
FORMAT_3 = Path(__file__).with_name("plan_format_3.json")
PLAN = ((Window(5, sinks=2), Linear("elu"), Linear(features=8, seed=3), Full()), (Window(9),) * 4)


@pytest.fixture
def folder(tmp_path):
    save(apply(tiny_model(), PLAN), tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neo"])
@torch.no_grad()
def test_round_trip_and_the_original(family, tmp_path):
    model, tokens = tiny_model(family), random_tokens(1, 30)
    stock = model(tokens).logits
    save(apply(model, PLAN), str(tmp_path))
    loaded = load(str(tmp_path))
    assert type(loaded) is type(model) and plan_of(loaded).layers == PLAN
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    assert torch.equal(load(tmp_path, original=True, attn_implementation="eager")(tokens).logits, stock)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_loading_in_another_dtype(folder, dtype):
    assert load(folder, dtype=dtype).dtype == dtype


def test_format_1_stays_readable():
    plan, _, digests = read_plan(FORMAT_1)
    assert plan == ModelPlan(PLAN, Conversion(context=256, max_loss=5.0, checked_loss=1.25))
    assert digests == (None, None, None)


def test_format_3_stays_readable():
    conversion = Conversion(context=256, max_loss=None, checked_loss=0.25, max_kl=0.01, checked_kl=0.0075)
    assert read_plan(FORMAT_3)[0] == ModelPlan(PLAN, conversion, grows_after=256)


@torch.no_grad()
def test_format_4_stays_readable_and_runs():
    model, (plan, _, _) = tiny_model(), read_plan(FORMAT_3.with_name("plan_format_4.json"))
    assert plan.layers[1][3] == Window(9) and plan.formats["lm_head"] == "w8a16"
    install(model, plan)
    with record() as recording:
        model(random_tokens(1, 5))
    assert all(words in recording.notes[-1] for words in ("1 in w8a8", "1 in w8a16", "int8 in 1 of 2 layers"))


def test_the_growth_and_the_budget_are_saved(tmp_path):
    model, (plan, _, _) = tiny_model(), read_plan(FORMAT_3)
    install(model, plan)
    save(model, tmp_path)
    assert plan_of(load(tmp_path)) == plan


@pytest.mark.parametrize("stored", [FORMAT_1, FORMAT_3])
def test_a_folder_without_the_mark_loads_as_it_always_has(folder, stored, tmp_path):
    """Even if its config names a class or code of its own."""
    content, old = json.loads((folder / "twinyoke.json").read_text()), tmp_path / "old"
    tiny_model().save_pretrained(old)
    (old / "twinyoke.json").write_text(
        json.dumps(json.loads(stored.read_text()) | {"model": content["model"]})
    )
    assert plan_of(AutoModelForCausalLM.from_pretrained(old)) is None
    config = json.loads((old / "config.json").read_text())
    (old / "config.json").write_text(
        json.dumps(config | {"architectures": ["Mine"], "auto_map": {"AutoModel": "a.B"}})
    )
    assert plan_of(load(old)) == read_plan(stored)[0]


def test_the_fingerprint_of_format_1_never_changes(tmp_path):
    model = apply(tiny_model(), PLAN)
    weight = model.get_input_embeddings().weight
    weight.data = (torch.arange(weight.numel()) % 7 - 2.5).view_as(weight)
    save(model, tmp_path)
    saved = read_plan(tmp_path / "twinyoke.json")[1]
    assert saved.model_copy(update={"first_norm": []}) == read_plan(FORMAT_1)[1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_as_an_editor_saves_it(folder, encoding):
    path = folder / "twinyoke.json"
    path.write_text(path.read_text().replace('"window"', '"Window"'), encoding=encoding, newline="\r\n")
    assert plan_of(load(folder)).layers == PLAN


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:100], "not JSON"),
        (lambda text: "[" * 100_000, "not JSON"),
        (lambda text: "[]", "not a JSON object"),
        (lambda text: text.replace('"format": 6', '"format": 7'), "format 7.*upgrade"),
        (lambda text: json.dumps(json.loads(text) | {"grows_after": 0}), "grows_after: .* greater than 0"),
        (lambda text: json.dumps(json.loads(text) | {"grows_after": True}), "grows_after: .* integer"),
        (lambda text: json.dumps(json.loads(text) | {"grows_after": 9, "format": 2}), "needs format 3"),
        (lambda text: text.replace('"format": 6,', ""), "format: Field required"),
        (
            lambda text: json.dumps(json.loads(text) | {"formats": {"lm_head": "w4"}}),
            "formats.lm_head: .*'w8a8'",
        ),
        (
            lambda text: json.dumps(json.loads(text) | {"formats": {"a": "int8"}, "format": 3}),
            "needs format 4",
        ),
        (lambda text: text.replace('"size": 5', '"size": -5'), "layer 0, head 0: Window's size"),
        (lambda text: text.replace('"size": 5', '"size": "5"'), "must be an integer"),
        (lambda text: text.replace('"sinks": 2', '"sink": 2'), "'sink'"),
        (lambda text: text.replace('"full"', '"dense"'), "head 3: the kind 'dense'"),
        (lambda text: json.dumps(json.loads(text) | {"layers": []}), "does not list 2 layers"),
    ],
)
def test_a_damaged_plan(folder, damage, cause):
    path = folder / "twinyoke.json"
    path.write_text(damage(path.read_text()))
    with pytest.raises(ValueError, match=cause):
        load(folder)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"seed": 1}, "weights differ"),
        ({"family": "gpt2"}, "model_type is gpt2"),
        ({"num_hidden_layers": 3}, "layers is 3"),
    ],
)
def test_a_plan_from_another_model(folder, tmp_path, other, cause):
    save(apply(tiny_model(**other), Full()), tmp_path / "other")
    shutil.copy(tmp_path / "other" / "twinyoke.json", folder)
    with pytest.raises(ValueError, match=f"another model: .*{cause}"):
        load(folder)


def test_damaged_weights_and_pickles_are_refused(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:1000])
    with pytest.raises(ValueError, match=r"weights .* are damaged"):
        load(folder)
    weights.unlink()
    torch.save(tiny_model().state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(OSError, match="safetensors"):
        load(folder)


def test_what_is_not_converted(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no twinyoke\.json"):
        load(tmp_path)
    with pytest.raises(ValueError, match="no plan"):
        save(tiny_model(), tmp_path)


def test_nothing_is_overwritten(folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for target in (folder, folder / "config.json"):
        with pytest.raises(FileExistsError, match="name a new or empty folder"):
            save(apply(tiny_model(seed=1), Full()), target)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_failed_save_leaves_nothing(tmp_path):
    class FullDisk:
        def save_pretrained(self, folder):
            raise OSError("no space left")

    with pytest.raises(OSError, match="no space"):
        save(apply(tiny_model(), Full()), tmp_path / "out", tokenizer=FullDisk())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("change", [{"num_hidden_layers": 3}, {"intermediate_size": 32}])
def test_weights_are_never_made_up(folder, change):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=r"do not match its config: \d+ are missing .* model\.layers"):
        load(folder)


def test_a_private_folder_stays_private(tmp_path):
    (tmp_path / "out").mkdir(mode=0o700)
    save(apply(tiny_model(), Full()), tmp_path / "out")
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o700


def test_load_computes_in_the_dtype_that_the_commands_do(tmp_path):
    save(apply(tiny_model().bfloat16(), PLAN), tmp_path)
    assert load(tmp_path).dtype == load(tmp_path, device_map="cpu").dtype == torch.float32
    assert load(tmp_path, dtype="auto").dtype == torch.bfloat16
    with record() as recording, torch.no_grad():
        load(tmp_path)(random_tokens(1, 500))
    assert any("blocks are" in note for note in recording.notes)
    assert not any("no rates" in note for note in recording.notes)
