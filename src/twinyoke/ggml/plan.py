"""A converted folder's plan, applied to the same model's GGUF.

A cell of llama.cpp's cache is not a position, so only sparse heads change. Every other head is exact, which
is no less accurate than what the plan was checked with.
"""

import os
import re
from pathlib import Path

import numpy as np

from twinyoke.headplan.growth import Growth
from twinyoke.headplan.plan import PLAN_FILE, read_plan

from . import arrays
from .bindings import Ggml
from .devices.device import Op, Tensor
from .nodes import read_tensor
from .structs import ggml_tensor

_FIRST_NORM = "blk.0.attn_norm.weight"
_MOST_DEPTH = 16
"""Of nodes, from a layer's attention back to its norm."""


def _layer_of(op: Op) -> int | None:
    """Keys are a view of the layer's cache, which llama.cpp names."""
    keys = op.input(1)
    found = re.fullmatch(r"cache_k_l(\d+)", (keys.root or keys).name)
    return int(found[1]) if found else None


class GgufPlan:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        if not (self.folder / PLAN_FILE).is_file():
            raise ValueError(f"{folder} is not a converted model's folder: it has no {PLAN_FILE}")
        self._plan, self._identity, _ = read_plan(self.folder / PLAN_FILE)
        kinds = [kind for layer in self._plan.layers for kind in layer]
        sparse = sum(kind.skips_below > 0 for kind in kinds)
        self.description = (
            f"the plan in {folder}, with {sparse} of {len(kinds)} heads sparse and the rest exact"
        )

    def thresholds(self, op: Op) -> list[float]:
        """For each head of a FLASH_ATTN_EXT. No query sees more keys than the op has cells."""
        if (layer := _layer_of(op)) is None:
            return []
        kinds, after = self._plan.layers[layer], self._plan.grows_after
        if after:
            kinds = tuple(Growth(after).kind_at(kind, op.input(1).shape[2] - 1) for kind in kinds)
        return [kind.skips_below for kind in kinds]

    def check(self, ggml: Ggml, node: int, op: Op) -> None:
        """Refuse the FLASH_ATTN_EXT of another model. A graph shows only shapes and weights."""
        identity, layer = self._identity, _layer_of(op)
        heads = op.input(0).shape[1], op.input(1).shape[1]
        cause = None
        if layer is None:
            cause = "this model attends to something other than a KV cache"
        elif layer >= identity.layers:
            cause = f"this model has more than its {identity.layers} layers"
        elif heads != (identity.heads, identity.kv_heads):
            cause = "it has {} heads on {} key/value heads, and this model has {} on {}".format(
                identity.heads, identity.kv_heads, *heads
            )
        elif layer == 0 and identity.first_norm and not self._has_first_norm(ggml, node):
            cause = "the weights of this model's first norm differ"
        if cause:
            raise ValueError(f"the plan in {self.folder} is for another model: {cause}")

    def _has_first_norm(self, ggml: Ggml, node: int) -> bool:
        """Norms are never quantized. Gemma's are stored plus 1, and the plan's may be in bfloat16."""
        if (norm := _find_weight(ggml, node)) is None:
            return False
        if not norm.address:  # llama.cpp builds a graph without weights, to see how much memory it takes.
            return True
        expected = np.array(self._identity.first_norm)
        found = arrays.decoded(ggml, norm, norm.address).ravel()[: len(expected)]
        return len(found) == len(expected) and any(
            np.allclose(found - shift, expected, rtol=2**-8, atol=1e-6) for shift in (0, 1)
        )


def _find_weight(ggml: Ggml, node: int) -> Tensor | None:
    nodes = {node}
    for _ in range(_MOST_DEPTH):
        nodes = {source for parent in nodes for source in ggml_tensor.from_address(parent).src if source}
        for source in nodes:
            if ggml_tensor.from_address(source).name == _FIRST_NORM.encode():
                return read_tensor(ggml, source)
    return None
