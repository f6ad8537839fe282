import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_near
from tiny import random_tokens, text, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from twinyoke.attention import Full, Window
from twinyoke.attention.reference import attend_reference
from twinyoke.models import apply, conversion, convert, sensitivity
from twinyoke.models.chain import Trial, search
from twinyoke.models.costs import work_share
from twinyoke.models.families import layers_of
from twinyoke.models.frontier import Frontier, frontier
from twinyoke.models.integration import confine, plan_of
from twinyoke.models.quality import evaluating, final_hidden, measure
from twinyoke.models.report import before_and_after
from twinyoke.models.stretches import Stretch, cut, with_pass_keys


def plain_stretch(count):
    return Stretch(random_tokens(1, count)[0], torch.arange(count) > 0)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_perplexity_is_the_models_own(family):
    model, stretch = tiny_model(family), plain_stretch(300)
    loss = model(stretch.tokens[None], labels=stretch.tokens[None]).loss.item()
    assert measure(model, stretch).perplexity == pytest.approx(math.exp(loss), rel=1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neo", "gemma2"])
def test_harm_block_by_block_equals_one_plain_backward_pass(family):
    model, stretch, option = apply(tiny_model(family), Full()), plain_stretch(60), Window(6, 2)
    with evaluating(model):
        harm = sensitivity.harm(model, stretch, [Full(), option], lambda: None)

    outputs, changes = [], []
    for layer in layers_of(model):

        def attend(q, k, v, heads, causal, scale, mask, softcap, _, local=layer.local_window):
            stock, other = (
                attend_reference(q, k, v, h, scale=scale, softcap=softcap)
                for h in (heads, confine(option, local))
            )
            outputs.append(stock)
            changes.append(other - stock)
            return stock.float()

        layer.attention.twinyoke.attend = attend
    loss = model(stretch.tokens[None], labels=stretch.tokens[None], use_cache=False).loss * 59
    terms = (torch.stack(torch.autograd.grad(loss, outputs)) * torch.stack(changes)).sum(4)
    assert not harm[..., 0].any()
    assert_near(harm[..., 1], terms.square().sum((1, 3)) / 2 / 59, 1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt_neo"])
def test_a_slope_is_the_derivative_of_the_distance_from_the_original(family):
    model, option = apply(tiny_model(family).double(), Full()), Window(6, 2)
    stretch = Stretch(random_tokens(1, 60)[0], torch.arange(60) > 0, (slice(50, 53),))
    with evaluating(model):
        original, wanted = final_hidden(model, stretch), model(stretch.tokens[None]).logits[0, :-1]
        apply(model, [Window(9), Full(), option, Window(3)])
        slopes = sensitivity.slopes(model, stretch, original, [Full(), option], lambda: None)

    amounts = torch.zeros(*slopes.shape[:2], 1, 1, dtype=torch.float64, requires_grad=True)
    for layer, amount in zip(layers_of(model), amounts, strict=True):

        def attend(q, k, v, heads, causal, scale, *_, local=layer.local_window, amount=amount):
            kinds = (heads, confine(option, local), confine(Full(), local))
            own, other, full = (attend_reference(q, k, v, kind, scale=scale) for kind in kinds)
            return own + amount * (other - full)

        layer.attention.twinyoke.attend = attend
    logits = model(stretch.tokens[None], use_cache=False).logits[0, :-1]
    odds = [sensitivity.log_odds(own[49:52], stretch.tokens[50:53, None]) for own in (logits, wanted)]
    divergence = (wanted.softmax(1) * (wanted.log_softmax(1) - logits.log_softmax(1))).sum()
    (expected,) = torch.autograd.grad(divergence + (odds[0] - odds[1]).square().sum() / 2, amounts)
    assert_near(slopes[..., 1], expected[..., 0, 0] / 59, 1e-3)


def test_a_head_alone_has_no_interplay_with_its_own_choice():
    harms = torch.tensor([[[0.0, 3, 1]]])
    found = sensitivity.interplay(harms, torch.tensor([[[0.0, 6, 0]]]), torch.tensor([[1]]))
    assert found[0, 0, :2].tolist() == pytest.approx([0, 0], abs=1e-5)


def test_refining_spares_a_head_that_others_depend_on_and_keeps_the_work_budget(monkeypatch):
    def first_layer():
        model = convert(tiny_model(), tiny_tokenizer(), text(), context=256, max_work=60)
        assert 0.5 < work_share(model, plan_of(model), 256) <= 0.6
        return plan_of(model).layers[0]

    head = next(number for number, kind in enumerate(first_layer()) if kind != Full())

    def slopes(*arguments):
        found = sensitivity.slopes(*arguments)
        found[0, head, 1:] += 100
        return found

    monkeypatch.setattr(conversion, "slopes", slopes)
    assert first_layer()[head] == Full()


@settings(max_examples=30)
@given(st.integers(0, 10_000))
def test_no_plan_beats_one_on_the_frontier(seed):
    costs = np.tile([10.0, 1, 3, 6], (4, 1))
    harms = np.random.default_rng(seed).exponential(size=(4, 4)) * [0, 9, 3, 1]
    chain, heads = frontier(costs, harms), range(4)
    every = [
        (costs[heads, plan].sum(), harms[heads, plan].sum()) for plan in itertools.product(heads, repeat=4)
    ]
    assert chain.choices(len(chain.moves)) == [1] * 4
    for number, (cost, harm) in enumerate(zip(chain.cost * 40, chain.harm, strict=True)):
        assert harms[heads, chain.choices(number)].sum() == pytest.approx(harm)
        assert not any(c <= cost + 1e-9 and h < harm - 1e-9 for c, h in every)


@pytest.mark.parametrize("truth", [0.1, 0.7, 1, 5, 40])
@pytest.mark.parametrize("keys_last_until", [1.0, 0.01])
def test_the_search_ends_near_the_best_plan_that_passes(truth, keys_last_until):
    """The real loss is `truth` times the estimate."""
    harm = np.r_[0, np.geomspace(1e-4, 1, 199)]
    chain = Frontier([], 0, np.linspace(1, 0.1, 200), harm)
    number, trial = search(chain, 0.05, lambda n: Trial(truth * harm[n], 0, harm[n] <= keys_last_until))
    limit = min(0.05 / truth, keys_last_until)
    assert limit / 2.5 <= harm[number] <= limit
    assert trial.rise == truth * harm[number]


def test_the_search_falls_back_on_the_original():
    chain = Frontier([], 0, np.linspace(1, 0.1, 50), np.linspace(0, 1, 50))
    assert search(chain, 0.05, lambda n: Trial(0.04, 0.02, True)) == (0, Trial(0, 0, True))


def test_sets_of_stretches_share_no_text():
    class Numbers:
        bos_token_id = 0

        def encode(self, text, add_special_tokens=True, **options):
            return [0] * add_special_tokens + [int(word) if word.isdigit() else 1 for word in text.split()]

    for words, sizes in [(350, [1, 1, 1]), (500, [2, 2, 1]), (100_000, [2, 3, 1])]:
        sets = cut(Numbers(), " ".join(map(str, range(10**6, 10**6 + words))), 100, [2, 3, 1])
        stretches = [stretch.tokens for own in sets for stretch in own]
        assert [len(own) for own in sets] == sizes
        assert all(len(tokens) == 100 and tokens[0] == 0 for tokens in stretches)
        assert len(torch.cat(stretches).unique()) == 99 * len(stretches) + 1


def test_pass_keys_stand_once_in_the_text_and_once_as_an_answer():
    tokenizer = tiny_tokenizer()
    stretch = with_pass_keys(tokenizer, cut(tokenizer, text(), 2000, [1])[0][0], seed=0)
    assert len(stretch.tokens) == 2000 and len(stretch.answers) == 8
    for answer in stretch.answers:
        key = tokenizer.decode(stretch.tokens[answer])
        assert len(key) == 5 and key.isdigit() and not stretch.is_text[answer].any()
        assert tokenizer.decode(stretch.tokens[: answer.start]).count(key) == 1


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neo"])
def test_convert_changes_the_plan_and_nothing_else(family):
    model = tiny_model(family).train()
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    with torch.no_grad():
        assert convert(model, tiny_tokenizer(), text(), context=256, max_loss=50) is model
    plan = plan_of(model)
    assert plan.conversion.checked_loss <= 50 and work_share(model, plan, 256) < 0.9
    assert model.training and all(
        weight.requires_grad and weight.grad is None for weight in model.parameters()
    )
    assert all(torch.equal(weight, weights[name]) for name, weight in model.state_dict().items())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"text": "Too short."}, r"too short: it has \d+ tokens, and a context of 256 needs at least 512"),
        ({"context": 513}, "past this model's limit of 512"),
        ({"context": 20}, "too short for the pass-key test"),
        ({"context": 0}, "at least 2"),
        ({"max_loss": -1}, "0 or more"),
        ({"max_loss": math.nan}, "0 or more"),
    ],
)
def test_bad_arguments(change, cause):
    with pytest.raises(ValueError, match=cause):
        convert(tiny_model(), tiny_tokenizer(), **{"text": text(), "context": 256} | change)


def test_an_interrupted_conversion_leaves_the_model_as_it_was(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(conversion, "search", interrupt)
    model = apply(tiny_model(), Window(3))
    plan = plan_of(model)
    with pytest.raises(KeyboardInterrupt):
        convert(model, tiny_tokenizer(), text(), context=256)
    assert plan_of(model) == plan


def test_a_pretrained_model_keeps_its_quality_on_unseen_text(data):
    name = "HuggingFaceTB/SmolLM2-135M"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        AutoTokenizer.from_pretrained(name),
    )
    convert(
        model, tokenizer, (data / "wikitext/wiki.valid.raw").read_text()[:30_000], context=512, max_loss=5
    )
    (unseen,) = cut(tokenizer, (data / "wikitext/wiki.test.raw").read_text(), 512, [6])
    before, after = before_and_after(model, tokenizer, unseen, lambda *_: None)
    assert after.perplexity <= 1.06 * before.perplexity
    assert after.keys_found >= before.keys_found - 1 > before.keys_asked / 2
    assert work_share(model, plan_of(model), 512) < 0.6


def test_models_that_cannot_be_converted():
    with torch.inference_mode():
        frozen = tiny_model()
    for model, cause in ((frozen, "inference_mode"), (tiny_model(vocab_size=99), "another model's")):
        with pytest.raises(ValueError, match=cause):
            convert(model, tiny_tokenizer(), text(), context=np.int64(256))
