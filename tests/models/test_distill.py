import copy
import itertools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from stored_checkpoint import distil
from support import assert_near
from tiny import random_tokens, text, tiny_encoder, tiny_model, tiny_tokenizer

from twinyoke.attention import FeatureMap, Full, Linear, Window
from twinyoke.headplan.plan import ModelPlan, read_plan
from twinyoke.models import apply, convert, fusing, load, loading, save
from twinyoke.models.costs import work_share
from twinyoke.models.distill import checkpoint, imitation, training
from twinyoke.models.evaluate.running import evaluating, final_hidden
from twinyoke.models.evaluate.sample import Sample
from twinyoke.models.integration import install
from twinyoke.models.learned import new_adapters, read_weights, tensors_of
from twinyoke.models.saving import plan_of

LAYERS = ((Window(5, 2, 16), Linear("learned", 16), Window(9), Full()), (Window(9),) * 4)


@pytest.fixture(autouse=True)
def _steps_take_six_seconds(monkeypatch):
    clocks = {name: itertools.count(step=6).__next__ for name in ("monotonic", "process_time")}
    monkeypatch.setattr(training, "time", SimpleNamespace(**clocks))
    monkeypatch.setattr(checkpoint, "SAVE_SECONDS", 0)


def with_learned(model):
    adapters = new_adapters(model, 2)
    for adapter in adapters.values():
        adapter.up.data.normal_(0, 0.1)
    install(model, ModelPlan(LAYERS, learned={"0": FeatureMap(4, 16, 16), **adapters}))
    return model


def diffuse(family="llama", **changes):
    """Its heads spread their weight widely, which a tail can imitate."""
    return tiny_model(family, initializer_range=0.06, **changes)


def distilled(model=None, **options):
    options = {"context": 256, "max_work": 60, "distill": 1} | options
    return convert(model or diffuse(), tiny_tokenizer(), options.pop("text", text()), **options)


@torch.no_grad()
def divergence(model, original):
    tokens = torch.tensor([tiny_tokenizer().encode(text()[-3000:])[:256]])
    ours, theirs = (run(tokens).logits[0].log_softmax(1) for run in (model, original))
    return float(F.kl_div(ours, theirs, reduction="batchmean", log_target=True))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_tails_earn_their_place_and_the_weights_stay(family):
    original, model = diffuse(family), distilled(diffuse(family), distill=2)
    plan = plan_of(model)
    assert plan.conversion.distilled.minutes <= 2 and work_share(model, plan, 256) <= 0.6
    assert any(kind.learned_features for layer in plan.layers for kind in layer)
    assert all(
        torch.equal(weight, model.state_dict()[name]) for name, weight in original.state_dict().items()
    )
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    untrained = distilled(diffuse(family), distill=None)
    assert divergence(model, original) < 0.5 * divergence(untrained, original)


@pytest.mark.parametrize("family", ["gemma2", "gpt_neo", "mistral"])
def test_local_layers_and_16_bits(family):
    model = distilled(diffuse(family).bfloat16(), max_work=None, max_loss=20, max_kl=0.2, distill=0.4, rank=2)
    assert plan_of(model).conversion.checked_loss <= 20 and divergence(model, diffuse(family)) < 0.1


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_whole_model_learns_the_originals_predictions_and_not_the_labels(family):
    original, sample = tiny_model(family), Sample.of_text(random_tokens(1, 300)[0])
    model = with_learned(tiny_model(family))
    learned = [weight for module in plan_of(model).learned.values() for weight in module.parameters()]
    with torch.no_grad():
        hidden, wanted = final_hidden(original, sample), original(sample.tokens[None]).logits[0, :-1]
    ours = model(sample.tokens[None], use_cache=False).logits[0, :-1].log_softmax(1)
    loss = F.kl_div(ours, wanted.softmax(1), reduction="batchmean")
    with evaluating(model):
        for weight in learned:
            weight.requires_grad_()
        assert imitation.match_predictions(model, sample, hidden) == pytest.approx(loss.item(), rel=1e-4)
    for weight, gradient in zip(learned, torch.autograd.grad(loss, learned), strict=True):
        assert_near(weight.grad, gradient, 1e-3)


@pytest.mark.parametrize(("name", "calls"), [("match_heads", 2), ("match_predictions", 2)])
def test_an_interrupted_run_resumes_to_the_same_weights(name, calls, monkeypatch, tmp_path):
    whole, real, count = plan_of(distilled(rank=2)), getattr(imitation, name), itertools.count()

    def interrupted(*arguments):
        if next(count) == calls:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(imitation, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        distilled(model := diffuse(), rank=2, checkpoint=tmp_path / "work")
    assert plan_of(model) is None and model.state_dict().keys() == diffuse().state_dict().keys()
    resumed = plan_of(distilled(rank=2, checkpoint=tmp_path / "work"))
    assert resumed == whole and whole.conversion.distilled.rank == 2
    for key, tensor in tensors_of(resumed.learned).items():
        assert_near(tensor, tensors_of(whole.learned)[key])
    monkeypatch.setattr(imitation, "final_hidden", None)  # A finished run trains no more.
    assert plan_of(distilled(rank=2, checkpoint=tmp_path / "work")) == whole


def test_a_pause_does_not_use_up_the_minutes():
    ticks = itertools.count(step=6)
    training.time.monotonic = lambda: (now := next(ticks)) + 3600 * (now > 12)
    assert plan_of(distilled()).conversion.distilled.steps == 6  # Of 9: the paused one counts as four.


def test_adapters_that_do_harm_are_dropped(monkeypatch):
    monkeypatch.setattr(training, "_ADAPTERS_RATE", 1.0)
    monkeypatch.setattr(training, "_RETUNING_RATE", 1.0)
    monkeypatch.setattr(training, "_HEADS_SHARE", 0.5)
    plan, without = plan_of(distilled(rank=2, distill=2)), plan_of(distilled(distill=1))
    assert plan.conversion.distilled.rank == 0 and plan.learned.keys() == without.learned.keys()
    for key, tensor in tensors_of(plan.learned).items():
        assert_near(tensor, tensors_of(without.learned)[key])


def test_a_loss_that_turns_nan_leaves_the_last_good_checkpoint(monkeypatch, tmp_path):
    real, count, path, good = imitation._errors, itertools.count(), tmp_path / "work", []

    def errors(*arguments):
        error, share = real(*arguments)
        if next(count) == 20:
            good.append(path.read_bytes())
            error = error * torch.nan
        return error, share

    monkeypatch.setattr(imitation, "_errors", errors)
    with pytest.raises(ValueError, match=r"step 3.*not finite.*checkpoint stays at .*work"):
        distilled(checkpoint=path)
    assert [path.read_bytes()] == good and plan_of(distilled(checkpoint=path)).conversion.distilled.steps == 9


def test_a_checkpoint_of_something_else_is_refused_and_kept(tmp_path):
    distilled(distill=0.1, checkpoint=(path := tmp_path / "work"))
    content = path.read_bytes()
    others = {"model": diffuse(seed=1), "context": 300, "text": text()[100:], "rank": 1}
    for name, other in others.items():
        with pytest.raises(ValueError, match=f"another {name}"):
            distilled(checkpoint=path, **{name: other})
    assert path.read_bytes() == content
    for damaged in (content[:-10], content[:-1] + bytes([content[-1] ^ 1]), b"", b"my notes"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="is damaged, or is not a checkpoint"):
            distilled(checkpoint=path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"distill": 0}, "above 0"),
        ({"distill": float("nan")}, "above 0"),
        ({"distill": None, "rank": 4}, "give its minutes"),
        ({"distill": None, "checkpoint": "work"}, "give its minutes"),
        ({"checkpoint": "."}, "is a folder"),
        ({"rank": -1}, "rank must be"),
        ({"max_loss": 1}, "not both"),
        ({"max_work": 0}, "work budget"),
        ({"max_work": 2}, "the least is"),
        ({"text": text()[:1500]}, "too short"),
        ({"model": tiny_encoder()}, "distilling is for language models"),
    ],
)
def test_mistakes_are_named_before_any_training(options, cause, monkeypatch):
    monkeypatch.setattr(imitation, "match_heads", None)
    with pytest.raises(ValueError, match=cause):
        distilled(**options)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neo"])
@torch.no_grad()
def test_learned_weights_are_saved_apart_and_follow_the_plan(family, tmp_path, monkeypatch):
    model, tokens = with_learned(tiny_model(family)), random_tokens(2, 150)
    stock, logits = tiny_model(family)(tokens).logits, model(tokens).logits
    save(model, tmp_path)
    plain, found = load(tmp_path, original=True, output_loading_info=True)
    assert not found["unexpected_keys"]
    assert_near(plain(tokens).logits, stock)
    for variant in (model, load(tmp_path), copy.deepcopy(model)):
        assert torch.equal(variant(tokens).logits, logits)
    assert_near(load(tmp_path, dtype=torch.bfloat16)(tokens).logits, logits, 0.1)
    monkeypatch.setattr(fusing, "_plan", lambda *_: (True, "a test says so"))
    assert_near(model(tokens).logits, logits, 1e-4)
    assert_near(apply(model, Full())(tokens).logits, stock, 1e-4)
    with pytest.raises(ValueError, match="by distilling"):
        apply(model, LAYERS)


@pytest.mark.parametrize("beams", [1, 3])
def test_generating_with_a_cache_equals_without(beams):
    model, tokens = with_learned(tiny_model()), random_tokens(2, 90)
    mask = torch.ones_like(tokens)
    mask[0, :7] = 0
    options = {"attention_mask": mask, "max_new_tokens": 12, "num_beams": beams, "do_sample": False}
    assert torch.equal(model.generate(tokens, **options), model.generate(tokens, use_cache=False, **options))


def test_missing_or_damaged_learned_weights(tmp_path):
    save(with_learned(tiny_model()), tmp_path)
    path, plan = tmp_path / "twinyoke.weights", tmp_path / "twinyoke.json"
    text = plan.read_text()
    plan.write_text(text.replace('"tail": 16', '"tail": 8'))
    with pytest.raises(ValueError, match="it has 16"):
        load(tmp_path)
    plan.write_text(text)
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"twinyoke\.weights is missing"):
        load(tmp_path)


def test_format_2_stays_readable():
    folder = Path(__file__).with_name("format_2")
    plan, _, (digest, *_) = read_plan(folder / "twinyoke.json")
    assert plan.layers == LAYERS and plan.conversion.distilled.rank == 1
    assert plan.grows_after is None
    tensors = tensors_of(read_weights(folder, digest, tiny_model()))
    shapes = {
        "0/weight": (2, 4, 16, 16),
        "0/bias": (2, 4, 1, 16),
        "1.k_proj/down": (1, 64),
        "1.k_proj/up": (32, 1),
    }
    assert {name: x.shape for name, x in tensors.items()} == shapes
    assert all(torch.equal(x.flatten(), torch.arange(x.numel()) % 5 / 8) for x in tensors.values())


def test_the_command_resumes_and_reports_with_the_tails_removed(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "default_device", lambda: "cpu")
    # Linear heads suit this model so well that no tail would be chosen beside them.
    monkeypatch.setattr(training, "Linear", lambda *_: Window(16, 4, 16))
    diffuse().save_pretrained("stock")
    tiny_tokenizer().save_pretrained("stock")
    (tmp_path / "text.txt").write_text(text(), encoding="utf-8")
    command = "convert stock --out fast --text text.txt --context 256 --max-work 60 --distill 1 --rank 2"
    with monkeypatch.context() as patch:
        patch.setattr(imitation, "match_predictions", lambda *_: torch.nan)
        status, _, err = cli(command)
    assert status == 1 and "fast.checkpoint" in err.splitlines()[-1] and not (tmp_path / "fast").exists()
    status, out, err = cli(command)
    assert status == 0 and "Resuming from" in err and not (tmp_path / "fast.checkpoint").exists()
    assert "with a tail (+)" in out and "removed" in out and "adapters of rank 2" in out
    err = cli("convert stock --out same --text text.txt --context 256 --max-work 100 --distill 0.1")[2]
    assert "another budget" in err and (tmp_path / "same.checkpoint").exists()
    shutil.rmtree("stock")
    report = json.loads(cli("evaluate fast --text text.txt --json")[1])
    assert len({report[stage]["perplexity"] for stage in ("before", "after", "without_tails")}) == 3
    assert cli("generate fast --prompt Hello --max-new-tokens 3")[0] == 0


def test_a_checkpoint_of_format_1_resumes(tmp_path, monkeypatch):
    """It holds 2 steps."""
    shutil.copy(Path(__file__).with_name("checkpoint_format_1.safetensors"), path := tmp_path / "work")
    monkeypatch.setattr(imitation, "match_heads", steps := Mock(wraps=imitation.match_heads))
    assert plan_of(distil(path, 0.5)).conversion.distilled.steps == 4 and steps.call_count == 2
