"""`convert`, for language models and for classifiers."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import classifiers, conversion, distillation
from .examples import Example, Feeder, deal
from .families import check_predicts_tokens, family_of
from .integration import Model, install
from .stretches import check_context, check_vocabulary, cut


def convert(
    model: Model,
    tokenizer: Any,
    text: str | Sequence[Example],
    *,
    context: int | None = None,
    max_loss: float | None = None,
    max_work: float | None = None,
    distill: float | None = None,
    rank: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Model:
    """Give `model` the cheapest per-head plan found that keeps its quality, in place, and return it.

    For a language model, `text` is a string of at least twice `context` tokens. On inputs of that length,
    perplexity rises by at most `max_loss` percent (by default 5), and as many pass keys are retrieved.
    With `max_work` instead, it gets the least harmful plan found within that percentage of the attention
    scores. `distill` is the minutes to train learned features for, and adapters of `rank` if that is above 0.
    The file `checkpoint` keeps that work, and a later call resumes from it.

    For a classifier, `text` lists at least 20 texts or pairs of them, which are cut to `context` tokens; or
    images or their paths, and then `tokenizer` is the image processor. At most `max_loss` percent of the
    predictions change (by default 1).

    Quality is checked on data that calibration did not use. No weight changes, and after an error the model
    is as it was.
    """
    check_predicts_tokens(model)
    family, goal = family_of(model.config), conversion.goal_for(model.config, max_loss, max_work)
    if checkpoint is not None and distill is None:
        raise ValueError("a checkpoint keeps the work of distilling: give its minutes as well")
    training = distillation.training_for(distill, rank, None if checkpoint is None else Path(checkpoint))
    distillation.check_family(model.config, goal, training)
    if family.takes == "images" and context is not None:
        raise ValueError("an image's tokens follow from the processor's size: leave context unset")
    if family.takes == "text":
        check_vocabulary(model.config, tokenizer)
    if family.causal or context is not None:
        context = check_context(model.config, context)
    if family.causal and context:
        wanted = distillation.stretches_wanted(context, goal, training)
        stretches = cut(tokenizer, text, context, wanted, shuffle=bool(training))
        plan = distillation.find_plan(model, tokenizer, stretches, goal, training, lambda *_: None)
    else:
        assert goal.max_loss is not None
        classifiers.check_classifies(type(model).__name__, model.config)
        if isinstance(text, str):
            raise TypeError("a classifier's data must be a list of examples, not one string")
        sets = deal(len(text), (classifiers.CALIBRATION, classifiers.CHECK), classifiers.FEWEST)
        first, second = ([text[number] for number in own] for own in sets)
        feeder = Feeder(tokenizer, model.config, context)
        plan = classifiers.find_plan(model, feeder, first, second, goal.max_loss, lambda *_: None)
    install(model, plan)
    return model
