"""Samples of text, probes and questions, and the metrics on them."""

import copy
import math
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_near
from tiny import chat_tokenizer, random_tokens, text, tiny_model, tiny_tokenizer

from twinyoke.attention import Window
from twinyoke.io.documents import Chat
from twinyoke.io.questions import Question
from twinyoke.models import apply
from twinyoke.models.evaluate.corpus import cut
from twinyoke.models.evaluate.metrics import Mean, compare, summarise
from twinyoke.models.evaluate.probe_kinds import ALL_KINDS, SCORING_KINDS
from twinyoke.models.evaluate.probes import probe_sample, probe_samples
from twinyoke.models.evaluate.questions import question_samples
from twinyoke.models.evaluate.sample import Answer, Sample
from twinyoke.models.evaluate.variant import Variant
from twinyoke.models.saving import plan_of


class Numbers:
    """A tokenizer in which each number is its own token."""

    bos_token_id = 0

    def encode(self, text, add_special_tokens=True, **options):
        return [0] * add_special_tokens + [int(word) if word.isdigit() else 1 for word in text.split()]


def predictions(model, sample):
    return Variant(model, plan_of(model)).predictions(sample)


def numbers(first, count):
    return " ".join(map(str, range(first, first + count)))


def texts(context, count=1, source=None):
    return cut(tiny_tokenizer(), [[source or text()]], context, [count])[0]


@pytest.mark.parametrize(("words", "sizes"), [(350, [1, 1, 1]), (500, [2, 2, 1]), (100_000, [2, 3, 1])])
def test_sets_of_samples_share_no_text(words, sizes):
    sets = cut(Numbers(), [[numbers(10**6, words)]], 100, [2, 3, 1])
    samples = [sample.tokens for samples in sets for sample in samples]
    assert list(map(len, sets)) == sizes
    assert all(len(tokens) == 100 and tokens[0] == 0 for tokens in samples)
    assert len(torch.cat(samples).unique()) == 99 * len(samples) + 1


@settings(max_examples=40)
@given(st.lists(st.integers(12, 700), min_size=1, max_size=5).filter(lambda sizes: sum(sizes) >= 300))
def test_every_set_draws_on_every_source_and_shares_none_of_it(sizes):
    sources = [[numbers(1000 * (number + 1), size)] for number, size in enumerate(sizes)]
    sets = cut(Numbers(), sources, 100, [1, 1, 1])
    assert {len(sample.tokens) for samples in sets for sample in samples} == {100}
    seen = [{token for sample in samples for token in sample.tokens[1:].tolist()} for samples in sets]
    assert sum(map(len, seen)) == len(set.union(*seen))
    assert all({token // 1000 for token in tokens} == set(range(1, len(sizes) + 1)) for tokens in seen)


def test_probes_draw_on_every_text_of_their_set():
    words = ("alpha", "bravo", "charlie", "delta")
    sets = [texts(2000, 1, f"{word} " * 3000)[0] for word in words]
    made = probe_samples(tiny_tokenizer(), sets, {"copying": ALL_KINDS["copying"]}, "seed", 2000)
    assert len(made) == 1 and all(word in tiny_tokenizer().decode(made[0].tokens) for word in words)


def test_short_sources_and_documents_are_joined():
    sources = [[numbers(1000, 60), numbers(2000, 60)], [numbers(3000, 80)]]
    sets = cut(Numbers(), sources, 100, [1, 1, 1], optional=1)
    assert not sets[2]
    assert set((torch.cat([sets[0][0].tokens, sets[1][0].tokens]) // 1000).tolist()) == {0, 1, 2, 3}
    with pytest.raises(ValueError, match="it has 200 tokens, and a context of 100 needs at least 300"):
        cut(Numbers(), sources, 100, [1, 1, 1])


def test_a_chat_goes_through_the_template_and_a_text_stays_text():
    tokenizer, chat = chat_tokenizer(), Chat([{"role": "user", "content": "Is it?"}], "chats.jsonl, line 4")
    ((sample,),) = cut(tokenizer, [[chat, "<end> " * 40]], 64, [1])
    assert tokenizer.decode(sample.tokens).startswith("user: Is it?<end>\n\n<end> <end>")
    assert sample.tokens.tolist().count(tokenizer.eos_token_id) == 1
    with pytest.raises(ValueError, match=r"chats\.jsonl, line 4 is a chat, but .* no chat template"):
        cut(tiny_tokenizer(), [[chat]], 64, [1])


@settings(max_examples=15)
@given(
    st.integers(128, 3000),
    st.integers(0, 99),
    st.sampled_from([None, "天地玄黃 宇宙洪荒 " * 999, "7 " * 4000]),
)
def test_probes_fill_the_context_and_ask_every_kind(context, seed, source):
    samples = probe_samples(tiny_tokenizer(), texts(context, 1, source), ALL_KINDS, str(seed))
    assert {answer.probe for sample in samples for answer in sample.answers} == set(ALL_KINDS)
    for sample in samples:
        assert len(sample.tokens) == context
        edges = [edge for _, place in sample.answers for edge in (place.start, place.stop)]
        assert edges == sorted(set(edges)) and edges[0] > 0 and edges[-1] <= context


@pytest.mark.parametrize("name", ALL_KINDS)
def test_each_answer_stands_in_the_facts_and_they_lie_at_every_distance(name):
    tokenizer = tiny_tokenizer()
    sample = probe_sample(tokenizer, texts(4096)[0], {name: ALL_KINDS[name]}, "seed")
    whole, facts = (
        tokenizer.decode(sample.tokens),
        tokenizer.decode(sample.tokens[: sample.answers[0].place.start]),
    )
    distances = []
    for _, place in sample.answers:
        answer = tokenizer.decode(sample.tokens[place])
        values = set(re.findall(r"\w+", answer)) or {answer.strip()}
        assert all(value in facts for value in values), answer
        asked_at = len(tokenizer.decode(sample.tokens[: place.start]))
        distances.append((asked_at - max(facts.find(value) for value in values)) / len(whole))
    assert len(distances) > 25 and min(distances) < 0.35 and max(distances) > 0.7


def test_the_check_has_new_values_and_kinds_that_scoring_never_saw():
    def made(seed):
        return probe_samples(tiny_tokenizer(), texts(512), ALL_KINDS, seed)[0].tokens

    assert torch.equal(made("a"), made("a")) and not torch.equal(made("a"), made("b"))
    assert len(ALL_KINDS.keys() - SCORING_KINDS.keys()) >= 2


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
@torch.no_grad()
def test_the_metrics_follow_their_definitions(family):
    original, tokens = tiny_model(family), random_tokens(1, 300)
    model = apply(copy.deepcopy(original), Window(40))
    p, q = (side(tokens).logits[0, :-1].log_softmax(1) for side in (original, model))
    kl = (p.exp() * (p - q)).sum(1)
    answers = (Answer("a", slice(200, 203)), Answer("b", slice(250, 251)), Answer("a", slice(290, 300)))
    samples = [Sample.of_text(tokens[0]), Sample(tokens[0], torch.zeros(300, dtype=torch.bool), answers)]
    scores = [compare(x, predictions(original, x), [predictions(model, x)])[0] for x in samples]
    quality = summarise(samples, scores)

    losses = [side(tokens, labels=tokens).loss.item() for side in (original, model)]
    assert quality.text.perplexity == pytest.approx(math.exp(losses[1]), rel=1e-4)
    assert quality.text.loss_rise.value == pytest.approx(losses[1] - losses[0], abs=1e-4)
    assert quality.text.kl.value == pytest.approx(kl[149:].mean().item(), rel=1e-3)
    assert quality.text.agreement == pytest.approx((p.argmax(1) == q.argmax(1))[149:].double().mean().item())
    assert quality.probes["a"].kl.value == pytest.approx(
        torch.cat([kl[199:202], kl[289:]]).mean().item(), rel=1e-3
    )
    assert quality.probes["b"].kl.value == pytest.approx(kl[249].item(), rel=1e-3)


@torch.no_grad()
def test_an_answer_is_right_if_greedy_decoding_gives_all_of_it():
    model = tiny_model()
    tokens = model.generate(random_tokens(1, 20), max_new_tokens=10, min_new_tokens=10, do_sample=False)[0]
    tokens[-1] += 1
    answers = (Answer("a", slice(20, 24)), Answer("a", slice(25, 30)))
    sample = Sample(tokens, torch.zeros(30, dtype=torch.bool), answers)
    found = predictions(model, sample)
    assert summarise([sample], compare(sample, found, [found])).probes["a"][2:] == (1, 2)


def test_an_answers_tokens_count_as_one_draw():
    assert Mean.of([torch.tensor([1.0, 1.0]), torch.tensor([3.0, 3.0])]) == pytest.approx((2, 0.5**0.5))


@pytest.mark.parametrize("tokenizer", [tiny_tokenizer, chat_tokenizer])
@pytest.mark.parametrize("kind", [None, Window(20, 2)])
def test_questions_on_one_context_read_it_once_and_answer_as_if_alone(tokenizer, kind):
    model = apply(tiny_model(), kind) if kind else tiny_model()
    pairs = [("Who is it?", "The class"), ("Who is it?", "An object"), ("What?", "7")]
    questions = [Question(text()[:400], *pair, "") for pair in pairs] + [Question("Other.", "Why?", "So", "")]
    shared, _ = question_samples(tokenizer(), questions, 512)
    alone = [question_samples(tokenizer(), [question], 512)[0] for question in questions[:3]]
    assert len(shared.tokens) < 1.4 * len(alone[0].tokens)
    assert [tokenizer().decode(shared.tokens[place]).strip() for _, place in shared.answers] == [
        a for _, a in pairs
    ]
    assert_near(
        predictions(model, shared).hidden, torch.cat([predictions(model, x).hidden for x in alone]), 1e-4
    )


@pytest.mark.parametrize("length", [3000, 50_000])
def test_a_question_past_the_models_limit_is_named(length):
    with pytest.raises(ValueError, match=r"q\.jsonl, line 2 is longer than this model's limit of 512"):
        question_samples(tiny_tokenizer(), [Question(text()[:length], "Why?", "So", "q.jsonl, line 2")], 512)
