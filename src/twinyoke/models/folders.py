"""Convert or evaluate a model that is given by its name or folder."""

import dataclasses
import functools
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from . import pipeline, saving
from .data import Data
from .evaluate import language, tasks
from .evaluate.corpus import cut
from .evaluate.probe_kinds import ALL_KINDS
from .evaluate.probes import probe_samples
from .evaluate.questions import question_samples
from .evaluate.report import (
    Report,
    describe,
    language_report,
    task_report,
    variants_of,
    warn_if_no_probe_is_answered,
)
from .evaluate.running import check_logits
from .families import check_context, family_of, token_limit
from .identity import checkpoint_fingerprint
from .loading import StoredModel, open_model
from .pipeline import Options
from .progress import Progress
from .saving import plan_of
from .tasks.finding import make_task, uses_modules
from .tasks.sentence_models import open_around
from .tasks.sets import evaluation_set, fitted_to, longest
from .tasks.task import Task

DEFAULT_CONTEXT = 4096
_DEFAULT_SAMPLES, _LOSSLESS_EXAMPLES = 2, 48
_REWRITTEN = ("config.json", "tokenizer_config.json", "preprocessor_config.json")
_PLAN_BYTES = 16 << 20
"""Room for a plan and its smoothing constants."""


def convert_folder(
    stored: StoredModel, out: Path, data: Data, options: Options, progress: Progress
) -> Report:
    """Distilling keeps its checkpoint beside `out`. A lossless conversion is measured only if it has data."""
    folder, config = saving.check_destination(out), stored.config
    checkpoint = folder.with_name(f"{folder.name}.checkpoint") if options.distill is not None else None
    options = dataclasses.replace(options, checkpoint=checkpoint)
    pipeline.check_options(config, stored.task, options)
    has_data = bool(data.sources or data.questions or data.examples)
    if stored.task is None:
        options = dataclasses.replace(options, context=_context_for(config, options.context, DEFAULT_CONTEXT))
    if has_data or not options.lossless:
        data = _with_text(data, progress)
    opened, job, evaluation = functools.cache(functools.partial(open_model, stored)), None, None
    if options.lossless and has_data:
        most = _LOSSLESS_EXAMPLES if data.examples else None if stored.task else 1
        evaluation = _evaluation(stored, opened, data, options.context, most)
    elif not options.lossless and stored.task:
        job = pipeline.task_job(_task_of(stored, opened, options.context), data, options)
    elif not options.lossless:
        job = pipeline.language_job(config, stored.processor, data, options, reports=True)
    weights = stored.files.weight_files(config)
    side_files, others = stored.files.side_files()
    files = list(dict.fromkeys([*side_files, *weights]))
    if left_out := [name for name in others if stored.files.folder / name not in weights]:
        progress.tell(f"These are not copied, since the model does not need them: {', '.join(left_out)}")
    saving.check_destination(out, sum(path.stat().st_size for path in files) + _PLAN_BYTES)

    model = opened()
    fingerprint = checkpoint_fingerprint(weights)
    if checkpoint:
        progress.tell(f"{'Resuming from' if checkpoint.exists() else 'Keeping a checkpoint in'} {checkpoint}")
    report, plan = pipeline.run(model, job, progress), plan_of(model)
    assert plan
    if options.lossless:
        report = evaluation(progress) if evaluation else describe(model, plan, options.context)

    with saving.staged(out) as staging:
        _copy(stored, files, weights, staging)
        saving.write_plan(model, plan, staging, fingerprint)
    if checkpoint and plan.learned:
        checkpoint.unlink(missing_ok=True)
    elif checkpoint:
        progress.tell(f"The plan uses nothing that was learned. {checkpoint} stays, to serve another budget")
    return report


def _copy(stored: StoredModel, files: list[Path], weights: list[Path], folder: Path) -> None:
    """Byte for byte, so that no weight is lost or rounded. Only the processor's settings are rewritten."""
    rewritten = [folder / name for name in _REWRITTEN]
    for path in files:
        copy = folder / path.relative_to(stored.files.folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        # Such a link stays a link, so that no private file becomes part of the folder.
        if stored.files.links_elsewhere(path) and path not in weights and copy not in rewritten:
            copy.symlink_to(path.resolve())
        else:
            shutil.copyfile(path, copy)
    if family_of(stored.config).takes == "images":
        stored.processor.save_pretrained(folder)  # It may have been given another size.
        return
    # Unless its class is named, AutoTokenizer goes by the model's type, which the folder's mark replaces.
    path, name = folder / "tokenizer_config.json", type(stored.processor).__name__
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    if settings.get("tokenizer_class") != name:
        path.write_text(json.dumps(settings | {"tokenizer_class": name}, indent=2), encoding="utf-8")


def evaluate_folder(
    stored: StoredModel, data: Data, context: int | None, most: int | None, progress: Progress
) -> Report:
    """Take at `most` this many samples of text, or examples."""
    converted_at = stored.conversion.context if stored.conversion else None
    if stored.task is None:
        context = _context_for(stored.config, context, converted_at or DEFAULT_CONTEXT)
    elif context is None and not data.examples:
        context = converted_at
    opened = functools.cache(functools.partial(open_model, stored))
    return _evaluation(stored, opened, _with_text(data, progress), context, most)(progress)


def _context_for(config: Any, given: int | None, default: int) -> int:
    return min(default, token_limit(config)) if given is None else check_context(config, given)


def _with_text(data: Data, progress: Progress) -> Data:
    if data.sources or data.examples:
        return data
    progress.tell("No --text given: using the English help text that ships with Python (pydoc_data)")
    return data.with_bundled_text()


def _task_of(stored: StoredModel, opened: Callable[[], PreTrainedModel], context: int | None) -> Task:
    """It reads the weights only for sentence-transformers, which cannot tokenize without them."""
    assert stored.task
    whole = None
    if stored.kind and uses_modules(stored.task, stored.kind):
        whole = open_around(opened(), stored.files, stored.kind)
    return make_task(stored.task, stored.config, stored.processor, context, whole)


def _evaluation(
    stored: StoredModel,
    opened: Callable[[], PreTrainedModel],
    data: Data,
    context: int | None,
    most: int | None,
) -> Callable[[Progress], Report]:
    """Checks the data now, so that bad data is refused before the work starts. The result measures."""
    if stored.task:
        task = fitted_to(_task_of(stored, opened, context), data)
        examples = evaluation_set(task, data, most)
        tokens = longest(task, [examples])

        def of_task(progress: Progress) -> Report:
            plan = plan_of(model := opened())
            progress.start("Measuring")
            variants = {"before": None} | ({"after": plan} if plan else {})
            return task_report(
                model, plan, task, tokens, tasks.measure(model, variants, task, examples, progress)
            )

        return of_task

    assert context
    tokenizer = stored.processor
    (texts,) = cut(tokenizer, data.sources, context, [most or _DEFAULT_SAMPLES], name=data.name)
    questions = question_samples(tokenizer, data.questions, token_limit(stored.config))
    samples = [*texts, *probe_samples(tokenizer, texts, ALL_KINDS, "evaluate"), *questions]

    def of_language_model(progress: Progress) -> Report:
        plan = plan_of(model := opened())
        progress.start("Measuring")
        check_logits(model)
        figures = language.measure(model, variants_of(plan), samples, progress)
        warn_if_no_probe_is_answered(report := language_report(model, plan, context, figures))
        return report

    return of_language_model
