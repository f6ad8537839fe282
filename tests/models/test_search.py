"""Sensitivity, the knapsack and the choice of trials."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_near
from tiny import random_tokens, tiny_model

from twinyoke.attention import Full, Window
from twinyoke.attention.reference import attend_reference
from twinyoke.headplan.growth import confine
from twinyoke.models import apply
from twinyoke.models.evaluate.running import evaluating, final_hidden
from twinyoke.models.evaluate.sample import Answer, Sample
from twinyoke.models.families import layers_of
from twinyoke.models.search import sensitivity
from twinyoke.models.search.candidates import Candidates, Choices, exact_plan, head_choices
from twinyoke.models.search.frontier import Frontier, frontier
from twinyoke.models.search.trials import search, step_back


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neo", "gemma2"])
def test_block_by_block_equals_one_plain_backward_pass(family):
    model, tokens, option = apply(tiny_model(family), Full()), random_tokens(1, 60), Window(6, 2)

    def loss():
        return model(tokens, labels=tokens, use_cache=False).loss, None

    def total(g, d):
        return (g * d).sum(3).square().sum((0, 2))

    with evaluating(model):
        found = sensitivity.by_option(loss, model, [Full(), option], lambda _: None, total)

    outputs, changes = [], []
    for layer in layers_of(model):

        def attend(q, k, v, heads, causal, scale, mask, softcap, *_, local=layer.local_window):
            stock, other = (
                attend_reference(q, k, v, kinds, scale=scale, softcap=softcap)
                for kinds in (heads, confine(option, local))
            )
            outputs.append(stock)
            changes.append(other - stock)
            return stock.float()

        layer.attention.twinyoke.attend = attend
    gradients = torch.autograd.grad(loss()[0], outputs)
    assert not found[..., 0].any()
    assert_near(found[..., 1], torch.stack(list(map(total, gradients, changes))), 1e-4)


@pytest.mark.parametrize("has_answers", [False, True])
def test_sensitivity_predicts_the_kl_of_one_heads_window(has_answers):
    model, tokens, option = (
        apply(tiny_model(initializer_range=0.1), Full()),
        random_tokens(1, 400),
        Window(100),
    )
    sample = Sample.of_text(tokens[0])
    if has_answers:
        sample = Sample(tokens[0], torch.zeros(400, dtype=torch.bool), (Answer("a", slice(200, 400)),))
    with evaluating(model):
        estimates = sensitivity.sensitivity(model, sample, [Full(), option], lambda _: None)[..., 1]
        p = model(tokens).logits[0, 199:-1].log_softmax(1)
        for layer, head in itertools.product(range(2), range(4)):
            apply(
                model, [[option if (i, j) == (layer, head) else Full() for j in range(4)] for i in range(2)]
            )
            kl = (p.exp() * (p - model(tokens).logits[0, 199:-1].log_softmax(1))).sum(1).mean()
            assert 1 / 1.5 < estimates[layer, head] / kl < 1.5


def test_a_sure_answer_counts_as_an_even_chance():
    logits = torch.tensor([[9.0, 0.0, 0.0], [0.1, 0.0, 0.0]])
    unsure = sensitivity._made_unsure(logits, logits).softmax(1)
    assert_near(unsure, torch.stack([torch.tensor([0.5, 0.25, 0.25]), logits[1].softmax(0)]))


@pytest.mark.parametrize("family", ["llama", "gpt_neo"])
def test_a_slope_is_the_derivative_of_the_distance_from_the_original(family):
    model, option = apply(tiny_model(family).double(), Full()), Window(6, 2)
    sample = Sample.of_text(random_tokens(1, 60)[0])
    with evaluating(model):
        original, wanted = final_hidden(model, sample), model(sample.tokens[None]).logits[0, 29:-1]
        apply(model, [Window(9), Full(), option, Window(3)])
        slopes = sensitivity.slopes(model, sample, original, [Full(), option], lambda _: None)

    amounts = torch.zeros(*slopes.shape[:2], 1, 1, dtype=torch.float64, requires_grad=True)
    for layer, amount in zip(layers_of(model), amounts, strict=True):

        def attend(q, k, v, heads, causal, scale, *_, local=layer.local_window, amount=amount):
            kinds = (heads, confine(option, local), confine(Full(), local))
            present, other, full = (attend_reference(q, k, v, kind, scale=scale) for kind in kinds)
            return present + amount * (other - full)

        layer.attention.twinyoke.attend = attend
    logits = model(sample.tokens[None], use_cache=False).logits[0, 29:-1]
    divergence = (wanted.softmax(1) * (wanted.log_softmax(1) - logits.log_softmax(1))).sum(1).mean()
    assert_near(slopes[..., 1], torch.autograd.grad(divergence, amounts)[0][..., 0, 0], 1e-3)


def test_a_head_alone_has_no_interplay_with_its_present_choice():
    alone = torch.tensor([[[0.0, 3, 1]]])
    found = sensitivity.interplay(alone, torch.tensor([[[0.0, 6, 0]]]), torch.tensor([[1]]))
    assert found[0, 0, :2].tolist() == pytest.approx([0, 0], abs=1e-5)


@settings(max_examples=30)
@given(st.integers(0, 10_000))
def test_no_plan_beats_one_on_the_frontier(seed):
    costs = np.tile([10.0, 1, 3, 6], (4, 1))
    losses = np.random.default_rng(seed).exponential(size=(4, 4)) * [0, 9, 3, 1]
    chain, heads = frontier(costs, losses), range(4)
    plans = itertools.product(heads, repeat=4)
    every = [(costs[heads, plan].sum(), losses[heads, plan].sum()) for plan in plans]
    assert chain.choices(len(chain.moves)) == [1] * 4
    for number, (cost, estimate) in enumerate(zip(chain.cost * 40, chain.estimate, strict=True)):
        assert losses[heads, chain.choices(number)].sum() == pytest.approx(estimate)
        assert not any(c <= cost + 1e-9 and loss < estimate - 1e-9 for c, loss in every)


def test_choices_of_another_sort_share_the_knapsack():
    model, table = tiny_model(), torch.tensor([0.0, 1.0], dtype=torch.float64).repeat(2, 4, 1)
    heads = head_choices(model, [Full(), Window(32)], table, 256, by_scores=True)
    saving = heads.costs[0, 0] - heads.costs[0, 1]
    # One site, whose first step is a better bargain than any window, and whose second is a worse one.
    other = Choices(
        saving * np.array([[3.0, 2, 1]]),
        np.array([[0, 0.5, 9]]),
        lambda plan, chosen: dataclasses.replace(plan, grows_after=chosen[0]),
    )
    candidates = Candidates(exact_plan(model), (heads, other))
    plans = [candidates.plan(number) for number in range(11)]
    assert [plan.grows_after for plan in plans] == [0, *[1] * 9, 2]
    assert [sum(x.count(Window(32)) for x in plan.layers) for plan in plans] == [0, *range(9), 8]


CHAIN = Frontier([], 0, np.linspace(1, 0.1, 200), np.r_[0, np.geomspace(1e-4, 1, 199)])


@pytest.mark.parametrize("truth", [0.1, 0.7, 1, 5, 40])
@pytest.mark.parametrize("cliff", [1.0, 0.01])
def test_the_search_ends_near_the_best_plan_that_passes(truth, cliff):
    """The real loss is `truth` times the estimate, up to the cliff."""

    def spent_by(number):
        spent = truth * CHAIN.estimate[number] / 0.05
        return spent if CHAIN.estimate[number] <= cliff else max(spent, 2.0)

    limit = min(0.05 / truth, cliff)
    assert limit / 2.5 <= CHAIN.estimate[search(CHAIN, 0.05, spent_by)] <= limit


@pytest.mark.parametrize("spent", [1.2, float("inf")])
def test_the_search_falls_back_on_the_exact_plan(spent):
    assert search(CHAIN, 0.05, lambda number: spent) == 0


def test_steps_back_grow_longer_and_end_at_the_exact_plan():
    first, second = (
        CHAIN.estimate[step_back(CHAIN, 150, 1.01, taken)] / CHAIN.estimate[150] for taken in (0, 1)
    )
    assert 0 < second < 0.4 and 0.7 < first < 0.8
    assert step_back(CHAIN, 150, 1.01, 3) == step_back(CHAIN, 150, float("inf"), 0) == 0
