"""Convert or evaluate a model that is given by its name or folder."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from twinyoke.headplan.plan import PLAN_FILE, read_plan
from twinyoke.io.text import bundled_text

from . import pipeline, saving
from .evaluate import classifiers, language
from .evaluate.corpus import cut
from .evaluate.examples import Feeder, deal
from .evaluate.probe_kinds import ALL_KINDS
from .evaluate.probes import probe_samples
from .evaluate.questions import question_samples
from .evaluate.report import (
    Report,
    classifier_report,
    describe,
    language_report,
    variants_of,
    warn_if_no_probe_is_answered,
)
from .evaluate.running import check_logits
from .families import check_context, family_of, token_limit
from .identity import checkpoint_fingerprint
from .loading import StoredModel, open_model
from .pipeline import Data, Options
from .progress import Progress
from .saving import plan_of

DEFAULT_CONTEXT = 4096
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
    pipeline.check_options(config, options)
    has_data = bool(data.sources or data.questions or data.examples)
    if family_of(config).causal:
        options = dataclasses.replace(options, context=_context_for(config, options.context, DEFAULT_CONTEXT))
        if has_data or not options.lossless:
            data = _with_text(data, progress)
    job = pipeline.prepare(config, stored.class_name, stored.processor, data, options, reports=True)
    most = 1 if family_of(config).causal else pipeline.UNSEEN_EXAMPLES
    evaluation = _Evaluation(stored, data, options.context, most) if options.lossless and has_data else None
    weights = stored.files.weight_files(config)
    side_files, others = stored.files.side_files()
    files = list(dict.fromkeys([*side_files, *weights]))
    if left_out := [name for name in others if stored.files.folder / name not in weights]:
        progress.tell(f"These are not copied, since the model does not need them: {', '.join(left_out)}")
    saving.check_destination(out, sum(path.stat().st_size for path in files) + _PLAN_BYTES)

    model = open_model(stored)
    fingerprint = checkpoint_fingerprint(weights)
    if checkpoint:
        progress.tell(f"{'Resuming from' if checkpoint.exists() else 'Keeping a checkpoint in'} {checkpoint}")
    report, plan = pipeline.run(model, job, progress), plan_of(model)
    assert plan
    if options.lossless:
        report = evaluation.run(model, progress) if evaluation else describe(model, plan, options.context)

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
    """Take at `most` this many samples of text, or examples for a classifier."""
    if family_of(stored.config).causal:
        path = stored.files.file(PLAN_FILE) if stored.has_plan else None
        conversion = read_plan(path)[0].conversion if path else None
        context = _context_for(stored.config, context, conversion.context if conversion else DEFAULT_CONTEXT)
        data = _with_text(data, progress)
    evaluation = _Evaluation(stored, data, context, most)
    return evaluation.run(open_model(stored), progress)


def _context_for(config: Any, given: int | None, default: int) -> int:
    return min(default, token_limit(config)) if given is None else check_context(config, given)


def _with_text(data: Data, progress: Progress) -> Data:
    if data.sources:
        return data
    progress.tell("No --text given: using the English help text that ships with Python (pydoc_data)")
    return dataclasses.replace(data, sources=[[bundled_text()]], name="Python's help text")


class _Evaluation:
    """The constructor checks the data, so that bad data is refused before the weights are read."""

    def __init__(self, stored: StoredModel, data: Data, context: int | None, most: int | None) -> None:
        config, processor, self._context = stored.config, stored.processor, context
        if family_of(config).causal:
            assert context and most
            (texts,) = cut(processor, data.sources, context, [most], name=data.name)
            questions = question_samples(processor, data.questions, token_limit(config))
            self._samples = [*texts, *probe_samples(processor, texts, ALL_KINDS, "evaluate"), *questions]
        else:
            classifiers.check_classifies(stored.class_name, config)
            limit = None if context is None else check_context(config, context)
            self._feeder = Feeder(processor, config, limit)
            (chosen,) = deal(len(data.examples), [most or len(data.examples)], 1)
            self._data = data.pick(sorted(chosen))
            self._context = self._feeder.tokens(self._data.examples)

    def run(self, model: PreTrainedModel, progress: Progress) -> Report:
        assert self._context
        plan = plan_of(model)
        progress.start("Measuring")
        if family_of(model.config).causal:
            check_logits(model)
            figures = language.measure(model, variants_of(plan), self._samples, progress)
            warn_if_no_probe_is_answered(report := language_report(model, plan, self._context, figures))
            return report
        variants, data = {"before": None} | ({"after": plan} if plan else {}), self._data
        found = classifiers.measure(model, variants, self._feeder, data.examples, data.labels, progress)
        return classifier_report(model, plan, self._context, found)
