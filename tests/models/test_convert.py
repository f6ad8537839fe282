import copy
import dataclasses
import math

import numpy as np
import pytest
import torch
from support import assert_near
from tiny import chat_tokenizer, random_tokens, text, tiny_encoder, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from twinyoke.attention import Full, Window
from twinyoke.models import apply, convert, pipeline
from twinyoke.models.budget import Budget
from twinyoke.models.costs import work_share
from twinyoke.models.evaluate import probes, tasks
from twinyoke.models.evaluate.metrics import Mean, ProbeQuality, Quality, TextQuality
from twinyoke.models.saving import plan_of
from twinyoke.models.search import int8, language, sensitivity, trials
from twinyoke.models.tasks.measures import Measure


@pytest.fixture(autouse=True)
def _windows_are_offered(monkeypatch):
    """Contexts here are too short for them to pay. test_formats.py tests that rule."""
    monkeypatch.setattr(int8, "_LEAST_SAVING", 0)
    monkeypatch.setattr(trials, "CLOSE_ENOUGH", 0)


def diffuse():
    """Its heads lose little to a window, so a budget of 0.01 buys some and not all."""
    return tiny_model(initializer_range=0.06)


def converted(model=None, **options):
    options = {"tokenizer": tiny_tokenizer(), "text": text(), "context": 256} | options
    return convert(model or diffuse(), **options)


def share(model):
    return work_share(model, plan_of(model), plan_of(model).conversion.context)


@torch.no_grad()
def divergences(model, original, tokens):
    """At each token."""
    p, q = (side(torch.tensor([tokens])).logits[0].log_softmax(1) for side in (original, model))
    return (p.exp() * (p - q)).sum(1)


def test_a_larger_budget_buys_a_cheaper_plan_and_each_holds_on_other_text_at_any_length():
    tokens, shares = tiny_tokenizer().encode(text()[-3000:]), []
    for max_kl in (None, 0.1):
        model, bound = converted(max_kl=max_kl), max_kl or 0.01
        conversion, found = plan_of(model).conversion, divergences(model, diffuse(), tokens[:512])
        assert 0 < conversion.checked_kl <= conversion.max_kl == bound
        assert found[128:256].mean() <= bound and found[256:].mean() <= bound
        shares.append(share(model))
    assert 1 > shares[0] > shares[1]


def quality(text_kl, loss, probe_kl, error=0.0):
    kinds = {"easy": ProbeQuality(Mean(0, 0), 1, 0, 9), "hard": ProbeQuality(Mean(probe_kl, error), 1, 0, 9)}
    return Quality(TextQuality(Mean(text_kl, 0), 1, 1, Mean(math.log1p(loss / 100), 0)), kinds)


@pytest.mark.parametrize(
    ("budget", "measured", "is_within"),
    [
        (Budget(0.01), quality(0.009, 50, 0.009), True),
        (Budget(0.01), quality(0.011, 0, 0), False),
        (Budget(0.01), quality(0, 0, 0.011), False),
        (Budget(0.01, 5), quality(0.5, 4.9, 0.009), True),
        (Budget(0.01, 5), quality(0, 5.1, 0), False),
        (Budget(0.01, 5), quality(0, 0, 0.011), False),
        (Budget(0.01, 0), quality(0, -1, 0), True),
        (Budget(max_work=30), quality(9, 99, 9), True),
    ],
)
def test_what_each_budget_bounds(budget, measured, is_within):
    assert (budget.spent(measured) <= 1) == is_within


def test_a_trial_needs_a_margin():
    measured = quality(0, 0, 0.008, error=0.002)
    assert Budget(0.01).spent(measured) < 1 < Budget(0.01).spent(measured, with_margin=True)
    assert Budget(0.01).outcome(measured, with_margin=True).endswith("0.0080 (hard): too close to the budget")


def test_probes_hold_to_the_kl_budget_whatever_the_loss_budget():
    loose, looser = converted(max_loss=1000), converted(max_loss=1000, max_kl=9)
    assert plan_of(loose).conversion.checked_kl <= 0.01 and share(loose) > share(looser)


def test_a_plan_that_misses_its_budget_on_unseen_data_gives_way_to_a_safer_one(monkeypatch):
    measured, real = [], pipeline.language.measure

    def measure(model, variants, samples, *others):
        measured.append([sample.tokens.tolist() for sample in samples])
        return real(model, variants, samples, *others)

    monkeypatch.setattr(language, "search", lambda frontier, *_: len(frontier.moves))
    monkeypatch.setattr(pipeline.language, "measure", measure)
    model = converted()
    assert plan_of(model).conversion.checked_kl <= 0.01 and share(model) < 1
    assert len(measured) > 1 and not any(tokens in measured[1] for tokens in measured[0])


def test_a_classifier_that_misses_its_budget_on_unseen_data_ends_exact(monkeypatch):
    real = tasks.measure

    def measure(model, variants, *arguments):
        figures = real(model, variants, *arguments)
        if any(kind != Full() for layer in variants["after"].layers for kind in layer):
            figures["after"] = dataclasses.replace(
                figures["after"], measures=[Measure("predictions", 1, 1, 1)]
            )
        return figures

    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.pad_token = tokenizer.eos_token
    examples = [text()[300 * number :][:300] for number in range(40)]
    assert share(convert(tiny_encoder(), tokenizer, examples, max_loss=60)) < 1
    monkeypatch.setattr(tasks, "measure", measure)
    assert share(convert(tiny_encoder(), tokenizer, examples, max_loss=60)) == 1


def test_the_users_questions_bind_the_plan(monkeypatch):
    """Here nothing else does: the text has a loose bound, and the other probes are ignored."""
    real = Budget.spent

    def spent(budget, measured, **margin):
        kept = {name: probe for name, probe in measured.probes.items() if name == "your questions"}
        return real(budget, dataclasses.replace(measured, probes=kept), **margin)

    monkeypatch.setattr(Budget, "spent", spent)
    questions = [{"context": text()[i * 400 :][:400], "question": "Why?", "answer": "So"} for i in range(5)]
    assert share(converted(max_loss=1000, questions=questions)) > share(converted(max_loss=1000))


def test_texts_and_chats_in_a_list():
    chats = [[{"role": "user", "content": text()[i * 500 :][:500]}] for i in range(3)]
    assert share(converted(tokenizer=chat_tokenizer(), text=[*chats, text()[:500]], max_kl=1)) < 1


@pytest.mark.parametrize("make", [tiny_model, lambda: tiny_encoder().bert])
@torch.no_grad()
def test_lossless_needs_nothing_and_changes_no_output(make):
    model, tokens = make(), random_tokens(1, 200)
    before = model(tokens)[0]
    assert convert(model, lossless=True) is model
    assert {kind for layer in plan_of(model).layers for kind in layer} == {Full()}
    assert_near(model(tokens)[0], before, 1e-4)


def test_a_model_that_fails_every_probe_is_told_so(caplog):
    converted()
    assert "gets no answer right in any probe" in caplog.text and "pass keys" in caplog.text


def test_refining_spares_a_head_that_others_depend_on_and_keeps_the_work_budget(monkeypatch):
    def first_layer():
        model = converted(tiny_model(), max_work=60)
        assert 0.5 < share(model) <= 0.6
        return plan_of(model).layers[0]

    head, real = next(i for i, kind in enumerate(first_layer()) if kind != Full()), sensitivity.slopes

    def slopes(*arguments):
        found = real(*arguments)
        found[0, head, 1:] += 100
        return found

    monkeypatch.setattr(sensitivity, "slopes", slopes)
    assert first_layer()[head] == Full()


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neo"])
def test_convert_changes_the_plan_and_nothing_else(family):
    model = tiny_model(family).train()
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    with torch.no_grad():
        assert converted(model, max_loss=50, max_kl=2) is model
    assert plan_of(model).conversion.checked_loss <= 50 and share(model) < 0.9
    assert model.training and all(
        weight.requires_grad and weight.grad is None for weight in model.parameters()
    )
    assert all(torch.equal(weight, weights[name]) for name, weight in model.state_dict().items())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"text": "Too short."}, r"too short: it has \d+ tokens, and a context of 256 needs at least 512"),
        ({"text": []}, "too short: it has 0 tokens"),
        ({"text": ["Fine.", [{"role": "user"}]]}, r'text\[1\], message 1: "content" is missing'),
        ({"questions": [{"context": "a", "question": "b"}]}, r'questions\[0\]: "answer" is missing'),
        ({"context": 513}, "past this model's limit of 512"),
        ({"context": 20}, "too short for the probe"),
        ({"context": 0}, "at least 2"),
        ({"max_loss": -1}, "0 or more"),
        ({"max_loss": math.nan}, "0 or more"),
        ({"max_kl": math.inf}, "0 or more nats"),
        ({"max_kl": 0.1, "max_work": 50}, "not both"),
        ({"lossless": True, "max_work": 50}, "takes no max_work"),
    ],
)
def test_bad_arguments(change, cause):
    with pytest.raises(ValueError, match=cause):
        converted(**change)


def test_an_interrupted_conversion_leaves_the_model_as_it_was(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(language, "search", interrupt)
    model = apply(tiny_model(), Window(3))
    plan = plan_of(model)
    with pytest.raises(KeyboardInterrupt):
        converted(model)
    assert plan_of(model) == plan


def test_models_that_cannot_be_converted():
    with torch.inference_mode():
        frozen = tiny_model()
    damaged = tiny_model()
    damaged.model.norm.weight.data[0] = math.nan
    cases = (
        (frozen, "inference_mode"),
        (tiny_model(vocab_size=99), "another model's"),
        (damaged, "not finite"),
    )
    for model, cause in cases:
        with pytest.raises(ValueError, match=cause):
            converted(model, context=np.int64(256))


def test_a_pretrained_model_still_copies_from_far_back_in_unseen_text(data, monkeypatch):
    monkeypatch.setattr(language, "SCORING_TOKENS", 2048)
    monkeypatch.setattr(pipeline, "SCORING_TOKENS", 1024)
    monkeypatch.setattr(probes, "PROBE_TOKENS", 2560)
    name = "HuggingFaceTB/SmolLM2-135M"
    original, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        AutoTokenizer.from_pretrained(name),
    )
    model = convert(
        copy.deepcopy(original), tokenizer, (data / "wikitext/wiki.valid.raw").read_text(), context=512
    )
    # Sparse heads compute every score, so the share of scores would not show them.
    assert plan_of(model).formats and not all(kind.is_exact for x in plan_of(model).layers for kind in x)
    unseen = tokenizer.encode((data / "wikitext/wiki.test.raw").read_text()[:9000])
    for length in (512, 1024):
        found = divergences(model, original, unseen[: length - 100] + unseen[20:120])
        assert found[length // 2 : -100].mean() <= 0.01 and found[-100:].mean() <= 0.01


def test_samples_that_pass_under_a_plan_are_not_run_under_a_safer_one(monkeypatch):
    measure, runs = language.LanguageSearch._measure, []

    def first_sample_fails_once(search, plan, indices, version):
        scores = {index: 0 * table for index, table in measure(search, plan, indices, version).items()}
        scores[0] += 0 if runs else 0.2
        runs.append([{answer.probe for answer in search._check[index].answers} for index in indices])
        return scores

    monkeypatch.setattr(language.LanguageSearch, "_measure", first_sample_fails_once)
    converted()
    first, second = runs[:2]
    assert second == [kinds for kinds in first if kinds == first[0]] != first


@pytest.mark.parametrize(
    ("budget", "refines"),
    [({"max_loss": 30, "max_kl": 100}, True), ({"max_loss": 1e6, "max_kl": 0.01}, False)],
)
def test_a_quality_budget_is_refined_if_the_text_decides_it(budget, refines, monkeypatch):
    calls, real = [], sensitivity.slopes
    monkeypatch.setattr(sensitivity, "slopes", lambda *arguments: calls.append(1) or real(*arguments))
    converted(tiny_model(), **budget)
    assert bool(calls) == refines
