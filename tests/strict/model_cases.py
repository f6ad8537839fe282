"""Converted models on the strict device, against the same models on the CPU."""

import copy
import dataclasses
import json
from pathlib import Path

import pytest
import strict_device
import torch
from modern import modern_model
from support import assert_near
from tiny import CACHE, random_tokens, text, tiny_encoder, tiny_model, tiny_tokenizer
from tiny_tasks import padding_tokenizer, sentences, with_head

from twinyoke.attention import FeatureMap, Full, Linear, Sparse, Window
from twinyoke.headplan.plan import ModelPlan
from twinyoke.models import PrefixCache, apply, convert, load, pipeline, save
from twinyoke.models.evaluate import language as evaluation
from twinyoke.models.evaluate import probes
from twinyoke.models.integration import install
from twinyoke.models.learned import new_adapters
from twinyoke.models.saving import plan_of
from twinyoke.models.search import language

DEVICE = strict_device.register()

WINDOWS = [Window(5, sinks=2), Full(), Sparse(1e-30), Window(9)]
MIXED = [[Window(5, sinks=2), Linear("elu"), Linear(), Linear()], WINDOWS]


def batch(tokens=20, padding=slice(7)):
    mask = torch.ones(2, tokens, dtype=torch.long)
    mask[0, padding] = 0
    return {"input_ids": random_tokens(2, tokens), "attention_mask": mask}


def on_device(inputs):
    return {name: x.to(DEVICE) for name, x in inputs.items()}


def assert_generates_alike(model, on_cpu, inputs, **options):
    options |= {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    # Asking for hidden states keeps the CPU's model from being captured, which would compile kernels.
    expected = on_cpu.generate(**inputs, **options, output_hidden_states=True)
    found = model.generate(**on_device(inputs), **options)
    assert found.sequences.device == DEVICE and torch.equal(found.sequences.cpu(), expected.sequences)
    assert_near(torch.stack(found.logits).cpu(), torch.stack(expected.logits), 1e-4)


def both(make, heads):
    return apply(make().to(DEVICE), heads), apply(make(), heads)


def with_learned(model):
    torch.manual_seed(1)
    adapters = new_adapters(model, 2)
    for adapter in adapters.values():
        adapter.up.data.normal_(0, 0.1)
    layers = ((Window(5, 2, 16), Linear("learned", 16), Window(9), Full()), tuple(MIXED[0]))
    install(model, ModelPlan(layers, learned={"0": FeatureMap(4, 16, 16), **adapters}))
    return model


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gpt_neo"])
def test_generate_with_every_kind_of_head(family):
    assert_generates_alike(*both(lambda: tiny_model(family), MIXED), batch(90))


@pytest.mark.parametrize("padding", [slice(0), slice(7), slice(9, 13)], ids=["none", "left", "a gap"])
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"use_cache": False}], ids=str)
def test_beams_and_padding(options, padding):
    assert_generates_alike(*both(lambda: tiny_model("qwen2"), MIXED), batch(20, padding), **options)


def test_speculative_decoding_takes_tokens_back():
    inputs = {"input_ids": random_tokens(1, 10).repeat(1, 3)}
    assert_generates_alike(*both(tiny_model, WINDOWS), inputs, prompt_lookup_num_tokens=3)


def test_windows_that_grow():
    models = tiny_model().to(DEVICE), tiny_model()
    for model in models:
        install(model, ModelPlan(tuple(map(tuple, MIXED)), grows_after=22))
    assert_generates_alike(*models, batch(20))
    assert_generates_alike(*models, batch(50))


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "qwen3_next", "lfm2", "gemma4"])
def test_mixtures_of_experts_and_hybrids(name):
    assert_generates_alike(*both(lambda: modern_model(name), WINDOWS), batch(), num_beams=2)


@torch.no_grad()
def test_a_batch_that_is_padded_on_the_right_goes_on_and_gives_its_keys():
    inputs, results = batch(24, slice(15, 20)), []
    for model in both(tiny_model, [Full(), Window(9)] * 2):
        tokens, mask = (x.to(model.device) for x in inputs.values())
        cache = model(tokens[:, :20], attention_mask=mask[:, :20], output_hidden_states=True)[CACHE]
        logits = model(
            tokens[:, 20:], attention_mask=mask, output_hidden_states=True, **{CACHE: cache}
        ).logits
        results.append((logits.cpu(), cache.layers[0].keys.cpu()))
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected)


@pytest.mark.parametrize("family", ["bert", "modernbert", "mpnet", "vit"])
def test_encoders(family):
    inputs = {"pixel_values": torch.randn(2, 3, 32, 32)} if family == "vit" else batch(40, slice(30, None))
    heads = Full() if family == "mpnet" else [Window(5), Linear(), Full(), Sparse(1e-30)]
    model, on_cpu = both(lambda: tiny_encoder(family), heads)
    with torch.no_grad():
        found = model(**on_device(inputs)).logits
    assert_near(found.cpu(), on_cpu(**inputs).logits, 1e-4)


def test_training_gives_the_cpu_s_gradients():
    def gradients(model, inputs):
        loss = model(**inputs, labels=inputs["input_ids"], use_cache=False).loss
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))]).cpu()

    inputs, model = batch(), with_learned(tiny_model())
    expected = gradients(model, inputs)
    assert_near(gradients(model.to(DEVICE), on_device(inputs)), expected, 1e-4)


def test_saving_from_the_device_and_loading_onto_it(tmp_path):
    save(with_learned(tiny_model().to(DEVICE)), tmp_path / "out")
    on_cpu, inputs = with_learned(tiny_model()), batch()
    assert_generates_alike(load(tmp_path / "out", device_map="strict"), on_cpu, inputs, num_beams=2)
    assert_generates_alike(load(tmp_path / "out").to(DEVICE), on_cpu, inputs)


def test_a_model_that_was_captured_on_the_cpu_moves_to_the_device_and_back(tmp_path):
    save(apply(tiny_model(), WINDOWS), tmp_path / "out")
    model, tokens = load(tmp_path / "out"), random_tokens(2, 20)
    with torch.no_grad():
        expected = model(tokens).logits
        assert_near(model.to(DEVICE)(tokens.to(DEVICE)).logits.cpu(), expected)
        assert_near(model.cpu()(tokens).logits, expected)


@pytest.fixture
def few_tokens(monkeypatch):
    """Each op on the device is a call into Python, so the search's samples are cut down."""
    for module in (language, pipeline):
        monkeypatch.setattr(module, "SCORING_TOKENS", 1024)
    monkeypatch.setattr(probes, "PROBE_TOKENS", 1536)
    monkeypatch.setattr(evaluation, "DECODE_STEPS", 2)


def with_plan_of(model, on_cpu):
    plan = plan_of(model)
    assert not plan.is_exact
    learned = {name: copy.deepcopy(module).cpu() for name, module in plan.learned.items()}
    install(on_cpu, dataclasses.replace(plan, learned=learned))
    return on_cpu


@pytest.mark.usefixtures("few_tokens")
@pytest.mark.parametrize(
    "options", [{"max_work": 60}, {"max_work": 60, "distill": 0.001, "rank": 2}], ids=str
)
def test_converting_a_language_model_with_it_as_the_default_device(options):
    model, on_cpu = (tiny_model(initializer_range=0.06) for _ in range(2))
    with DEVICE:
        convert(model.to(DEVICE), tiny_tokenizer(), text()[:8000], context=128, **options)
    assert_generates_alike(model, with_plan_of(model, on_cpu), batch(90))


@pytest.mark.parametrize("default", ["cpu", "strict"])
@pytest.mark.parametrize(
    ("head", "labels"),
    [
        ("", 2),
        ("ForSequenceClassification", 1),
        ("ForSequenceClassification", 3),
        ("ForTokenClassification", 3),
        ("ForMaskedLM", 2),
    ],
)
def test_converting_an_encoder(head, labels, default):
    model, on_cpu, inputs = (
        with_head(head, num_labels=labels),
        with_head(head, num_labels=labels),
        batch(60, slice(50, None)),
    )
    budget = {"max_loss": 50} if "Classification" in head else {}
    with torch.device(default):
        convert(model.to(DEVICE), padding_tokenizer(), sentences(20), context=64, **budget)
    assert_near(model(**on_device(inputs))[0].cpu(), with_plan_of(model, on_cpu)(**inputs)[0], 1e-4)


def test_generating_with_it_as_the_default_device():
    (model, on_cpu), inputs = both(tiny_model, MIXED), batch(90)
    expected = on_cpu.generate(**inputs, max_new_tokens=4)
    with DEVICE:
        assert torch.equal(model.generate(**on_device(inputs), max_new_tokens=4).cpu(), expected)


@pytest.mark.parametrize("default", ["cpu", "strict"])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_prefix_cache_resumes(beams, default):
    (model, on_cpu), tokens = both(tiny_model, MIXED), random_tokens(1, 40)
    options = {"max_new_tokens": 4, "num_beams": beams}
    with torch.device(default):
        cache = PrefixCache(model)
        cache.generate(tokens[:, :30].to(DEVICE), **options)
        found = cache.generate(tokens.to(DEVICE), **options)
    assert cache.cached_tokens >= 29
    assert torch.equal(found.cpu(), on_cpu.generate(tokens, **options, output_hidden_states=True))


def test_the_generate_command(cli):
    save(apply(tiny_model(), MIXED), "model", tokenizer=tiny_tokenizer())
    results = [
        cli(f"generate model --prompt Python --max-new-tokens 4 --json --device {x}")
        for x in ("strict", "cpu")
    ]
    assert [status for status, *_ in results] == [0, 0], results
    found, expected = (json.loads(out) for _, out, _ in results)
    assert found["device"] == "strict:0" and found["text"] == expected["text"]


@pytest.mark.usefixtures("few_tokens")
def test_the_convert_command(cli):
    tiny_model(initializer_range=0.06).save_pretrained("stock")
    tiny_tokenizer().save_pretrained("stock")
    Path("text.txt").write_text(text()[:8000], encoding="utf-8")
    status, out, err = cli(
        "convert stock --out fast --text text.txt --context 128 --max-kl 0.1 --device strict --json"
    )
    assert status == 0, err
    report = json.loads(out)
    assert report["device"] == "strict:0" and report["within_budget"] and not plan_of(load("fast")).is_exact
