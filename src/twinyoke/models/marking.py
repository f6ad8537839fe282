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

from transformers import CONFIG_MAPPING
from transformers.utils import CONFIG_NAME

from twinyoke.files import write_atomically

MODEL_TYPE = "twinyoke"
FORMAT = 1
_MODULE = "twinyoke_config"
_MODULE_TEXT = '''"""twinyoke converted this model. Importing it lets transformers run the model's plan."""

try:
    from twinyoke.models.auto import ConvertedConfig
except ModuleNotFoundError as error:
    raise ImportError("twinyoke converted this model, and must be installed to run it") from error

__all__ = ["ConvertedConfig"]
'''
ADVICE = (
    "twinyoke converted this model, and this class would run it without its plan. Load it with "
    "twinyoke.models.load(folder), or with an Auto class and trust_remote_code=True. "
    "For the original, use twinyoke.models.load(folder, original=True)"
)
_MARK = {
    "model_type": MODEL_TYPE,
    "auto_map": {"AutoConfig": f"{_MODULE}.ConvertedConfig"},
    "transformers_weights": ADVICE,
}


def marked(settings: dict[str, Any]) -> dict[str, Any]:
    original = {key: settings[key] for key in _MARK if key in settings}
    return settings | _MARK | {MODEL_TYPE: {"format": FORMAT, "original": original}}


def unmarked(settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("model_type") != MODEL_TYPE:
        return settings
    match settings.get(MODEL_TYPE):
        case {"format": int(version)} if version > FORMAT:
            raise ValueError(
                f"its mark has format {version}, and this twinyoke reads up to {FORMAT}: upgrade it"
            )
        case {"original": {"model_type": str(model_type)} as replaced}:
            original: dict[str, Any] = replaced
            if model_type not in CONFIG_MAPPING:
                raise ValueError(f"this transformers does not know models of type {model_type!r}: upgrade it")
            return {key: x for key, x in settings.items() if key not in (*_MARK, MODEL_TYPE)} | original
    raise ValueError(f'its {CONFIG_NAME} does not give the original\'s type under "{MODEL_TYPE}"')


def mark(folder: Path, model_type: str) -> None:
    """The type is the loaded model's, since transformers may read a config as another type than it names."""
    write_atomically(folder / f"{_MODULE}.py", _MODULE_TEXT.encode())
    settings = marked(unmarked(json.loads((folder / CONFIG_NAME).read_bytes())) | {"model_type": model_type})
    write_atomically(folder / CONFIG_NAME, f"{json.dumps(settings, indent=2, sort_keys=True)}\n".encode())


def is_marked(config: Any) -> bool:
    return hasattr(type(config), "twinyoke_stock")


def stock_config(config: Any) -> Any:
    """The original's config, with whatever the user has changed since."""
    if not is_marked(config):
        return config
    stock = copy.deepcopy(config)
    stock.__class__ = config.twinyoke_stock
    vars(stock).pop("transformers_weights", None)
    vars(stock).update(vars(stock).pop("twinyoke"))
    return stock
