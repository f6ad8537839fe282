"""Resuming from a prefix gives a fresh run's result under any plan, within the limit on memory."""

import functools
import io
import json
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from modern import modern_model
from tiny import VOCABULARY, chat_tokenizer, random_tokens, text, tiny_model, tiny_tokenizer

from twinyoke.attention import Full, Linear, Sparse, Window
from twinyoke.models import PrefixCache, apply, save
from twinyoke.models.detokenizing import Detokenizer
from twinyoke.models.generation import Sampling
from twinyoke.serve.answers import Answer
from twinyoke.serve.errors import Refusal
from twinyoke.serve.opening import LanguageModel
from twinyoke.serve.sampling import Adjustments, Sampler
from twinyoke.serve.scheduling import Job

WINDOWS = [Window(5, sinks=2), Sparse(1e-7), Window(70, sinks=1), Window(9)]
PLANS = {
    "windows": lambda: apply(tiny_model(), WINDOWS),
    "hybrid": lambda: apply(modern_model("qwen3_5"), WINDOWS),
    "linear": lambda: apply(tiny_model(), [Linear(), Full(), Window(9), Window(9)]),
    "uncaptured": lambda: apply(tiny_model().double(), Full()),
}


@functools.cache
def planned(name):
    return PLANS[name]()


def submit(served, prompt, count):
    events, sampler = [], Sampler(Sampling(), Adjustments())
    answer = Answer(prompt, count, sampler, Detokenizer(served.tokenizer, prompt), (), top_logprobs=0)
    served.scheduler.submit(job := Job(answer, events.append))
    return job, events


def finish(served):
    while served.scheduler.running or served.scheduler.waiting:
        served.scheduler.step()
        assert served.scheduler.prefixes.steps.used <= served.scheduler.prefixes.memory


def assert_as_fresh(model, job, events):
    tokens, count = torch.tensor([job.answer.tokens]), job.answer.max_tokens
    logs = model(tokens, use_cache=False).logits[0, -count - 1 : -1].log_softmax(1).detach()
    assert [event.logprob.value for event in events] == pytest.approx(logs.amax(1).tolist(), abs=2e-3)
    assert logs.gather(1, tokens[0, -count:, None])[:, 0].tolist() == pytest.approx(
        logs.amax(1).tolist(), abs=2e-3
    )


@pytest.mark.parametrize("name", PLANS)
@given(seed=st.integers(0, 1000), room=st.sampled_from([1, 2, 30]))
@settings(max_examples=5)
def test_mixed_requests_with_cancellations(name, seed, room):
    """`room` is for so many of the longest sequence."""
    model, chance = planned(name), random.Random(seed)
    size = LanguageModel.of(model, tiny_tokenizer(), 1 << 30).scheduler.prefixes.steps.bytes_for(420)
    served, jobs = LanguageModel.of(model, tiny_tokenizer(), room * size), []
    known = [[chance.randrange(VOCABULARY) for _ in range(330)] for _ in range(2)]
    for _ in range(14):
        prompt = chance.choice(known)[: chance.randint(1, 330)] + [
            chance.randrange(VOCABULARY)
        ] * chance.randrange(3)
        jobs.append(submit(served, prompt, chance.choice([1, 5, 70 if name in ("windows", "hybrid") else 9])))
        known.append(jobs[-1][0].answer.tokens)
        chance.choice(jobs)[0].is_cancelled |= chance.random() < 0.2
        for _ in range(chance.randrange(4)):
            served.scheduler.step()
            assert served.scheduler.prefixes.steps.used <= room * size
    finish(served)
    for job, events in jobs:
        if not job.is_cancelled:
            assert_as_fresh(model, job, events)
    served.scheduler.prefixes.make_room(1 << 40)
    assert served.scheduler.prefixes.steps.used == 0


@pytest.mark.parametrize(
    ("name", "cached"),
    [
        ("windows", [0, 333, 333]),
        ("uncaptured", [0, 333, 333]),
        ("hybrid", [0, 272, 333]),
        ("linear", [0, 272, 333]),
    ],
)
def test_how_much_is_reused(name, cached):
    """A state resumes from a checkpoint, and then gets one where the prompts part."""
    served, tokens = (
        LanguageModel.of(planned(name), tiny_tokenizer(), 1 << 30),
        random_tokens(1, 333)[0].tolist(),
    )
    jobs = [submit(served, tokens + [ending] * 67, 3) for ending in (1, 2, 3)]
    finish(served)
    assert [job.cached_tokens for job, _ in jobs] == cached


def test_pages_are_shared_and_the_least_recently_used_go_first():
    steps = LanguageModel.of(planned("windows"), tiny_tokenizer(), 1 << 30).scheduler.prefixes.steps
    served, (a, b, c) = (
        LanguageModel.of(planned("windows"), tiny_tokenizer(), steps.bytes_for(64 * 11)),
        random_tokens(3, 300).tolist(),
    )

    def cached(prompt):
        job, _ = submit(served, prompt, 1)
        finish(served)
        return job.cached_tokens

    assert [cached(x) for x in (a, b, [*a[:290], 0], c, a, b)] == [0, 0, 290, 0, 299, 0]


def test_running_answers_share_a_launch_with_a_chunk_of_a_prompt(monkeypatch):
    served, launches = LanguageModel.of(planned("windows"), tiny_tokenizer(), 1 << 30), []
    steps, run = served.scheduler.prefixes.steps, served.scheduler.prefixes.steps.run
    monkeypatch.setattr(
        steps, "run", lambda feeds: launches.append([len(x.tokens) for x in feeds]) or run(feeds)
    )
    for prompt in ([1, 2], [3, 4], random_tokens(1, 300)[0].tolist()):
        submit(served, prompt, 6)
    finish(served)
    assert launches[:6] == [[2], [1, 2], [1, 1, 128], [1, 1, 128], [1, 1, 44], [1, 1, 1]]


def test_a_brief_prompt_passes_a_long_one():
    served = LanguageModel.of(
        apply(tiny_model(max_position_embeddings=2048), WINDOWS), tiny_tokenizer(), 1 << 30
    )
    long, same, brief = (submit(served, prompt, 1) for prompt in ([5] * 1000, [5] * 999, [1, 2]))
    for _ in range(2):
        served.scheduler.step()
    assert brief[1] and not long[1]
    finish(served)
    assert same[0].cached_tokens == 998


def test_a_cache_with_no_room_for_a_copy_is_still_reused():
    steps = LanguageModel.of(planned("uncaptured"), tiny_tokenizer(), 1 << 30).scheduler.prefixes.steps
    served, jobs = LanguageModel.of(planned("uncaptured"), tiny_tokenizer(), steps.bytes_for(500)), []
    for prompt in ([1] * 40, [2] * 300 + [3], [2] * 300 + [4], [1] * 40):
        jobs.append(submit(served, prompt, 2))
        finish(served)
    assert [job.cached_tokens for job, _ in jobs] == [0, 0, 300, 39]
    assert_as_fresh(planned("uncaptured"), *jobs[2])


def test_no_prefix_is_reused_past_where_rope_changes_its_keys():
    model = apply(
        tiny_model(
            max_position_embeddings=64,
            rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
        ),
        Full(),
    )
    assert LanguageModel.of(model, tiny_tokenizer(), 1 << 30).limit == 64
    with pytest.raises(ValueError, match="hold up to 64"):
        PrefixCache(model).generate(random_tokens(1, 65))


def test_a_failing_request_harms_no_other(caplog):
    model = apply(tiny_model(), WINDOWS)
    model.model.embed_tokens.weight.data[7] = torch.nan
    served = LanguageModel.of(model, tiny_tokenizer(), 1 << 30)
    good, not_finite, out_of_range = (submit(served, [1, 2, token], 6) for token in (3, 7, VOCABULARY))
    finish(served)
    assert_as_fresh(model, *good)
    assert all(
        isinstance(events[0], Refusal) and events[0].status == 500 for _, events in (not_finite, out_of_range)
    )
    assert "failed with ValueError" in caplog.text


@pytest.mark.parametrize("name", PLANS)
def test_in_python(name):
    model, tokens = planned(name), random_tokens(1, 200)
    cache = PrefixCache(model)
    first = cache.generate(tokens, max_new_tokens=6)
    assert torch.equal(first, model.generate(tokens, max_new_tokens=6)) and cache.cached_tokens == 0
    follow_up, other = torch.cat([first, tokens[:, :3]], 1), torch.cat([tokens[:, :190], tokens[:, :4]], 1)
    for prompt, least, options in [
        (follow_up, 205, {}),
        (other, 168, {"num_beams": 2}),
        (tokens[:, :1], 0, {}),
    ]:
        assert torch.equal(*(x.generate(prompt, max_new_tokens=6, **options) for x in (cache, model)))
        assert cache.cached_tokens >= least


def test_a_changed_model_and_bad_arguments_in_python():
    model, tokens = apply(tiny_model(), Full()), random_tokens(1, 100)
    (cache := PrefixCache(model)).generate(tokens, max_new_tokens=1)
    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.weight[5, 5] += 1
    cache.generate(tokens, max_new_tokens=1)
    assert cache.cached_tokens == 0
    model.generation_config.use_cache = False
    assert torch.equal(*(x.generate(tokens, max_new_tokens=5) for x in (cache, model)))
    for call, message in [
        (lambda: PrefixCache(tiny_model()), "converted language model"),
        (lambda: PrefixCache(model, 1000).generate(tokens), "100 tokens need"),
        (lambda: cache.generate(tokens.repeat(2, 1)), r"\[1, tokens\]"),
        (lambda: cache.generate(tokens, prompt_lookup_num_tokens=3), "assisted generation"),
        (lambda: cache.generate(tokens, tokens * 0), "without padding"),
        (lambda: cache.generate(tokens, position_ids=tokens), "cannot take position_ids"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@given(st.lists(st.integers(1, VOCABULARY - 1), max_size=120), st.text(max_size=60))
def test_text_comes_in_pieces_as_it_would_whole(noise, words):
    tokens = noise + tiny_tokenizer().encode(words)
    detokenizer = Detokenizer(tiny_tokenizer(), [])
    assert "".join(map(detokenizer.add, tokens)) + detokenizer.finish() == tiny_tokenizer().decode(tokens)


def test_chat(cli, tmp_path, monkeypatch):
    save(apply(tiny_model(), WINDOWS), tmp_path / "fast", tokenizer=chat_tokenizer())
    (tmp_path / "notes.txt").write_text(text()[:700])
    monkeypatch.setattr("sys.stdin", io.StringIO("What?\n\nWhy?\n" + "And then?\n" * 8))
    status, out, err = cli("chat fast --document notes.txt --max-new-tokens 9 --device cpu --json")
    first, second, *later = json.loads(out)["turns"]
    assert status == 0 and err.count("tokens/s") == 10 and first["cached_tokens"] == 0
    assert (
        second["cached_tokens"] >= first["prompt_tokens"] - 1 > 200
    )  # The last may join the answer's first.
    assert any(turn["forgotten"] for turn in later) and all(turn["cached_tokens"] > 200 for turn in later)
    (tmp_path / "notes.txt").write_text(text())
    assert "the limit is 512 tokens" in cli("chat fast --document notes.txt --device cpu")[2]
