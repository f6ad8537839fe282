"""The mark in a converted folder's config.json, which keeps transformers from running the original unnoticed.

The folder claims the model type "twinyoke". The Auto classes learn that type when `twinyoke.models` is
imported, by the user or, with `trust_remote_code=True`, by a few lines in the folder. Without either they
stop. A class such as `LlamaForCausalLM` ignores the type, so it is stopped by a name for the weights that it
rejects and prints.
"""

import copy
import json
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import CONFIG_NAME

from twinyoke.files import write_atomically

from .families import FAMILIES

MODEL_TYPE = "twinyoke"
FORMAT = 1
_MODULE = "twinyoke_config"
_MODULE_TEXT = '''"""twinyoke converted this model. Importing it lets transformers run the model's plan."""

try:
    from twinyoke.models.marking import ConvertedConfig
except ModuleNotFoundError as error:
    raise ImportError("twinyoke converted this model, and must be installed to run it") from error

__all__ = ["ConvertedConfig"]
'''
_ADVICE = (
    "twinyoke converted this model, and this class would run it without its plan. Load it with "
    "twinyoke.models.load(folder), or with an Auto class and trust_remote_code=True. "
    "For the original, use twinyoke.models.load(folder, original=True)"
)
_MARK = {
    "model_type": MODEL_TYPE,
    "auto_map": {"AutoConfig": f"{_MODULE}.ConvertedConfig"},
    "transformers_weights": _ADVICE,
}


def _marked(settings: dict[str, Any]) -> dict[str, Any]:
    original = {key: settings[key] for key in _MARK if key in settings}
    return settings | _MARK | {MODEL_TYPE: {"format": FORMAT, "original": original}}


def _unmarked(settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("model_type") != MODEL_TYPE:
        return settings
    match settings.get(MODEL_TYPE):
        case {"format": int(version)} if version > FORMAT:
            raise ValueError(
                f"its mark has format {version}, and this twinyoke reads up to {FORMAT}: upgrade it"
            )
        case {"original": {"model_type": str(model_type)} as replaced}:
            original: dict[str, Any] = replaced
            if model_type not in FAMILIES:
                raise ValueError(f"this twinyoke does not support models of type {model_type!r}: upgrade it")
            return {key: x for key, x in settings.items() if key not in (*_MARK, MODEL_TYPE)} | original
    raise ValueError(f'its {CONFIG_NAME} does not give the original\'s type under "{MODEL_TYPE}"')


def mark(folder: Path) -> None:
    write_atomically(folder / f"{_MODULE}.py", _MODULE_TEXT.encode())
    settings = _marked(_unmarked(json.loads((folder / CONFIG_NAME).read_bytes())))
    write_atomically(folder / CONFIG_NAME, f"{json.dumps(settings, indent=2, sort_keys=True)}\n".encode())


class ConvertedConfig(PreTrainedConfig):
    """It reads a marked file as the entry of `CONFIG_CLASSES` for the original's type."""

    model_type = MODEL_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        settings = _unmarked(config_dict)
        model_type = settings["model_type"]
        result = CONFIG_MAPPING[model_type].from_dict(settings, **kwargs)
        config = result[0] if isinstance(result, tuple) else result
        changes: dict[str, Any] = {"transformers_weights": _ADVICE}
        if config.architectures == [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)]:
            changes["architectures"] = [
                "AutoModelForCausalLM"
            ]  # `transformers serve` loads the class named here.
        original = {key: value for key, value in vars(config).items() if key in changes}
        vars(config).update(changes, twinyoke=original)
        config.__class__ = CONFIG_CLASSES[model_type]
        return result


def _config_class(model_type: str) -> Any:
    """A subclass of the original's, so that tools find its settings. The Auto classes go by the class."""
    stock, name = CONFIG_MAPPING[model_type], f"Converted{CONFIG_MAPPING[model_type].__name__}"

    def to_diff_dict(config: Any) -> dict[str, Any]:
        """What `save_pretrained` writes."""
        return _marked(stock_config(config).to_diff_dict())

    globals()[name] = type(
        name, (stock,), {"to_diff_dict": to_diff_dict, "__module__": __name__}
    )  # For pickle.
    return globals()[name]


CONFIG_CLASSES = {model_type: _config_class(model_type) for model_type in FAMILIES}


def is_marked(config: Any) -> bool:
    return type(config) in CONFIG_CLASSES.values()


def stock_config(config: Any) -> Any:
    """The original's config, with whatever the user has changed since."""
    if not is_marked(config):
        return config
    stock = copy.deepcopy(config)
    stock.__class__ = CONFIG_MAPPING[config.model_type]
    vars(stock).pop("transformers_weights", None)
    vars(stock).update(vars(stock).pop("twinyoke"))
    return stock
