"""Open a model by its name or folder, and choose the device and dtype to run it in."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoImageProcessor, AutoTokenizer, PreTrainedModel
from transformers.utils import logging

from twinyoke.devices.torch_device import usable_device
from twinyoke.headplan.plan import PLAN_FILE

from .families import check_vocabulary, family_of
from .storage import default_dtype, load, load_stock

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


class Hardware(NamedTuple):
    device: torch.device
    dtype: torch.dtype


class StoredModel(NamedTuple):
    """A model whose weights have not been read yet. This much is enough to refuse bad input."""

    name: str
    config: Any
    processor: Any
    """The tokenizer, or the image processor."""
    hardware: Hardware

    @property
    def class_name(self) -> str:
        return str((self.config.architectures or [self.config.model_type])[0])


def default_device() -> str:
    """CUDA alone, since on other accelerators a converted model has only the slow portable path."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def choose_hardware(device: str | None, dtype: str | None, config: Any) -> Hardware:
    """`config` is that of the model to run, if there is one."""
    place = usable_device(default_device() if device is None else device.lower())
    if dtype is None:
        return Hardware(place, default_dtype(place, config and config.dtype))
    name = _DTYPES.get(dtype.lower(), dtype.lower())
    if name not in _DTYPES.values():
        raise ValueError(f"--dtype must be one of {', '.join(_DTYPES.values())}, not {dtype!r}")
    return Hardware(place, getattr(torch, name))


def open_stored(name: str, device: str | None, dtype: str | None) -> StoredModel:
    config = _read_config(name)
    return StoredModel(name, config, _read_processor(name, config), choose_hardware(device, dtype, config))


def _read_config(name: str) -> Any:
    logging.disable_progress_bar()
    path = Path(name)
    is_local = path.exists() or path.is_absolute() or name.startswith(".")
    if is_local and not (path / "config.json").is_file():
        raise FileNotFoundError(f"{name} is not a model folder: there is no {path / 'config.json'}")
    # transformers and tokenizers raise exceptions of every class for a damaged file.
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        folder = "" if is_local else "there is no such folder, and as a model's name: "
        raise ValueError(
            f"cannot read the config of {name}: {folder}{' '.join(str(error).split())}"
        ) from None
    family_of(config)  # Refuses an architecture that is not supported.
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name} is quantized, and the commands need weights in floating point")
    return config


def _read_processor(name: str, config: Any) -> Any:
    takes_images = family_of(config).takes == "images"
    what, loader = ("image processor", AutoImageProcessor) if takes_images else ("tokenizer", AutoTokenizer)
    missing = f"{name} has no usable {what}; pass tokenizer= to twinyoke.models.save, or copy its files in"
    try:
        processor = loader.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"{missing} ({' '.join(str(error).split())})") from None
    if not takes_images:
        if len(processor) <= len(processor.all_special_ids):
            raise ValueError(missing)
        check_vocabulary(config, processor)
    return processor


def open_model(name: str, device: torch.device | str, dtype: torch.dtype | str) -> PreTrainedModel:
    """Read the weights, and apply the folder's plan if it has one."""
    model = (load if (Path(name) / PLAN_FILE).exists() else load_stock)(name, dtype=dtype)
    model.to(device)
    return model
