"""The search's choice of number formats."""

import dataclasses
from collections import Counter

import pytest
import torch
from captured import all_captured, needs_int8
from tiny import random_tokens, text, tiny_model, tiny_tokenizer

from twinyoke.attention import Full
from twinyoke.models import apply, convert, load, save
from twinyoke.models.engine.capture import graph_of
from twinyoke.models.evaluate.metrics import compare, summarise
from twinyoke.models.evaluate.running import evaluating
from twinyoke.models.evaluate.sample import Sample
from twinyoke.models.evaluate.variant import Variant
from twinyoke.models.saving import plan_of
from twinyoke.models.search import sensitivity
from twinyoke.models.search.rounding import Rounding, calibrate

pytestmark = needs_int8


def converted(model=None, **options):
    return convert(model or tiny_model(), tiny_tokenizer(), text(), **{"context": 256} | options)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_estimates_are_near_the_measured_kl(family):
    model, samples = apply(tiny_model(family), Full()), [Sample.of_text(x) for x in random_tokens(4, 256)]
    graph, exact = graph_of(model), plan_of(model)
    with evaluating(model):
        smoothing = calibrate(model, graph, samples)
        rounding = Rounding(model, graph, smoothing)
        for sample in samples:
            with rounding.summing(1 / len(samples) / sensitivity.gradient_scale(sample)):
                sensitivity.sensitivity(model, sample, [Full()], lambda _: None, rounding.add_attention)
    _, weights, inputs = rounding.products.sum(0)
    originals = [Variant(model, exact).predictions(sample) for sample in samples]
    cases = ("w8a16", graph.products, weights), ("w8a8", graph.products, weights + inputs)
    for number_format, nodes, estimate in (*cases, ("int8", graph.attentions, rounding.attentions.sum())):
        formats = {node.name: number_format for node in nodes}
        variant = Variant(model, dataclasses.replace(exact, formats=formats, smoothing=smoothing))
        scores = [
            compare(x, original, [variant.predictions(x)])[0]
            for x, original in zip(samples, originals, strict=True)
        ]
        assert 0.5 < summarise(samples, scores).text.kl.value / estimate < 2


def test_a_larger_budget_buys_fewer_bits_and_each_holds_after_saving(tmp_path):
    tokens, counts = torch.tensor([tiny_tokenizer().encode(text()[-3000:])[:256]]), []
    with torch.no_grad():
        wanted = tiny_model()(tokens).logits[0].log_softmax(1)
    for max_kl in (2e-4, 0.01):
        model = converted(max_kl=max_kl)
        save(model, tmp_path / str(max_kl))
        loaded = load(tmp_path / str(max_kl))
        with all_captured():
            logits = loaded(tokens).logits
            assert torch.equal(logits, model(tokens).logits)
        assert 0 < (wanted.exp() * (wanted - logits[0].log_softmax(1))).sum(1).mean() <= max_kl
        assert plan_of(loaded) == plan_of(model)
        counts.append(Counter(plan_of(loaded).formats.values())["w8a8"])
    assert counts[0] < counts[1]


def test_a_layer_that_int8_would_ruin_stays_wider():
    """Its two halves cancel, so its rounding errors are far larger than its result."""
    model, name = tiny_model(), "model.layers.1.mlp.down_proj"
    mlp = model.model.layers[1].mlp
    for projection in (mlp.gate_proj, mlp.up_proj):
        projection.weight.data[48:] = projection.weight.data[:48]
    noise = 30 * torch.randn(64, 48)
    mlp.down_proj.weight.data += torch.cat([noise, -noise], 1)
    formats = plan_of(converted(model)).formats
    assert name not in formats and len(formats) > 5


@pytest.mark.parametrize(("width", "max_kl", "are_tried"), [(2000, 0.01, False), (16, 0.5, True)])
def test_windows_are_scored_only_where_they_can_pay(width, max_kl, are_tried, monkeypatch):
    offered, real = [], sensitivity.by_option
    monkeypatch.setattr(sensitivity, "by_option", lambda *x: offered.append(len(x[2])) or real(*x))
    assert plan_of(converted(tiny_model(intermediate_size=width), max_kl=max_kl)).formats
    assert (max(offered) > 1) == are_tried


@pytest.mark.parametrize("options", [{"lossless": True}, {"max_work": 60}, {"max_kl": 0}])
def test_numbers_stay_exact_without_a_budget_for_them(options):
    assert not plan_of(converted(**options)).formats


def test_a_model_that_cannot_be_captured_is_given_no_formats():
    assert not plan_of(converted(tiny_model().double())).formats
