"""Embedders, rerankers, taggers and other heads, as plain transformers models."""

import json
import random
from pathlib import Path

import pytest
import torch
from captured import all_captured, needs_int8
from support import assert_near
from tiny import random_tokens, text, tiny_model
from tiny_tasks import padding_tokenizer, sentences, with_head
from transformers import AutoModel

from twinyoke.attention import Full, Sparse, Window
from twinyoke.headplan.plan import ModelPlan, read_plan
from twinyoke.io.labelled import read_table
from twinyoke.models import apply, convert, load, save
from twinyoke.models.data import Data
from twinyoke.models.engine.dispatch import numbers_that_ran
from twinyoke.models.evaluate.examples import Feeder
from twinyoke.models.evaluate.tasks import measure
from twinyoke.models.progress import Progress
from twinyoke.models.saving import plan_of
from twinyoke.models.search import tasks as task_search
from twinyoke.models.search.density import Density
from twinyoke.models.search.sensitivity import Attended
from twinyoke.models.tasks.classes import Tagger
from twinyoke.models.tasks.embedder import Embedder
from twinyoke.models.tasks.measures import Measure, TaskBudget
from twinyoke.models.tasks.reranker import Reranker
from twinyoke.models.tasks.sets import conversion_sets
from twinyoke.models.tasks.task import MAIN, QUERIES, ExampleSet
from twinyoke.runtime import record

TEXT = text()[:4000]


def task_of(kind, limit=128):
    return kind(Feeder(padding_tokenizer(), with_head("").config, limit))


@needs_int8
@pytest.mark.parametrize(
    ("family", "head", "labels", "task", "budget"),
    [
        ("modernbert", "", 2, "embedder", {"min_cosine": 0.9, "max_loss": 60}),
        ("qwen3", "", 2, "embedder", {"min_cosine": 0.9, "max_loss": 60}),
        ("mpnet", "", 2, "embedder", {"min_cosine": 0.9, "max_loss": 60}),
        ("bert", "ForSequenceClassification", 1, "reranker", {"max_loss": 50}),
        ("qwen3", "ForSequenceClassification", 1, "reranker", {"max_loss": 50}),
        ("bert", "ForTokenClassification", 3, "tagger", {"max_loss": 30}),
        ("bert", "ForQuestionAnswering", 2, "hidden states", {"min_cosine": 0.9}),
        ("modernbert", "ForMaskedLM", 2, "hidden states", {"min_cosine": 0.9}),
    ],
)
def test_each_task_is_found_converted_and_loaded_in_int8(family, head, labels, task, budget, tmp_path):
    model = convert(
        with_head(head, family, num_labels=labels), padding_tokenizer(), TEXT, context=128, **budget
    )
    plan, tokens = plan_of(model), random_tokens(2, 100)
    assert plan.conversion.task == task and "w8a8" in plan.formats.values()
    assert plan.conversion.checked_loss <= budget.get("max_loss", 0)
    assert (plan.conversion.checked_cosine or 1) >= budget.get("min_cosine", 1)
    save(model, tmp_path / "out")
    loaded = load(tmp_path / "out")
    with all_captured():
        assert_near(loaded(tokens)[0], model(tokens)[0])
    assert plan_of(loaded) == plan and "w8a8" in numbers_that_ran(loaded)


@needs_int8
def test_the_cosine_holds_on_unseen_texts_under_either_pooling():
    stock, tokenizer = with_head(""), padding_tokenizer()
    model = convert(with_head(""), tokenizer, sentences(40), min_cosine=0.99, max_loss=50)
    tokens = torch.tensor(tokenizer.encode(text()[30_000:40_000])[:1600]).view(16, 100)
    with torch.no_grad():
        before, after = stock(tokens)[0], model(tokens)[0]
    assert plan_of(model).formats
    assert 0.99 < torch.cosine_similarity(before[:, 0], after[:, 0]).mean() < 1
    assert 0.99 < torch.cosine_similarity(before.mean(1), after.mean(1)).mean() < 1


def test_a_plan_over_the_budget_on_unseen_text_gives_way(monkeypatch):
    monkeypatch.setattr(task_search, "search", lambda frontier, *_: len(frontier.moves))
    model = convert(with_head(""), padding_tokenizer(), TEXT, context=128, min_cosine=1)
    assert plan_of(model).is_exact


def test_it_says_when_int8_is_not_tried_and_when_the_text_is_not_the_users():
    with record() as recording:
        model = convert(with_head("ForMaskedLM").bfloat16(), padding_tokenizer(), context=16)
    assert not plan_of(model).formats
    assert any("int8 is not tried" in note for note in recording.notes)
    assert any("Python's help text" in note for note in recording.notes)


def test_sets_are_disjoint_and_their_facts_survive_the_limit():
    task = task_of(Embedder)
    sets = conversion_sets(task, Data([[TEXT]]))
    documents = [document for examples in sets for document in examples.parts[MAIN]]
    assert len({document[:60] for document in documents}) == len(documents)
    for examples in sets:
        for query, number in zip(examples.parts[QUERIES], examples.answers, strict=True):
            document = examples.parts[MAIN][number]
            seen = task.feeder.text_of(task.feeder.batch([document])["input_ids"][0].tolist())
            names = {
                word.strip("?").removesuffix("'s")
                for word in query.split()[1:]
                if word.istitle() or "'" in word
            }
            assert seen == document and names and all(name in seen[-90:] for name in names)


def test_a_plan_that_cannot_see_the_end_of_a_document_loses_its_late_facts():
    examples = ExampleSet({MAIN: ["a", "b"], QUERIES: ["a?", "b?"]}, answers=[0, 1])
    original = {MAIN: torch.tensor([[[1, 0.01, 0]], [[1, 0, 0.01]]]), QUERIES: torch.eye(3)[1:, None]}
    blind = original | {MAIN: torch.tensor([[[1.0, 0, 0]]] * 2)}
    found = {x.name: x.loss for x in task_of(Embedder).compare(examples, original, blind)}
    assert found["documents"] < 1e-4 and found["rankings by late facts"] == 1


def test_a_rerankers_order_counts_within_each_query_alone():
    examples = ExampleSet({MAIN: [(query, passage) for query in "ab" for passage in "xyz"]})
    scores, task = torch.tensor([1.0, 2, 3, 4, 5, 6]), task_of(Reranker)
    shifted, swapped = scores + torch.tensor([9, 9, 9, 0, 0, 0]), scores[[1, 0, 2, 3, 4, 5]]
    assert task.compare(examples, {MAIN: scores}, {MAIN: shifted})[0].loss == 0
    assert task.compare(examples, {MAIN: scores}, {MAIN: swapped})[0].loss == 1 / 6


def test_the_commonest_tag_does_not_hide_lost_names():
    original = torch.eye(2)[[0] * 96 + [1] * 4]
    (found,) = task_of(Tagger).compare(None, {MAIN: original}, {MAIN: torch.eye(2)[[0] * 98 + [1] * 2]})
    assert (found.loss, found.size) == (0.5, 4)


def test_padding_is_not_measured():
    model, task = with_head("ForTokenClassification"), task_of(Tagger)
    texts = [TEXT[:200], TEXT[:20]]
    assert [len(x) for x in task.run(model, task.feeder.batch(texts))] == task.feeder.lengths(texts)
    narrow = ModelPlan(((Window(3),) * 4,) * 2)
    variants = {"before": None, "exact": plan_of(apply(model, Full())), "after": narrow}
    figures = measure(model, variants, task, task.from_examples(texts, None, random.Random(0)), Progress())
    assert figures["exact"].measures[0].loss == 0 < figures["after"].measures[0].loss


def test_a_trial_needs_a_margin():
    budget, measures = TaskBudget(10, 0.995), [Measure("documents", 0.004, 0.006, 4, is_cosine=True)]
    assert budget.spent(measures) < 1 < budget.spent(measures, with_margin=True)
    assert budget.outcome(measures, with_margin=True).endswith("0.9960: too close to the budget")


def test_an_encoders_sparse_head_is_priced_by_later_keys_too():
    q, k = torch.ones(1, 1, 64, 8), torch.zeros(1, 1, 64, 8)
    k[:, :, -1] = 10
    densities = [Density([None], 1, [Sparse(1e-3)], 8, causal) for causal in (True, False)]
    for density in densities:
        density.add(Attended(0, q, k, k, 1.0, None, None))
    assert densities[1].shares() < 0.5 < 1 < densities[0].shares()


@pytest.mark.parametrize(
    ("head", "options", "cause"),
    [
        ("", {"min_cosine": 1.5}, "from 0 to 1"),
        ("", {"max_kl": 0.1}, "for language models, and this is an embedder"),
        ("", {"distill": 1}, "for language models"),
        ("", {"min_cosine": 0.9, "lossless": True}, "takes no min_cosine"),
        ("", {"context": 512, "text": "short"}, "too short"),
        ("", {"text": ["one", "two"]}, "at least 20"),
        ("ForTokenClassification", {"min_cosine": 0.9}, "a tagger, so its budget is a loss"),
        ("ForMaskedLM", {"max_loss": 1}, "its budget is a least cosine"),
    ],
)
def test_bad_options(head, options, cause):
    with pytest.raises(ValueError, match=cause):
        convert(model := with_head(head), padding_tokenizer(), **{"text": TEXT} | options)
    assert plan_of(model) is None


def test_a_language_model_takes_no_cosine():
    with pytest.raises(ValueError, match="for embedders"):
        convert(tiny_model(), padding_tokenizer(), TEXT, min_cosine=0.9)


def saved(model, name="model"):
    model.save_pretrained(name)
    padding_tokenizer().save_pretrained(name)
    Path("text.txt").write_text(TEXT)


@needs_int8
def test_the_commands_take_a_decoder_that_embeds(cli):
    saved(with_head("", "qwen3"))
    status, out, err = cli(
        "convert model --out fast --text text.txt --context 128 --min-cosine 0.9 --max-loss 60"
    )
    assert status == 0 and "Within the budget: the mean cosine is at least" in out and "w8a8" in out, err
    report = json.loads(cli("evaluate fast --text text.txt --samples 4 --json")[1])
    assert report["task"] == "embedder" and report["context"] <= 128 and report["after"]["examples"] == 4
    assert "w8a8" in report["after"]["numbers"] and report["before"]["numbers"] == "all in float32"
    assert 0.9 < report["cosine"] <= report["after"]["measures"]["documents"]["cosine"] < 1
    assert plan_of(AutoModel.from_pretrained("fast")).formats
    assert "an embedder, which generates no text" in cli("generate fast --prompt hello")[2]
    assert "either --text or --table" in cli("evaluate fast --text text.txt --table text.txt")[2]


def test_a_reranker_takes_a_table_whose_labels_are_not_classes(cli):
    saved(with_head("ForSequenceClassification", num_labels=1))
    rows = (f"{' '.join(x.split())}\tquestion {n % 3}\t0.7\n" for n, x in enumerate(sentences(24)))
    Path("pairs.tsv").write_text("passage\tquery\tlabel\n" + "".join(rows))
    assert read_table(Path("pairs.tsv"), None).examples[0][0] == "question 0"
    status, out, err = cli("convert model --out fast --table pairs.tsv --max-loss 50")
    assert status == 0 and "ordered pairs kept" in out, err
    assert "is not converted" in cli("evaluate model --table pairs.tsv --examples 3")[1]


def test_a_classifiers_plan_of_format_5_keeps_its_budget(cli):
    saved(apply(with_head("ForSequenceClassification"), Full()), "old")
    stored = Path(__file__).with_name("plan_format_5.json")
    plan, identity = read_plan(stored)[0], json.loads(Path("old/twinyoke.json").read_text())["model"]
    Path("old/twinyoke.json").write_text(json.dumps(json.loads(stored.read_text()) | {"model": identity}))
    assert plan_of(load("old")) == plan and plan.layers[1][0] == Window(16, 1)
    Path("texts.tsv").write_text("text\n" + "".join(f"{' '.join(x.split())}\n" for x in sentences(4)))
    report = json.loads(cli("evaluate old --table texts.tsv --json")[1])
    assert report["within_budget"] is True and report["conversion"]["max_loss"] == 100
