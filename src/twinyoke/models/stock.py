"""Load the original model from a `Repository`: its config, its class and its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME

from twinyoke.kernels.cpu.target import host_target
from twinyoke.runtime import recording

from . import mapped
from .families import family_of, names_a_causal_lm
from .marking import is_marked
from .repository import Repository
from .wrappers import is_multimodal

_INERT = {
    "trust_remote_code",
    "tqdm_class",
    "use_safetensors",
    "low_cpu_mem_usage",
    "_from_auto",
    "_from_pipeline",
}
"""Options of `from_pretrained` that change nothing about a model from safetensors in a folder."""


def read_config(files: Repository, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config, which may be a marked one, as the `options` change it; and the other options."""
    options = {key: value for key, value in options.items() if value is not None and key not in _INERT}
    if isinstance(source := options.pop("config", files.folder), PreTrainedConfig):
        return source, options
    kept = {
        key: options.pop(key) for key in ("dtype", "torch_dtype", "quantization_config") if key in options
    }
    config, options = AutoConfig.from_pretrained(
        source, return_unused_kwargs=True, trust_remote_code=False, **options
    )
    config.name_or_path = files.name
    return config, options | kept


def class_of(config: Any, name: str, auto_class: Any = None, has_plan: bool = True) -> Any:
    """The class that `auto_class` has for a config, which may be marked; or else the one that was saved.

    A decoder that has a plan and no mark is from before any other head could be saved.
    """
    family, stock_type = family_of(config), transformers.CONFIG_MAPPING[config.model_type]
    family.import_offline()
    saved = (vars(config).get("twinyoke", {}).get("architectures") or config.architectures or [None])[0]
    is_language_model = names_a_causal_lm(config) or (has_plan and not is_marked(config))
    if auto_class is None and family.causal and is_language_model:
        auto_class = AutoModelForCausalLM
    # That class might load the text model alone, whose modules have other names than the plan's.
    if auto_class is AutoModelForCausalLM and is_multimodal(config):
        auto_class = transformers.AutoModelForImageTextToText
    if auto_class or saved is None:
        return (auto_class or transformers.AutoModel)._model_mapping[stock_type]
    found = getattr(transformers, saved, None)
    if getattr(found, "config_class", None) is not stock_type:
        raise ValueError(f"{name} is a {saved}, which is not one of transformers' {config.model_type} models")
    return found


def default_dtype(device: torch.device, stored: torch.dtype | None) -> torch.dtype:
    # Every CPU multiplies float32 quickly. GPUs that lack bfloat16 overflow in float16 on many models.
    if device.type != "cuda":
        return torch.float32
    if stored == torch.float16:
        return torch.float16
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float32


def first_device(device_map: Any) -> torch.device:
    """The first accelerator that `from_pretrained` will use, or else the CPU."""
    if device_map is None:
        return torch.get_default_device()
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    return torch.device(next((place for place in places if str(place) not in ("cpu", "disk")), "cpu"))


def load_stock(
    files: Repository, model_class: Any, config: Any, options: dict[str, Any], *, may_map: bool = False
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """The model, and transformers' lists of the weights that it could not load."""
    paths = [path for path in files.weight_files(config) if path.suffix == ".safetensors"]
    if (own_adapter := files.file(ADAPTER_CONFIG_NAME)) and not files.file(ADAPTER_SAFE_WEIGHTS_NAME):
        raise FileNotFoundError(f"{files.name} has an adapter, but no {ADAPTER_SAFE_WEIGHTS_NAME}")
    has_settings = files.file(GENERATION_CONFIG_NAME)
    # By default transformers looks for kernels on the Hub, and would run them.
    common = {
        "config": config,
        "use_kernels": False,
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,
    }
    with _reading_weights(files.name):
        loaded = None
        if may_map and _can_map(model_class, config, options) and not own_adapter:
            settings = GenerationConfig.from_pretrained(files.folder) if has_settings else None
            loaded = _load_mapped(
                model_class, paths, settings or GenerationConfig.from_model_config(config), common
            )
        if loaded is None:
            if may_map:
                recording.note(
                    "load reads every weight now, because this model or these options cannot map them"
                )
            loaded = model_class.from_pretrained(files.folder, **common | options, use_safetensors=True)
    model, found = loaded
    if own_adapter and not getattr(model, "_hf_peft_config_loaded", False):
        raise ValueError(f"{files.name} has an adapter, which needs peft: pip install peft")
    model.name_or_path = model.config.name_or_path = files.name
    return model, found


def check_whole(name: str, model: PreTrainedModel, found: dict[str, Any], *, has_new_head: bool) -> None:
    """transformers fills what it could not load with random numbers. That suits only a new head."""
    unusable = {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}
    if has_new_head:
        base = "" if model.base_model is model else f"{model.base_model_prefix}."
        unusable = {key for key in unusable if key.startswith(base) and "pooler" not in key}
    if unusable:
        raise ValueError(
            f"the weights of {name} do not match its config: {len(unusable)} are missing or have "
            f"another shape, such as {min(unusable)}"
        )


def has_adapter(options: dict[str, Any]) -> bool:
    return "_adapter_model_path" in options.get("adapter_kwargs", {})


def _can_map(model_class: Any, config: Any, options: dict[str, Any]) -> bool:
    """Whether it is a language model, and the options ask for no more than float32 on the CPU."""
    dtype, device_map = options.get("dtype") or options.get("torch_dtype"), options.get("device_map")
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    return (
        family_of(config).causal
        and model_class.can_generate()
        and dtype in (torch.float32, "float32")
        and first_device(device_map).type == "cpu"
        and "disk" not in places
        and options.keys() <= {"dtype", "torch_dtype", "device_map", "adapter_kwargs", "attn_implementation"}
        and not (has_adapter(options) or getattr(config, "quantization_config", None))
        and bool(host_target())
    )


@torch.inference_mode(False)
def _load_mapped(
    model_class: Any, paths: list[Path], settings: GenerationConfig, common: dict[str, Any]
) -> Any:
    """With its matrices left in their files. None if the checkpoint does not allow that."""
    state, sources = mapped.map_files(paths)
    if getattr(common["config"], "tie_word_embeddings", False):
        mapped.drop_copies(state, sources, getattr(model_class, "_tied_weights_keys", None) or {})
    loaded = model_class.from_pretrained(
        None, state_dict=state, generation_config=settings, dtype=torch.float32, **common
    )
    is_whole = not any(".experts." in key for key in loaded[1]["unexpected_keys"])
    return loaded if is_whole and mapped.adopt(loaded[0], sources) else None


@contextmanager
def _reading_weights(name: str) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ValueError(f"the weights of {name} are damaged: {error}") from None
