"""The arguments that commands share, and opening what they name."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MAX_TEXT_BYTES = 256 << 20
DEFAULT_CONTEXT = 4096

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face model's name, or a folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def read_text(path: Path) -> str:
    with path.open(encoding="utf-8-sig") as file:
        try:
            text = "" if path.stat().st_size > MAX_TEXT_BYTES else file.read(MAX_TEXT_BYTES + 1)
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    if max(len(text), path.stat().st_size) > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MB; pass a part of it")
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it holds zero bytes); save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text


def bundled_text() -> str:
    """Python's help topics. Many quote one another, so repeats are dropped to keep held-out text unseen."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs)))


def open_description(name: str) -> tuple[Any, Any]:
    """A model's config and tokenizer: enough to refuse bad input before the weights are read."""
    from transformers import AutoConfig, AutoTokenizer
    from transformers.utils import logging

    from twinyoke.models.families import family_of
    from twinyoke.models.stretches import check_vocabulary

    logging.disable_progress_bar()
    path = Path(name)
    is_local = path.exists() or path.is_absolute() or name.startswith(".")
    if is_local and not (path / "config.json").is_file():
        raise FileNotFoundError(f"{name} is not a model folder: there is no {path / 'config.json'}")
    # transformers and tokenizers raise exceptions of every class for a damaged file.
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"cannot read the config of {name}: {' '.join(str(error).split())}") from None
    family_of(config)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name} is quantized, and the commands need weights in floating point")
    missing = f"{name} has no usable tokenizer; pass tokenizer= to twinyoke.models.save, or copy its files in"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"{missing} ({' '.join(str(error).split())})") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(missing)
    check_vocabulary(config, tokenizer)
    return config, tokenizer


def open_model(name: str) -> PreTrainedModel:
    """With its plan, if it has one. In float32, which every CPU multiplies quickly."""
    from twinyoke.models.plan import PLAN_FILE
    from twinyoke.models.storage import load, load_stock

    return (load if (Path(name) / PLAN_FILE).exists() else load_stock)(name, dtype="float32")
