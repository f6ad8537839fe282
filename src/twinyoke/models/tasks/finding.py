"""Find a model's task from its class, and check the budget that a user gave for it."""

from numbers import Real
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from ..budget import check_loss
from ..evaluate.examples import Feeder
from ..families import check_context, check_vocabulary, family_of
from .classes import Classifier, Tagger
from .embedder import Embedder, HiddenStates
from .measures import TaskBudget
from .reranker import Reranker
from .sentence_models import EMBEDS, SCORES, SentenceFeeder
from .task import Task

DESCRIPTIONS: dict[type[Task] | None, str] = {
    None: "a language model",
    Classifier: "a classifier",
    Embedder: "an embedder",
    HiddenStates: "a model that is judged by its hidden states",
    Reranker: "a reranker",
    Tagger: "a tagger",
}


def task_for(config: Any, class_name: str, predicts_tokens: bool, kind: str | None) -> type[Task] | None:
    """None for a language model. `kind` is sentence-transformers' class around the model, if it has one."""
    takes_text, generates = family_of(config).takes == "text", family_of(config).causal and predicts_tokens
    if kind == EMBEDS and takes_text:
        return Embedder
    if generates and kind in (None, SCORES):
        return Reranker if kind else None
    if kind not in (None, SCORES):
        return HiddenStates
    if class_name in (config.model_type, MODEL_MAPPING_NAMES.get(config.model_type)):
        return Embedder if takes_text else HiddenStates
    labels, problem = config.num_labels, getattr(config, "problem_type", None)
    if class_name.endswith("ForSequenceClassification") and labels == 1:
        return Reranker
    if labels > 1 and problem in (None, "single_label_classification"):
        if class_name.endswith(("ForSequenceClassification", "ForImageClassification")):
            return Classifier
        if class_name.endswith("ForTokenClassification"):
            return Tagger
    return HiddenStates


def uses_modules(task: type[Task] | None, kind: str | None) -> bool:
    """Whether the task is measured through sentence-transformers' modules."""
    return kind in (EMBEDS, SCORES) and task is not HiddenStates


def make_task(task: type[Task], config: Any, processor: Any, context: int | None, whole: Any = None) -> Task:
    """`whole` is the model of sentence-transformers, if the task `uses_modules`."""
    if family_of(config).takes == "text":
        check_vocabulary(config, processor)
    limit = None if context is None else check_context(config, context)
    return task(
        Feeder(processor, config, limit) if whole is None else SentenceFeeder(processor, config, limit, whole)
    )


def budget_for_task(task: type[Task], max_loss: float | None, min_cosine: float | None) -> TaskBudget:
    """Check what a user gave, and fill in the defaults."""
    default, what = task.default_budget, DESCRIPTIONS[task]
    if max_loss is not None and default.max_loss is None:
        raise ValueError(f"this is {what}, so its budget is a least cosine, and not a loss")
    if min_cosine is not None and default.min_cosine is None:
        raise ValueError(f"this is {what}, so its budget is a loss, and not a least cosine")
    check_loss(max_loss)
    if min_cosine is not None and not (isinstance(min_cosine, Real) and 0 <= min_cosine <= 1):
        raise ValueError(f"the least cosine must be from 0 to 1, not {min_cosine!r}")
    return TaskBudget(
        default.max_loss if max_loss is None else float(max_loss),
        default.min_cosine if min_cosine is None else float(min_cosine),
    )
