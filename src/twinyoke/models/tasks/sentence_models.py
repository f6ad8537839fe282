"""Models of sentence-transformers. It is optional, and is imported only to open one of its folders."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from ..evaluate.examples import Batch, Example, Feeder
from ..families import token_limit
from ..repository import Repository
from ..wrappers import unwrapped

EMBEDS, SCORES = "SentenceTransformer", "CrossEncoder"
"""The kinds whose own outputs can be measured."""
_MODULES_FILE, _SETTINGS_FILE = "modules.json", "config_sentence_transformers.json"


def kind_of(model: Any) -> str | None:
    """The name of sentence-transformers' class, if `model` is one of its models."""
    if "sentence_transformers" not in sys.modules:
        return None
    is_its = any(x.__module__.startswith("sentence_transformers.") for x in type(model).__mro__)
    return getattr(model, "model_type", None) if is_its else None


def transformer_in(model: Any) -> Any:
    """The transformers model in one of sentence-transformers, or else `model` itself."""
    if kind_of(model) is None:
        return model
    found = getattr(model[0], "auto_model", None)
    if not isinstance(unwrapped(found), PreTrainedModel):
        first = type(model[0] if found is None else found).__name__
        raise ValueError(
            f"this {kind_of(model)} is not supported: it starts with a {first}, and not with one "
            "transformers model on the torch backend"
        )
    return found


def kind_in(files: Repository) -> str | None:
    """As `kind_of`, for a folder."""
    if not files.file(_MODULES_FILE):
        return None
    settings = _read(files, _SETTINGS_FILE, dict) if files.file(_SETTINGS_FILE) else {}
    return str(settings.get("model_type", EMBEDS))


def _read(files: Repository, name: str, expected: type) -> Any:
    try:
        content = json.loads((files.folder / name).read_bytes())
    except ValueError as error:
        raise ValueError(f"the {name} of {files.name} is damaged: {error}") from None
    if not isinstance(content, expected):
        raise ValueError(f"the {name} of {files.name} is damaged: it holds no {expected.__name__}")
    return content


def open_around(model: PreTrainedModel, files: Repository, kind: str) -> Any:
    """The folder's pooling, other modules and prompts, around `model`."""
    for module in _read(files, _MODULES_FILE, list):
        name = module.get("type") if isinstance(module, dict) else module
        if not str(name).startswith("sentence_transformers."):
            raise ValueError(f"{files.name} has a module of its own ({name}), which the commands never run")
    try:
        import sentence_transformers
    except ImportError:
        raise ValueError(
            f"{files.name} is a {kind}, and its pooling and prompts need sentence-transformers: "
            "pip install 'sentence-transformers>=6.3' (the extra [sentence-transformers])"
        ) from None
    files.side_files()  # Fetches them.
    options = {"device": str(model.device), "local_files_only": True, "model_kwargs": {"dtype": model.dtype}}
    try:
        whole = getattr(sentence_transformers, kind)(str(files.folder), **options)
    except Exception as error:  # Each module reads its own files, and may raise anything.
        cause = " ".join(str(error).split())
        raise ValueError(f"sentence-transformers cannot open {files.name}: {cause}") from None
    transformer_in(whole)
    whole[0].model = model
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False  # As sentence-transformers sets it.
    return whole.eval()


@dataclass(frozen=True)
class SentenceFeeder(Feeder):
    """Runs a model as `encode_document`, `encode_query` or `predict` would, but lets gradients through."""

    whole: Any = None
    """The `SentenceTransformer` or `CrossEncoder`."""

    @property
    def most_tokens(self) -> int:
        usual = self.whole[0].document_length or self.whole.max_seq_length
        return self.limit or min(int(usual), token_limit(self.config))

    @property
    def can_pad(self) -> bool:
        return True

    def _tokenized(self, examples: Sequence[Example], are_queries: bool) -> Batch:
        whole, role = self.whole, "query" if are_queries else "document"
        options: dict[str, Any] = {"max_length": self.most_tokens}
        prompt = whole.prompts.get(whole.default_prompt_name)
        if kind_of(whole) == EMBEDS:
            names = [role] if are_queries else [role, "passage", "corpus"]
            prompt = next(filter(None, map(whole.prompts.get, names)), prompt)
            options["task"] = role
        return dict(whole.preprocess(list(examples), prompt=prompt, **options))

    def _run(self, model: Any, batch: Batch, key: str) -> Tensor:
        features = {name: x.to(model.device) if isinstance(x, Tensor) else x for name, x in batch.items()}
        if key not in (outputs := self.whole(features)):
            raise ValueError(f"this {kind_of(self.whole)} cannot be measured: its modules give no {key}")
        found: Tensor = outputs[key].float()
        return found

    def logits(self, model: Any, batch: Batch) -> Tensor:
        scores = self._run(model, batch, "scores")
        return scores.view(len(scores), -1)

    def embeddings(self, model: Any, batch: Batch) -> Tensor:
        return self._run(model, batch, "sentence_embedding")[:, None, : self.whole.truncate_dim]
