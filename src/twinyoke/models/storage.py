"""A converted model on disk: a Hugging Face folder, plus the plan."""

import dataclasses
import os
from pathlib import Path
from typing import Any, cast

import torch
from transformers import AutoModel, PreTrainedModel

from twinyoke.headplan.plan import PLAN_FILE, Digests, Identity, ModelPlan, read_plan

from . import adapters, saving, stock
from .identity import identity_of
from .integration import install
from .learned import WEIGHTS_FILE, read_weights, set_aside
from .marking import stock_config
from .repository import HUB_OPTIONS, Repository, is_path
from .smoothing import SMOOTHING_FILE, read_smoothing
from .subclassing import stock_class
from .tasks.sentence_models import transformer_in
from .wrappers import text_config, unwrapped

_ATTENTION_SETTINGS = ("rope_parameters", "sliding_window", "layer_types")
"""Users override these when loading, and a budget that was checked with other values does not hold."""


def save(model: torch.nn.Module, folder: str | os.PathLike[str], *, tokenizer: Any = None) -> None:
    """Write `model` and its plan to `folder`, which must be new or empty. All is written, or nothing.

    With its tokenizer or image processor, the folder also serves `twinyoke generate` and `twinyoke evaluate`.
    A model of sentence-transformers is written with its own tokenizer, its other modules and its prompts.
    """
    wrapper = transformer_in(model)
    inner = unwrapped(wrapper)
    if saving.plan_of(inner) is None:
        raise ValueError("this model has no plan to save: call apply or convert first")
    if reason := saving.why_not_loadable(inner) if wrapper is inner else adapters.why_not_storable(wrapper):
        raise ValueError(f"this model could not be loaded again, because {reason}")
    if wrapper is not model:
        if wrapper is not inner:
            raise ValueError(
                "this model could not be loaded again, because it has an adapter: merge that first"
            )
        with saving.staged(
            Path(folder)
        ) as staging:  # Its `save` calls `save_pretrained`, which adds the plan.
            cast(Any, model).save(str(staging), create_model_card=False)
        return
    plan = saving.plan_to_save(inner)
    assert plan
    with saving.staged(Path(folder)) as staging:
        with set_aside(inner):
            if wrapper is inner:
                stock_class(inner).save_pretrained(inner, staging)
            else:
                adapters.write_with_adapter(wrapper, staging)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
        saving.write_plan(inner, plan, staging)


def load(folder: str | os.PathLike[str], *, original: bool = False, **options: Any) -> PreTrainedModel:
    """The model in `folder`, or of that name on the Hub, with its plan applied; or with `original`, without.

    `options` go to `from_pretrained`. Unless they give a dtype, it is the one that the commands use on that
    device: on a CPU, float32. The original's is its checkpoint's.
    """
    return cast(PreTrainedModel, load_as(None, folder, options, original=original))


def load_as(
    auto_class: Any, name: str | os.PathLike[str], options: dict[str, Any], original: bool = False
) -> Any:
    """As `load`, in the class that `auto_class` has for the model, or with None in the one that was saved."""
    if not Path(name).is_dir() and (is_path(name) or "/" not in str(name) or Path(name).parent.is_dir()):
        raise FileNotFoundError(f"{name} is not a converted model: there is no such folder")
    files = Repository(name, **{key: options.pop(key) for key in HUB_OPTIONS if key in options})
    return load_from(files, options, auto_class, original)


def load_from(
    files: Repository, options: dict[str, Any], auto_class: Any = None, original: bool = False
) -> Any:
    path = None if original else files.file(PLAN_FILE)
    if path is None and not original:
        raise FileNotFoundError(f"{files.name} is not a converted model: it has no {PLAN_FILE}")
    stored = read_plan(path) if path else None
    wants_lists, may_differ = (
        options.pop(key, False) for key in ("output_loading_info", "ignore_mismatched_sizes")
    )
    config, options = stock.read_config(files, options)
    as_saved = stock.read_config(files, {})[0]
    changed = [
        x
        for x in _ATTENTION_SETTINGS
        if vars(text_config(config)).get(x) != vars(text_config(as_saved)).get(x)
    ]
    if stored and not options.keys() & {"dtype", "torch_dtype"}:
        options["dtype"] = stock.default_dtype(stock.first_device(options.get("device_map")), config.dtype)
    has_plan = bool(files.file(PLAN_FILE))
    saved_class = checked_class = stock.class_of(config, files.name, None, has_plan)
    if stored and stored[0].conversion and stored[0].conversion.task == "embedder":
        # Many embedders' configs name the head that they were pretrained with, and no longer use.
        checked_class = stock.class_of(config, files.name, AutoModel)
    model_class = stock.class_of(config, files.name, auto_class) if auto_class else checked_class
    config = stock_config(config)
    model, found = stock.load_stock(files, model_class, config, options, may_map=bool(stored))
    stock.check_whole(files.name, model, found, has_new_head=may_differ or model_class is not saved_class)
    if stored:
        plan = _completed(files, model, *stored)
        if model_class is not checked_class or found["mismatched_keys"]:
            plan = saving.unchecked(
                plan, f"it was checked with the head of the {checked_class.__name__} saved"
            )
        elif stock.has_adapter(options) or getattr(model, "hf_quantizer", None):
            plan = saving.unchecked(plan, "the model has an adapter or is quantized")
        elif files.file(adapters.ADAPTER_FILES[0]) and stored[2].checkpoint is None:
            plan = saving.unchecked(plan, "the model has an adapter")
        elif changed:
            plan = saving.unchecked(plan, f"it was checked with another {changed[0]}")
        elif stored[2].checkpoint not in (None, saving.fingerprint_of(files, config)):
            plan = saving.unchecked(plan, f"the weights in {files.name} have changed")
        install(model, plan)
        vars(model)[saving.IS_ROUNDED] = model.dtype not in (as_saved.dtype, torch.float32, torch.float64)
    return (model, found) if wants_lists else model


def _completed(
    files: Repository, model: PreTrainedModel, plan: ModelPlan, made_for: Identity, digests: Digests
) -> ModelPlan:
    """With its learned weights and smoothing constants, if it is this model's."""
    for field, found in identity_of(model):
        wanted = getattr(made_for, field)
        if found != wanted and field != "first_norm":  # That depends on the dtype.
            cause = (
                "its weights differ"
                if field == "fingerprint"
                else f"{field} is {wanted} there and {found} here"
            )
            raise ValueError(f"the plan in {files.name} was made for another model: {cause}")
    if digests.weights:
        files.file(WEIGHTS_FILE)
        plan = dataclasses.replace(plan, learned=read_weights(files.folder, digests.weights, model))
    if digests.smoothing:
        files.file(SMOOTHING_FILE)
        plan = dataclasses.replace(plan, smoothing=read_smoothing(files.folder, digests.smoothing))
    return plan
