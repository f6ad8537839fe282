"""A model's plan, and its file format."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

from twinyoke.files import read_record

from .formats import Format
from .kinds import KINDS, Head

PLAN_FILE = "twinyoke.json"
FORMAT = 6
MAX_PLAN_BYTES = 16 << 20

TaskName: TypeAlias = Literal["classifier", "embedder", "hidden states", "reranker", "tagger"]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Distilled(_Record):
    minutes: float
    steps: int
    rank: int


class Conversion(_Record):
    """What `convert` was asked for, and what it measured on its check text. Losses are in percent."""

    context: int = Field(gt=0)
    max_loss: float | None
    checked_loss: float
    max_work: float | None = None
    distilled: Distilled | None = None
    max_kl: float | None = None
    """The budget for the mean KL divergence from the original's predictions, in nats."""
    checked_kl: float | None = None
    """The largest mean KL that was measured among those that the budget bounds."""
    task: TaskName | None = None
    """None for a language model; and before format 6, for a classifier too."""
    min_cosine: float | None = None
    """The budget for the mean cosine to the original's embeddings or hidden states."""
    checked_cosine: float | None = None
    """The least mean cosine that was measured."""


class Identity(_Record):
    """The model that a plan was made for."""

    model_type: str
    layers: int
    heads: int
    kv_heads: int
    fingerprint: str
    first_norm: list[float] = []
    """The first weights of the norm before the first attention. They show whether a GGUF holds this model."""


@dataclass(frozen=True)
class ModelPlan:
    layers: tuple[tuple[Head, ...], ...]
    """A kind for each head of each layer."""
    conversion: Conversion | None = None
    learned: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """Torch modules by name, which are stored beside the plan file: see `models.learned`."""
    grows_after: int | None = None
    """Past this many tokens, windows grow with the input: see `growth`. With None they never do."""
    formats: Mapping[str, Format] = field(default_factory=dict)
    """By the name of a module. Those that are not listed are exact."""
    smoothing: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """NumPy arrays by the same names, which are stored beside the plan file: see `formats`."""

    @property
    def is_exact(self) -> bool:
        return not self.formats and all(kind.is_exact for layer in self.layers for kind in layer)

    def without_tails(self) -> "ModelPlan":
        layers = tuple(tuple(kind.without_tail() for kind in layer) for layer in self.layers)
        return dataclasses.replace(self, layers=layers)


class _File(_Record):
    format: Literal[1, 2, 3, 4, 5, 6]
    model: Identity
    conversion: Conversion | None = None
    grows_after: int | None = Field(default=None, gt=0)
    weights: str | None = None
    smoothing: str | None = None
    checkpoint: str | None = None
    formats: dict[str, Format] = {}
    layers: list[list[dict[str, Any]]]


class Digests(NamedTuple):
    """The SHA-256 of each file that is stored beside the plan file, if the plan has it."""

    weights: str | None = None
    smoothing: str | None = None
    checkpoint: str | None = None
    """Of a sample of the model's weights, if a budget or number formats depend on them."""


def head_to_json(kind: Head) -> dict[str, Any]:
    names = {listed: name for name, listed in KINDS.items()}
    return {"kind": names[type(kind)], **kind.stored_fields()}


def plan_text(plan: ModelPlan, identity: Identity, digests: Digests) -> str:
    """JSON with one head on a line."""
    layers = (
        ",\n".join(f"      {json.dumps(head_to_json(kind))}" for kind in layer) for layer in plan.layers
    )
    fields = {
        "format": str(FORMAT),
        "model": json.dumps(identity.model_dump()),
        "conversion": json.dumps(plan.conversion and plan.conversion.model_dump(exclude_defaults=True)),
        "grows_after": json.dumps(plan.grows_after),
        "weights": json.dumps(digests.weights),
        "smoothing": json.dumps(digests.smoothing),
        "checkpoint": json.dumps(digests.checkpoint),
        "formats": json.dumps(dict(plan.formats), indent=2).replace("\n", "\n  "),
        "layers": "[\n" + ",\n".join(f"    [\n{layer}\n    ]" for layer in layers) + "\n  ]",
    }
    return "{\n" + ",\n".join(f'  "{name}": {text}' for name, text in fields.items()) + "\n}\n"


def read_plan(path: Path) -> tuple[ModelPlan, Identity, Digests]:
    """The plan does not hold its learned weights and smoothing constants yet."""

    def damaged(cause: object) -> ValueError:
        return ValueError(f"the plan {path} is not valid: {cause}")

    file = read_record(path, _File, "plan", FORMAT, MAX_PLAN_BYTES)
    if len(file.layers) != file.model.layers or any(len(layer) != file.model.heads for layer in file.layers):
        raise damaged(f"it does not list {file.model.layers} layers of {file.model.heads} heads")
    if file.grows_after and file.format < 3:
        raise damaged(f"grows_after needs format 3, and it has format {file.format}")
    if file.formats and file.format < 4:
        raise damaged(f"formats needs format 4, and it has format {file.format}")
    if file.conversion and file.conversion.task and file.format < 6:
        raise damaged(f"a task needs format 6, and it has format {file.format}")

    def head(layer: int, number: int) -> Head:
        fields = dict(file.layers[layer][number])
        name = str(fields.pop("kind", ""))
        if name.lower() not in KINDS:
            raise damaged(f"layer {layer}, head {number}: the kind {name!r} is none of {', '.join(KINDS)}")
        try:
            return KINDS[name.lower()](**fields)
        except (TypeError, ValueError) as error:
            raise damaged(f"layer {layer}, head {number}: {error}") from None

    layers = tuple(tuple(head(i, j) for j in range(file.model.heads)) for i in range(file.model.layers))
    plan = ModelPlan(layers, file.conversion, grows_after=file.grows_after, formats=file.formats)
    return plan, file.model, Digests(file.weights, file.smoothing, file.checkpoint)
