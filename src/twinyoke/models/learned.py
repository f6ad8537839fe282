"""The weights that a plan adds to a model, and their file. The model's own weights never change."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from twinyoke.attention.learned import FeatureMap

from .families import layers_of

WEIGHTS_FILE = "twinyoke.weights"
"""A safetensors file. Named *.safetensors, other programs would load it as part of the model."""

Learned: TypeAlias = Mapping[str, nn.Module]
"""By place: "3" has the `FeatureMap` of layer 3's attention, and "3.q_proj" that projection's `Adapter`."""

_ATTRIBUTE = "twinyoke_learned"


class Adapter(nn.Module):
    """A low-rank term, added to a projection's output. It starts as zero."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(rank, inputs) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(outputs, rank))


def _adapt(projection: Any, args: tuple[Any, ...], output: Tensor) -> Tensor:
    adapter, x = getattr(projection, _ATTRIBUTE), args[0]
    down, up = (weight.to(x.dtype) for weight in (adapter.down, adapter.up))
    return output + F.linear(F.linear(x, down), up)


def _places(model: PreTrainedModel) -> dict[str, Any]:
    places: dict[str, Any] = {}
    for index, layer in enumerate(layers_of(model)):
        places[str(index)] = layer.attention
        places |= {f"{index}.{name}": part for name, part in layer.attention.named_children()}
    return places


def new_adapters(model: PreTrainedModel, rank: int) -> dict[str, Adapter]:
    """For attention's projections."""
    adapters = {}
    for place, part in _places(model).items():
        if isinstance(part, nn.Linear):
            adapters[place] = Adapter(part.in_features, part.out_features, rank)
        elif isinstance(part, Conv1D):
            adapters[place] = Adapter(part.nx, part.nf, rank)
    return adapters


def feature_map_of(attention: nn.Module) -> FeatureMap | None:
    return getattr(attention, _ATTRIBUTE, None)


def _device_of(module: nn.Module) -> Any:
    """Where it computes. If accelerate has offloaded its weights, they are on no real device until then."""
    hooks: Iterator[Any] = (getattr(part, "_hf_hook", None) for part in module.modules())
    named = (hook.execution_device for hook in hooks if getattr(hook, "execution_device", None) is not None)
    device = next(module.parameters()).device
    return next(named, device) if device.type == "meta" else device


def attach(model: PreTrainedModel, learned: Learned) -> None:
    """As submodules, so that they move and train with the model."""
    places = _places(model)
    for place, module in learned.items():
        setattr(places[place], _ATTRIBUTE, module.to(_device_of(places[place])))
        if isinstance(module, Adapter):
            places[place].register_forward_hook(_adapt)


def detach(model: PreTrainedModel) -> Learned:
    learned = {}
    for place, part in _places(model).items():
        if _ATTRIBUTE in part._modules:
            learned[place] = part._modules.pop(_ATTRIBUTE)
            for key in [key for key, hook in part._forward_hooks.items() if hook is _adapt]:
                del part._forward_hooks[key]
    return learned


@contextmanager
def set_aside(model: PreTrainedModel) -> Iterator[None]:
    learned = detach(model)
    try:
        yield
    finally:
        attach(model, learned)


def tensors_of(learned: Learned) -> dict[str, Tensor]:
    return {
        f"{place}/{name}": tensor
        for place, module in learned.items()
        for name, tensor in module.state_dict().items()
    }


def write_weights(learned: Learned, folder: Path) -> str | None:
    """Returns the file's SHA-256, if there is anything to write."""
    if not learned:
        return None
    tensors = {name: tensor.float().cpu().contiguous() for name, tensor in tensors_of(learned).items()}
    (folder / WEIGHTS_FILE).write_bytes(content := safetensors.torch.save(tensors))
    return hashlib.sha256(content).hexdigest()


def read_weights(folder: Path, digest: str, model: PreTrainedModel) -> Learned:
    path = folder / WEIGHTS_FILE
    if not path.is_file():
        raise FileNotFoundError(f"the plan in {folder} has learned weights, but {WEIGHTS_FILE} is missing")
    if hashlib.sha256(content := path.read_bytes()).hexdigest() != digest:
        raise ValueError(f"{path} is damaged, or belongs to another plan")
    states: dict[str, dict[str, Tensor]] = {}
    for key, tensor in safetensors.torch.load(content).items():
        place, _, name = key.partition("/")
        states.setdefault(place, {})[name] = tensor
    if unknown := states.keys() - _places(model).keys():
        raise ValueError(f"{path} has weights for {min(unknown)}, which this model's attention lacks")
    learned: dict[str, nn.Module] = {}
    for place, state in states.items():
        with torch.device("meta"):
            if "up" in state:
                learned[place] = Adapter(state["down"].shape[1], *state["up"].shape)
            else:
                learned[place] = FeatureMap(*state["weight"].shape[1:])
        learned[place].load_state_dict(state, assign=True)
    return learned
