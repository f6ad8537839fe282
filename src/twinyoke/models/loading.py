"""Open a model by its name or folder, and choose the device and dtype to run it in."""

from typing import Any, NamedTuple

import torch
from transformers import AutoModel, AutoTokenizer, PreTrainedModel

# In transformers 5.17 the top-level name asks for torchvision, although Pillow is enough.
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.utils import CONFIG_NAME, logging
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from twinyoke.devices.torch_device import usable_device
from twinyoke.headplan.plan import PLAN_FILE, Conversion, read_plan

from .families import check_vocabulary, family_of, names_a_causal_lm
from .marking import is_marked, stock_config
from .repository import Repository
from .stock import default_dtype, read_config
from .storage import load_from
from .tasks import sentence_models
from .tasks.embedder import Embedder
from .tasks.finding import task_for
from .tasks.task import Task

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


class Hardware(NamedTuple):
    device: torch.device
    dtype: torch.dtype


class StoredModel(NamedTuple):
    """A model whose weights have not been read yet. This much is enough to refuse bad input."""

    files: Repository
    config: Any
    processor: Any
    """The tokenizer, or the image processor."""
    hardware: Hardware
    has_plan: bool
    conversion: Conversion | None
    task: type[Task] | None
    """None for a language model."""
    kind: str | None
    """The class of sentence-transformers that the folder is for, if any."""

    @property
    def name(self) -> str:
        return self.files.name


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
    logging.disable_progress_bar()
    files = Repository(name)
    found = _read_config(files)
    config, is_converted = stock_config(found), is_marked(found)
    path = files.file(PLAN_FILE)
    has_plan, is_unmarked = is_converted or bool(path), bool(path) and not is_converted
    _check_supported(files, config, is_unmarked)
    conversion = read_plan(path)[0].conversion if path else None
    # A budget without a task was checked on the model's own head, whatever modules the folder has.
    kind = None if is_unmarked or (conversion and not conversion.task) else sentence_models.kind_in(files)
    class_name = str((config.architectures or [config.model_type])[0])
    task = task_for(config, class_name, is_unmarked or names_a_causal_lm(config), kind)
    processor, hardware = _read_processor(files, config), choose_hardware(device, dtype, config)
    return StoredModel(files, config, processor, hardware, has_plan, conversion, task, kind)


def _read_config(files: Repository) -> Any:
    if not (path := files.folder / CONFIG_NAME).is_file():
        raise FileNotFoundError(f"{files.name} is not a model folder: there is no {path}")
    # transformers and tokenizers raise exceptions of every class for a damaged file.
    try:
        return read_config(files, {})[0]
    except Exception as error:
        raise ValueError(f"cannot read the config of {files.name}: {' '.join(str(error).split())}") from None


def _check_supported(files: Repository, config: Any, is_unmarked: bool) -> None:
    """Refuse what would load as another model. A folder with a plan and no mark has always loaded so."""
    name = files.name
    family_of(config)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name} is quantized, and the commands need weights in floating point")
    if is_unmarked:
        return
    # Phi-3's checkpoints still name the code that has since become transformers' own.
    if getattr(config, "auto_map", None) and config.architectures != ["Phi3ForCausalLM"]:
        raise ValueError(f"{name} has model code of its own (auto_map), and the commands never run such code")
    if files.file(ADAPTER_CONFIG_NAME):
        raise ValueError(f"{name} has an adapter: merge it into the weights first")


def _read_processor(files: Repository, config: Any) -> Any:
    takes_images, name = family_of(config).takes == "images", files.name
    what, loader = ("image processor", AutoImageProcessor) if takes_images else ("tokenizer", AutoTokenizer)
    missing = f"{name} has no usable {what}; pass tokenizer= to twinyoke.models.save, or copy its files in"
    options = files.hub_options | ({} if takes_images else {"config": config})
    try:
        processor = loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:
        raise ValueError(f"{missing} ({' '.join(str(error).split())})") from None
    if not takes_images:
        if processor.init_kwargs.get("auto_map") and not files.file(PLAN_FILE):
            raise ValueError(f"{name} has tokenizer code of its own (auto_map), which the commands never run")
        if len(processor) <= len(processor.all_special_ids):
            raise ValueError(missing)
        check_vocabulary(config, processor)
    return processor


def open_model(stored: StoredModel) -> PreTrainedModel:
    """Read the weights, and apply the plan if there is one."""
    auto_class, options = AutoModel if stored.task is Embedder else None, {"dtype": stored.hardware.dtype}
    model: PreTrainedModel = load_from(stored.files, options, auto_class, original=not stored.has_plan)
    model.to(stored.hardware.device)
    return model
