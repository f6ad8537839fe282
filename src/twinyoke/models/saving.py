"""Write a model's plan beside its weights, for `save`, `convert` and the model's `save_pretrained`."""

import dataclasses
import errno
import functools
import hashlib
import inspect
import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from twinyoke.files import temporary_sibling, write_atomically
from twinyoke.headplan.plan import PLAN_FILE, Digests, ModelPlan, plan_text
from twinyoke.runtime import recording

from . import mapped
from .adapters import ADAPTER_FILES
from .engine.dispatch import captured_part, dispatcher_of
from .families import layers_of
from .identity import Checksums, checkpoint_fingerprint, identity_of
from .learned import write_weights
from .marking import mark
from .repository import Repository
from .smoothing import write_smoothing
from .subclassing import stock_class

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
CHECKSUMS = "twinyoke_checksums"
"""The attribute of a model whose plan was checked against a budget."""
IS_ROUNDED = "twinyoke_is_rounded"
"""The attribute of a model that was loaded in a dtype which may not hold its stored weights."""


def plan_of(model: PreTrainedModel) -> ModelPlan | None:
    first = getattr(layers_of(model)[0].attention, "twinyoke", None)
    return first.whole if first else None


def unchecked(plan: ModelPlan, reason: str) -> ModelPlan:
    """The plan's heads alone, for weights other than those that its budget and formats were measured with."""
    if plan.conversion or plan.formats:
        lost = "its checked budget and its int8" if plan.formats else "its checked budget"
        recording.note(
            f"the plan keeps its heads and loses {lost}, because {reason}: convert again", logging.WARNING
        )
    return dataclasses.replace(plan, conversion=None, formats={}, smoothing={})


def plan_that_holds(model: PreTrainedModel, state: Mapping[str, Tensor] | None = None) -> ModelPlan | None:
    """The model's plan, without what a change to its weights has voided. `state` replaces their values."""
    plan, dispatcher = plan_of(model), dispatcher_of(part := captured_part(model))
    checksums: Checksums | None = vars(model).get(CHECKSUMS)
    if plan and checksums and (name := checksums.first_change(model, state)):
        return unchecked(plan, f"{name} has changed")
    return dispatcher.plan_that_holds(part) if plan and dispatcher and not checksums else plan


def plan_to_save(model: PreTrainedModel, state: Mapping[str, Tensor] | None = None) -> ModelPlan | None:
    plan = plan_that_holds(model, state)
    if plan and vars(model).get(IS_ROUNDED):
        return unchecked(plan, "loading has rounded the weights")
    return plan


def why_not_loadable(model: PreTrainedModel) -> str | None:
    """Why `load` could not rebuild the model from what it saves."""
    stock = stock_class(model)
    if stock != getattr(transformers, stock.__name__, object):
        return f"{stock.__name__} is not one of transformers' own classes"
    if getattr(model, "_hf_peft_config_loaded", False):
        return "it has an adapter: merge that into its weights first"
    with torch.device("meta"), mapped.unread():
        config = type(model.config).from_dict(model.config.to_dict())
        missing = dict(stock(config).named_parameters()).keys() - dict(
            model.named_parameters(remove_duplicate=False)
        )
    if missing:
        return f"its {min(missing)} is missing, or wrapped as by an adapter; if so, merge it first"
    return None


def fingerprint_of(files: Repository, config: Any = None) -> str:
    """Of a folder's weights, and of its adapter if it has one."""
    fingerprint = checkpoint_fingerprint(files.weight_files(config))
    for path in filter(None, map(files.file, ADAPTER_FILES)):
        fingerprint = hashlib.sha256(fingerprint.encode() + path.read_bytes()).hexdigest()
    return fingerprint


def write_plan(model: PreTrainedModel, plan: ModelPlan, folder: Path, fingerprint: str | None = None) -> None:
    """`folder` has the model's config and weights. By default the fingerprint is of those."""
    try:
        mark(folder, model.config.model_type)  # First, so that a failure below leaves a folder that stops.
    except BaseException:
        (folder / CONFIG_NAME).unlink(missing_ok=True)
        raise
    if plan.conversion or plan.formats:
        fingerprint = fingerprint or fingerprint_of(Repository(folder))
    digests = Digests(write_weights(plan.learned, folder), write_smoothing(plan, folder), fingerprint)
    write_atomically(folder / PLAN_FILE, plan_text(plan, identity_of(model), digests).encode())


def config_members(stock: Any) -> dict[str, Any]:
    """For a converted model's config. Scripts often save it again, and the mark must stay."""

    @functools.wraps(stock.save_pretrained)
    def save_pretrained(config: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        stock.save_pretrained(config, save_directory, *args, **kwargs)
        if Path(save_directory, PLAN_FILE).exists():
            mark(Path(save_directory), config.model_type)

    return {"save_pretrained": save_pretrained}


def members(stock: Any) -> dict[str, Any]:
    """For a converted model. `push_to_hub` and Trainer's checkpoints go through `save_pretrained` too.

    Learned weights go into the model's files as well as their own, since Trainer restores a model from those.
    """
    signature = inspect.signature(stock.save_pretrained)

    @functools.wraps(stock.save_pretrained)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
        call = signature.bind(model, *args, **kwargs)
        call.apply_defaults()
        given, folder = call.arguments, Path(call.arguments["save_directory"])
        reason = why_not_loadable(model)
        if given["variant"] or given.get("distributed_checkpoint"):
            reason = "it is saved as a variant or a distributed checkpoint"
        plan = plan_to_save(model, given["state_dict"])
        if plan is None or reason or folder.is_file():
            recording.note(
                f"the model is saved without a plan, because {reason or 'it has none'}", logging.WARNING
            )
            stock.save_pretrained(*call.args, **call.kwargs)
            return
        pushes, given["push_to_hub"] = given["push_to_hub"], False  # Not before the plan is there.
        stock.save_pretrained(*call.args, **call.kwargs)
        if getattr(model, "should_save_on_this_rank", bool)(given["is_main_process"]):
            write_plan(model, plan, folder)
            if pushes:
                options = {"repo_id": folder.name, **given["kwargs"]}
                model.push_to_hub(token=given["token"], max_shard_size=given["max_shard_size"], **options)

    return {"save_pretrained": save_pretrained}


def check_destination(folder: Path, size: int = 0) -> Path:
    """The real path of `folder`, if a model of `size` bytes can be saved there."""
    path = folder.resolve()
    if path.exists():
        if not path.is_dir():
            raise FileExistsError(f"{folder} is a file; name a new or empty folder")
        if other := next(path.iterdir(), None):
            raise FileExistsError(
                f"{folder} already holds other files ({other.name}); name a new or empty folder"
            )
        if path == Path.cwd().resolve() or os.path.ismount(path):
            raise FileExistsError(
                f"{folder} is in use and cannot be replaced in one step; name a new folder in it"
            )
    parent = next(ancestor for ancestor in path.parents if ancestor.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise PermissionError(f"cannot create {folder}: {parent} is not a folder that can be written to")
    if (free := shutil.disk_usage(parent).free) < size:
        raise OSError(f"{folder} needs {size / 1e6:,.1f} MB, and its disk has {free / 1e6:,.1f} MB free")
    return path


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder that takes the place of `folder` if all goes well, and otherwise is removed."""
    destination = check_destination(folder)
    staging = temporary_sibling(destination)
    try:
        staging.mkdir(parents=True)
        yield staging
        # Neither call touches a folder that has gained files in the meantime.
        if destination.exists():
            shutil.copymode(destination, staging)
            destination.rmdir()
        staging.rename(destination)
    except Exception as error:
        # safetensors and tokenizers raise errors of their own, with the system's number in the text.
        found = re.search(r"\(os error (\d+)\)", str(error))
        number, name = (
            int(found[1]) if found else getattr(error, "errno", None),
            getattr(error, "filename", None),
        )
        if number and (number in _NO_ROOM or not name or Path(name).is_relative_to(staging)):
            raise OSError(number, os.strerror(number), str(folder)) from error
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
