"""A converted model on disk: a normal Hugging Face folder, plus the plan."""

import dataclasses
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.utils.hub import cached_file

from twinyoke.files import temporary_sibling
from twinyoke.headplan.plan import PLAN_FILE, Digests, Identity, plan_text, read_plan
from twinyoke.kernels.cpu.target import host_target
from twinyoke.runtime import recording

from . import mapped
from .engine.dispatch import dispatcher_of
from .families import FAMILIES, check_predicts_tokens, head_counts, layers_of
from .integration import install, plan_of
from .learned import read_weights, set_aside, write_weights
from .smoothing import read_smoothing, write_smoothing

_REPORTING = {"output_loading_info": True, "ignore_mismatched_sizes": True}
"""With these, `from_pretrained` lists the weights that it could not load, and `_checked` refuses them."""
_NORM_WEIGHTS = 64


def save(model: PreTrainedModel, folder: str | os.PathLike[str], *, tokenizer: Any = None) -> None:
    """Write `model` and its plan to `folder`, which must be new or empty. All is written, or nothing.

    With its tokenizer or image processor, the folder also serves `twinyoke generate` and `twinyoke evaluate`.
    """
    check_predicts_tokens(model)
    plan = plan_of(model)
    if plan is None:
        raise ValueError("this model has no plan to save: call apply or convert first")
    destination = check_destination(Path(folder))
    if (
        plan.formats
        and (dispatcher := dispatcher_of(model))
        and not dispatcher.plan_that_holds(model).formats
    ):
        plan = dataclasses.replace(plan, formats={}, smoothing={})
    destination.parent.mkdir(parents=True, exist_ok=True)
    staging = temporary_sibling(destination)
    try:
        with set_aside(model):
            model.save_pretrained(staging)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
        digests = Digests(write_weights(plan.learned, staging), write_smoothing(plan, staging))
        (staging / PLAN_FILE).write_text(plan_text(plan, identity_of(model), digests), encoding="utf-8")
        # Neither call touches a folder that has gained files in the meantime.
        if destination.exists():
            shutil.copymode(destination, staging)
            destination.rmdir()
        staging.rename(destination)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def check_destination(folder: Path) -> Path:
    """The real path of `folder`, if a model can be saved there."""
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
    return path


def load(folder: str | os.PathLike[str], **options: Any) -> PreTrainedModel:
    """The model in `folder`, with its plan applied. `options` go to `from_pretrained`.

    Unless they give a dtype, it is the one that the commands use on that device: on a CPU, float32.
    """
    path = Path(folder) / PLAN_FILE
    if not path.is_file():
        cause = f"it has no {PLAN_FILE}" if Path(folder).is_dir() else "there is no such folder"
        raise FileNotFoundError(f"{folder} is not a converted model: {cause}")
    plan, made_for, digests = read_plan(path)
    if options.get("dtype") is None and options.get("torch_dtype") is None:
        stored = AutoConfig.from_pretrained(folder, trust_remote_code=False).dtype
        options["dtype"] = default_dtype(_first_device(options.get("device_map")), stored)
    model = _load_mapped(str(folder)) if _can_map(options) else None
    if model is None:
        recording.note("load reads every weight now, because this model or these options cannot map them")
        model = load_stock(str(folder), **options)
    for field, found in identity_of(model):
        if field != "first_norm" and found != (
            wanted := getattr(made_for, field)
        ):  # It depends on the dtype.
            difference = f"{field} is {wanted} there and {found} here"
            cause = "its weights differ" if field == "fingerprint" else difference
            raise ValueError(f"the plan {path} was made for another model: {cause}")
    if digests.weights:
        plan = dataclasses.replace(plan, learned=read_weights(Path(folder), digests.weights, model))
    if digests.smoothing:
        plan = dataclasses.replace(plan, smoothing=read_smoothing(Path(folder), digests.smoothing))
    install(model, plan)
    return model


def _can_map(options: dict[str, Any]) -> bool:
    """Whether the options ask for no more than float32 on the CPU."""
    dtype, device_map = options.get("dtype") or options.get("torch_dtype"), options.get("device_map")
    others = options.keys() - {"dtype", "torch_dtype", "device_map", "local_files_only", "use_safetensors"}
    is_on_cpu = (
        not isinstance(device_map, dict) and _first_device(device_map).type == "cpu" and device_map != "disk"
    )
    return dtype in (torch.float32, "float32") and not others and is_on_cpu and bool(host_target())


@torch.inference_mode(False)
def _load_mapped(name: str) -> PreTrainedModel | None:
    """A language model whose matrices stay in their files. None if the folder does not allow that."""
    folder, config = Path(name), AutoConfig.from_pretrained(name, trust_remote_code=False)
    files, index = [folder / "model.safetensors"], folder / "model.safetensors.index.json"
    if not files[0].is_file() and index.is_file():
        files = [folder / file for file in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    if _class_of(name) is not AutoModelForCausalLM or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    if not all(file.is_file() for file in files) or getattr(config, "quantization_config", None):
        return None
    has_settings = (folder / "generation_config.json").is_file()
    settings = (
        GenerationConfig.from_pretrained(name) if has_settings else GenerationConfig.from_model_config(config)
    )
    with _reading_weights(name):
        state, sources = mapped.map_files(files)
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    loaded = model_class.from_pretrained(
        None, config=config, state_dict=state, generation_config=settings, dtype=torch.float32, **_REPORTING
    )
    model = _checked(name, *loaded)
    model.name_or_path = model.config.name_or_path = name
    return model if mapped.adopt(model, sources) else None


def default_dtype(device: torch.device, stored: torch.dtype | None) -> torch.dtype:
    # Every CPU multiplies float32 quickly. GPUs that lack bfloat16 overflow in float16 on many models.
    if device.type != "cuda":
        return torch.float32
    if stored == torch.float16:
        return torch.float16
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float32


def _first_device(device_map: Any) -> torch.device:
    """The first accelerator that `from_pretrained` will use, or else the CPU."""
    if device_map is None:
        return torch.get_default_device()
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    return torch.device(next((place for place in places if str(place) not in ("cpu", "disk")), "cpu"))


def _class_of(name: str) -> Any:
    """An encoder comes with the head that it was saved with."""
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type not in FAMILIES or FAMILIES[config.model_type].causal:
        return AutoModelForCausalLM
    saved = (config.architectures or ["AutoModel"])[0]
    found = getattr(transformers, saved, None)
    if saved != "AutoModel" and getattr(found, "config_class", None) is not type(config):
        raise ValueError(f"{name} is a {saved}, which is not one of transformers' {config.model_type} models")
    return found


def load_stock(name: str, **options: Any) -> PreTrainedModel:
    """From safetensors only: pickles can run code."""
    with _reading_weights(name):
        loaded: Any = _class_of(name).from_pretrained(
            name, **{"use_safetensors": True, **options}, **_REPORTING
        )
    return _checked(name, *loaded)


@contextmanager
def _reading_weights(name: str) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ValueError(f"the weights of {name} are damaged: {error}") from None


def _checked(name: str, model: Any, found: dict[str, Any]) -> PreTrainedModel:
    # transformers fills these with random numbers.
    if unusable := {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}:
        raise ValueError(
            f"the weights of {name} do not match its config: {len(unusable)} are missing or have "
            f"another shape, such as {min(unusable)}"
        )
    return cast(PreTrainedModel, model)


def is_stored_in(name: str, dtype: torch.dtype) -> bool:
    """Whether a model that has been loaded has all its weights in this 16-bit `dtype` on disk."""
    found = set()
    for path in Path(str(cached_file(name, "config.json"))).parent.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            found |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    return {name for name in found if "F" in name} == {"BF16" if dtype == torch.bfloat16 else "F16"}


def narrow_exactly(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Give the weights `dtype`, unless that would change any of them."""
    with set_aside(model):
        if all(torch.equal(weight.to(dtype).to(weight.dtype), weight) for weight in model.parameters()):
            torch.nn.Module.to(model, dtype)


@mapped.unread()
def identity_of(model: PreTrainedModel) -> Identity:
    layers = layers_of(model)
    heads, kv_heads = head_counts(model.config)
    # Signs survive a change of dtype, and embeddings are left alone by quantisation.
    sample = mapped.stored(next(model.get_input_embeddings().parameters()))
    signs = sample[:: max(1, len(sample) // 256)].cpu().signbit().numpy()
    norms = [
        x
        for name, x in layers[0].block.named_parameters()
        if name in ("input_layernorm.weight", "ln_1.weight")
    ]
    return Identity(
        model_type=model.config.model_type,
        layers=len(layers),
        heads=heads,
        kv_heads=kv_heads,
        fingerprint=hashlib.sha256(signs.tobytes()).hexdigest()[:16],
        first_norm=[
            x for weight in norms for x in mapped.stored(weight)[:_NORM_WEIGHTS].nan_to_num().tolist()
        ],
    )
