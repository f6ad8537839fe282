"""Tell which model a plan was made for, and whether its weights are still those that it was checked with."""

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from twinyoke.headplan.plan import Identity

from . import mapped
from .families import head_counts, layers_of

_NORM_WEIGHTS = 64
_PIECES, _PIECE_BYTES = 16, 256
"""Of each tensor in a checkpoint, for its fingerprint."""


def _weight_of(module: nn.Module) -> Tensor:
    weight = mapped.stored(next(module.parameters()))
    if not weight.is_meta:
        return weight
    from accelerate.utils import align_module_device  # It has offloaded the weight.

    with align_module_device(module, "cpu"):
        return next(module.parameters()).detach()


@mapped.unread()
def identity_of(model: PreTrainedModel) -> Identity:
    layers = layers_of(model)
    heads, kv_heads = head_counts(model.config)
    # Signs survive a change of dtype, and embeddings are left alone by quantisation.
    embeddings = next(x for x in model.get_input_embeddings().modules() if x._parameters)
    sample = _weight_of(embeddings)
    signs = sample[:: max(1, len(sample) // 256)].cpu().signbit().numpy()
    norms = [
        x
        for name, x in layers[0].block.named_children()
        if name in ("input_layernorm", "ln_1") and any(True for _ in x.parameters())
    ]
    return Identity(
        model_type=model.config.model_type,
        layers=len(layers),
        heads=heads,
        kv_heads=kv_heads,
        fingerprint=hashlib.sha256(signs.tobytes()).hexdigest()[:16],
        first_norm=[x for norm in norms for x in _weight_of(norm)[:_NORM_WEIGHTS].nan_to_num().tolist()],
    )


def checkpoint_fingerprint(paths: Iterable[Path]) -> str:
    """A hash of evenly spaced pieces of every tensor. Reading all of them would double a load's time."""
    pieces = {}
    for path in (path for path in paths if path.suffix == ".safetensors"):
        with path.open("rb", buffering=0) as file:
            for name, (start, stop) in mapped.byte_ranges(path).items():
                pieces[name] = hashlib.sha256(name.encode())
                for first in range(start, stop, max(_PIECE_BYTES, (stop - start) // _PIECES)):
                    file.seek(first)
                    pieces[name].update(file.read(min(_PIECE_BYTES, stop - first)))
    return hashlib.sha256(b"".join(pieces[name].digest() for name in sorted(pieces))).hexdigest()


class Checksums:
    """The values that a model's parameters had, on any device. Those still in their file are not read."""

    @mapped.unread()
    def __init__(self, model: nn.Module) -> None:
        self._expected = {name: mapped.source_of(x) or _checksum(x) for name, x in model.named_parameters()}

    def __getstate__(self) -> dict[str, Any]:
        return {"_expected": {name: _resolved(expected) for name, expected in self._expected.items()}}

    @mapped.unread()
    def first_change(self, model: nn.Module, state: Mapping[str, Tensor] | None = None) -> str | None:
        """The name of a parameter that is new, gone or different. `state` replaces the model's values."""
        weights: dict[str, Tensor] = dict(model.named_parameters())
        if renamed := weights.keys() ^ self._expected.keys():
            return min(renamed)
        for name, expected in self._expected.items():
            weight = state.get(name, weights[name]) if state else weights[name]
            is_unread = expected is not None and mapped.source_of(weight) is expected
            if not is_unread and _checksum(weight) != _resolved(expected):
                return name
        return None


def _resolved(expected: mapped.Source | int | None) -> int | None:
    return _checksum(expected.tensor) if isinstance(expected, mapped.Source) else expected


def _checksum(weight: Tensor) -> int | None:
    """Of the sums of the bits in each row and in each column. None for a weight that is offloaded."""
    if weight.is_meta:
        return None
    values = mapped.stored(weight)
    values = values.as_subclass(Tensor) if type(values) is not Tensor else values
    rows = torch.atleast_2d(values).flatten(1)
    parts = rows.split(max(1, (1 << 20) // max(1, rows.shape[1])))
    by_row, by_column = [], []
    for bits in (part.float().contiguous().view(torch.int32) for part in parts):
        by_row.append(bits.sum(1))
        by_column.append(bits.sum(0))
    return zlib.crc32(torch.cat([*by_row, *by_column]).cpu().numpy().tobytes())
