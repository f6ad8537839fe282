"""What a saved model keeps, and what it may still claim."""

import dataclasses
import json
from collections import namedtuple
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import assert_near
from tiny import random_tokens, text, tiny_encoder, tiny_model, tiny_tokenizer

from twinyoke.attention import Full, Window
from twinyoke.attention.learned import FeatureMap
from twinyoke.headplan.plan import Conversion, ModelPlan, read_plan
from twinyoke.models import apply, convert, load, loading, save
from twinyoke.models.integration import install, plan_restored
from twinyoke.models.learned import new_adapters
from twinyoke.models.saving import plan_of
from twinyoke.runtime import record

CHECKED = Conversion(context=256, max_loss=None, checked_loss=0.1, max_kl=0.01, checked_kl=0.004)
LORA = {"target_modules": ["q_proj"], "init_lora_weights": False}


def checked(model, **changes):
    install(model, dataclasses.replace(plan_of(apply(model, Window(8))), conversion=CHECKED, **changes))
    return model


def distilled(family):
    model = tiny_model(family)
    learned = new_adapters(model, 2) | {"1": FeatureMap(4, 16, 8)}
    for module in learned.values():
        for weight in module.parameters():
            weight.data.normal_(std=0.1)
    install(model, ModelPlan(((Window(8),) * 4, (Window(8, tail=8),) * 4), learned=learned))
    return model


@pytest.fixture
def command(cli, monkeypatch):
    monkeypatch.setattr(loading, "default_device", lambda: "cpu")
    for part in (tiny_model(), tiny_tokenizer()):
        part.save_pretrained("stock")
    return cli


@pytest.mark.parametrize(
    "make", [lambda: checked(tiny_model()), lambda: checked(tiny_encoder()), lambda: distilled("gpt2")]
)
@torch.no_grad()
def test_save_pretrained_keeps_the_plan(make, tmp_path):
    model, tokens = make(), random_tokens(1, 30)
    for _ in range(2):
        model.save_pretrained(tmp_path, max_shard_size="200KB")
    loaded = load(tmp_path)
    assert plan_of(loaded) == plan_of(model)
    assert_near(loaded(tokens).logits, model(tokens).logits)


def test_trainers_checkpoints_keep_the_heads_and_lose_the_budget(tmp_path):
    model, tokens = checked(tiny_model()), random_tokens(4, 20)
    settings = {"max_steps": 1, "save_steps": 1, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    data = [{"input_ids": row, "labels": row} for row in tokens]
    transformers.Trainer(
        model, transformers.TrainingArguments(tmp_path, **settings), train_dataset=data
    ).train()
    assert plan_of(load(tmp_path / "checkpoint-1")) == dataclasses.replace(plan_of(model), conversion=None)


def merge_lora(model):
    peft.get_peft_model(model, peft.LoraConfig(**LORA)).merge_and_unload()


def change_and_fail_to_convert(model):
    model.model.norm.weight.data[3] += 1
    with plan_restored(model):
        apply(model, Full())


CHANGES = {
    "lora": merge_lora,
    "one number": lambda model: model.model.norm.weight.data[3].add_(1e-3),
    "signs": lambda model: model.model.layers[1].mlp.up_proj.weight.data.neg_(),
    "columns": lambda model: model.lm_head.weight.data.copy_(model.lm_head.weight.data.flip(1)),
    "applied again": change_and_fail_to_convert,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_budget_is_not_claimed_for_other_weights(change, tmp_path, caplog):
    save(checked(tiny_model(), formats={"lm_head": "w8a8"}), tmp_path / "first")
    model = load(tmp_path / "first")
    save(model, tmp_path / "same")
    assert plan_of(load(tmp_path / "same")).conversion == CHECKED
    CHANGES[change](model)
    save(model, tmp_path / "changed")
    plan = read_plan(tmp_path / "changed/twinyoke.json")[0]
    assert plan == ModelPlan(plan_of(model).layers) and "loses its checked budget" in caplog.text


def test_nor_for_a_state_that_is_saved_in_the_models_place(tmp_path):
    model = checked(tiny_model())
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | {"model.norm.weight": torch.zeros(64)})
    assert plan_of(load(tmp_path)).conversion is None


def test_nor_for_other_rope_settings(tmp_path):
    save(checked(tiny_model()), tmp_path)
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    for loader in (load, transformers.AutoModelForCausalLM.from_pretrained):
        assert plan_of(loader(tmp_path, use_cache=False)).conversion == CHECKED
        assert plan_of(loader(tmp_path, rope_parameters=rope)).conversion is None


def test_nor_for_weights_that_were_replaced_on_disk(tmp_path, caplog):
    save(checked(tiny_model()), tmp_path)
    assert plan_of(load(tmp_path, dtype="bfloat16")).conversion == CHECKED
    weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    weights["model.layers.1.mlp.up_proj.weight"] += 1e-4
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    assert plan_of(load(tmp_path)).conversion is None and "have changed" in caplog.text


@torch.no_grad()
def test_an_adapter_is_saved_alone_and_finds_the_plan_with_its_base(tmp_path):
    save(checked(tiny_model()), tmp_path / "fast")
    model, tokens = load(tmp_path / "fast"), random_tokens(1, 30)
    model.add_adapter(peft.LoraConfig(**LORA))
    with pytest.raises(ValueError, match="merge"):
        save(model, tmp_path / "refused")
    model.save_pretrained(tmp_path / "adapter")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_near(loaded(tokens).logits, model.eval()(tokens).logits)
    assert plan_of(loaded).conversion is None and not (tmp_path / "refused").exists()


def test_what_load_could_not_rebuild_is_not_saved(tmp_path):
    class Custom(transformers.LlamaForCausalLM):
        pass

    wrapped = apply(tiny_model(), Full())
    peft.get_peft_model(wrapped, peft.LoraConfig(**LORA))
    for model, cause in (
        (wrapped, "merge it first"),
        (apply(Custom(tiny_model().config), Full()), "Custom is not"),
    ):
        with pytest.raises(ValueError, match=cause):
            save(model, tmp_path / "out")


@torch.no_grad()
def test_a_decoder_keeps_its_head(command):
    stock = transformers.Qwen3ForSequenceClassification(tiny_model("qwen3").config).eval()
    stock.save_pretrained("stock")
    assert "is a classifier, which generates no text" in command("generate stock --prompt a")[2]
    assert command("convert stock --out exact --lossless")[0] == 0
    assert type(load("exact")).__name__ == "Qwen3ForSequenceClassification"
    save(apply(stock, Window(8)), "fast")
    assert torch.equal(load("fast")(tokens := random_tokens(1, 30)).logits, stock(tokens).logits)


@pytest.mark.parametrize(
    ("file", "addition", "cause"),
    [
        ("config.json", {"auto_map": {"AutoModelForCausalLM": "mine.Mine"}}, "code of its own"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": [None, "mine.Mine"]}}, "tokenizer code"),
        ("adapter_config.json", {"peft_type": "LORA"}, "has an adapter"),
        ("config.json", {"transformers_weights": "adapter_model.bin"}, "no weights in safetensors"),
    ],
)
def test_what_would_load_as_another_model_is_refused(command, file, addition, cause):
    path = Path("stock", file)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | addition))
    Path("stock/adapter_model.bin").touch()
    status, _, err = command("convert stock --out fast --lossless")
    assert status == 1 and cause in err


def test_convert_copies_every_weight_and_side_file(command):
    weights = safetensors.torch.load(Path("stock/model.safetensors").read_bytes()) | {
        "mtp.weight": torch.ones(3, 3)
    }
    safetensors.torch.save_file(weights, "stock/model.safetensors")
    kept = ["LICENSE", "modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors", "model_card.md"]
    for name in (
        *kept,
        "pytorch_model.bin",
        "onnx/model.onnx",
        ".git/HEAD",
        "data/train.jsonl",
        "rng_state.pth",
        "checkpoint-5/config.json",
    ):
        Path("stock", name).parent.mkdir(exist_ok=True)
        Path("stock", name).write_text(name)
    for out in ("stock/inside", "fast"):
        status, _, err = command(f"convert stock --out {out} --lossless")
        assert status == 0 and "does not need them: checkpoint-5, data, " in err
    assert command("convert fast --out again --lossless")[0] == 0
    copied = [*kept, "model.safetensors", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    found = {x.relative_to("again").as_posix() for x in Path("again").rglob("*") if x.is_file()}
    assert found == {*copied, "config.json", "twinyoke.json", "twinyoke_config.py"}
    assert all(Path("again", name).read_bytes() == Path("stock", name).read_bytes() for name in copied)
    assert Path("again/config.json").read_bytes() == Path("fast/config.json").read_bytes()


def test_a_tokenizer_that_only_the_models_type_names_stays_the_same(command):
    tiny_model("gpt2").save_pretrained("stock")
    Path("stock/tokenizer_config.json").unlink()
    assert command("convert stock --out fast --lossless")[0] == 0
    before, after = map(transformers.AutoTokenizer.from_pretrained, ("stock", "fast"))
    assert (type(after), after.eos_token) == (type(before), before.eos_token)


def test_converting_leaves_no_truncation_in_a_tokenizer(tmp_path):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny_tokenizer().backend_tokenizer, pad_token="<end>"
    )
    model = convert(tiny_encoder(), tokenizer, [text()[i : i + 200] for i in range(0, 4000, 200)], context=32)
    save(model, tmp_path, tokenizer=tokenizer)
    saved = json.loads((tmp_path / "tokenizer.json").read_bytes())
    assert saved["truncation"] is saved["padding"] is None


@pytest.mark.parametrize("family", ["llama", "gpt_neo"])
@pytest.mark.parametrize("on_disk", [("0",), ("1", "wte", "embed_tokens")])
@torch.no_grad()
def test_layers_that_are_offloaded_to_disk(family, on_disk, tmp_path):
    model, tokens = distilled(family), random_tokens(1, 40)
    save(model, tmp_path / "fast")
    parts = [
        name
        for name, x in model.named_modules()
        if name.count(".") == 1 and not isinstance(x, torch.nn.ModuleList)
    ]
    parts += [name for name, _ in model.named_modules() if name.endswith((".0", ".1"))]
    places = {name: "disk" if name.rpartition(".")[2] in on_disk else "cpu" for name in parts}
    places["lm_head"] = "disk" if "wte" in on_disk else "cpu"
    loaded = load(tmp_path / "fast", device_map=places, offload_folder=tmp_path / "offloaded")
    assert any(weight.is_meta for weight in loaded.parameters())
    for use_cache in (True, False):
        assert_near(loaded(tokens, use_cache=use_cache).logits, model(tokens).logits)


def test_attention_that_another_library_has_wrapped_is_refused():
    model = tiny_model("gpt_neo")
    attention = model.transformer.h[1].attn.attention
    attention.forward = lambda *args, forward=attention.forward, **kwargs: forward(*args, **kwargs)
    with pytest.raises(ValueError, match="another library's"):
        apply(model, Full())


def test_a_disk_without_room_is_refused_before_the_work(command, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(100_000))
    monkeypatch.setattr(loading, "load_from", None)
    status, _, err = command("convert stock --out fast")
    assert status == 1 and "its disk has 0.1 MB free" in err


def test_a_disk_that_fills_is_named(command, monkeypatch):
    def fill(*_, **__):
        raise safetensors.SafetensorError(
            "Error while serializing: I/O error: No space left on device (os error 28)"
        )

    with monkeypatch.context() as patched:
        patched.setattr("transformers.modeling_utils.safe_save_file", fill)
        with pytest.raises(OSError, match=r"No space left on device: 'fast'"):
            save(apply(tiny_model(), Full()), "fast")
    monkeypatch.setattr(
        "shutil.copyfile", lambda source, _: Path("/dev/full").write_bytes(source.read_bytes())
    )
    status, _, err = command("convert stock --out fast --lossless")
    assert (status, err.splitlines()[-1]) == (1, "error: fast: No space left on device")
    assert [path.name for path in Path().iterdir()] == ["stock"]


def test_a_link_that_leaves_the_folder_stays_a_link(command):
    Path("private").mkdir()
    Path("private/config.json").write_text("secret")
    Path("stock/notes.txt").symlink_to("../private/config.json")
    Path("stock/1_Pooling").symlink_to("../private")
    Path("stock/model.safetensors").rename("weights")
    Path("stock/model.safetensors").symlink_to("../weights")
    assert command("convert stock --out fast --lossless")[0] == 0
    assert Path("fast/notes.txt").is_symlink() and not Path("fast/model.safetensors").is_symlink()
    assert Path("fast/1_Pooling/config.json").is_symlink()


def test_a_checkpoint_with_spare_and_repeated_matrices_is_still_mapped_and_tied(command):
    model = tiny_model(tie_word_embeddings=True)
    model.save_pretrained("stock")
    weights = {name: x.clone() for name, x in model.state_dict().items()} | {
        "v_head.weight": torch.ones(3, 3)
    }
    safetensors.torch.save_file(weights, "stock/model.safetensors")
    Path("stock/config.json").write_text(
        Path("stock/config.json").read_text().replace("LlamaFor", "LLaMAFor")
    )
    assert command("convert stock --out fast --lossless")[0] == 0
    with record() as recording:
        loaded = load("fast")
    assert not recording.notes and loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_the_mark_survives_saving_the_config_again_and_a_failure(tmp_path, monkeypatch):
    model = apply(tiny_model(), Window(8))
    for part in (model, model.config):
        part.save_pretrained(tmp_path / "fast")
    assert plan_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fast"))
    monkeypatch.setattr("twinyoke.models.saving.write_weights", None)
    with pytest.raises(TypeError):
        model.save_pretrained(tmp_path / "broken")
    with pytest.raises(FileNotFoundError, match=r"no twinyoke\.json"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "broken")


@torch.no_grad()
def test_an_adapter_in_the_folder_is_loaded(tmp_path):
    save(checked(tiny_model()), tmp_path)
    model, tokens = load(tmp_path), random_tokens(1, 30)
    model.add_adapter(peft.LoraConfig(**LORA))
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert_near(loaded(tokens).logits, model.eval()(tokens).logits)
    assert plan_of(loaded).conversion is None


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_weights_that_loading_has_rounded_lose_the_budget_when_saved(stored, tmp_path):
    save(checked(tiny_model().to(stored)), tmp_path / "first")
    save(load(tmp_path / "first", dtype="bfloat16"), tmp_path / "second")
    assert (plan_of(load(tmp_path / "second")).conversion == CHECKED) == (stored == torch.bfloat16)
