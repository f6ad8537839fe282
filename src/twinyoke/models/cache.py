"""transformers cache layers that keep only what a layer's heads need."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from twinyoke.attention.kv_cache import KVCache
from twinyoke.attention.learned import FeatureMap
from twinyoke.headplan.growth import Growth
from twinyoke.headplan.routes import Route


class ConvertedLayer(CacheLayerMixin):
    """One tensor cannot hold heads of different lengths, so `update` only passes the new tokens through."""

    is_sliding = False
    supports_early_init = False

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_initialized = True
        self.claimed = False

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """Spare room included."""

    @abstractmethod
    def forget(self, count: int) -> None:
        """Take back the last `count` tokens."""

    @abstractmethod
    def planned(self) -> "PlannedLayer":
        """The same past, in the form that the model's own `forward` continues."""

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """A layer sizes itself from the first tokens."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.claimed:
            raise ValueError(
                "this cache was filled by a converted model, and only that model can continue it"
            )
        self.claimed = False
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers: a negative number is how many to remove, a positive one how many to keep."""
        count = int(tokens_to_remove)
        self.forget(max(0, self.get_seq_length() - count) if count > 0 else -count)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)  # type: ignore[attr-defined]


class PlannedLayer(ConvertedLayer):
    """The attention function gives the new tokens to `attend`."""

    def __init__(self, routes: tuple[Route, ...], growth: Growth | None, checks_mask: bool) -> None:
        super().__init__()
        self.kv_cache = KVCache(routes, growth)
        self.is_croppable = self.kv_cache.can_forget
        self._checks_mask = checks_mask
        self._mask: Tensor | None = None

    def serves(self, routes: tuple[Route, ...], growth: Growth | None) -> bool:
        return self.kv_cache.routes == routes and self.kv_cache.growth == growth

    def planned(self) -> "PlannedLayer":
        return self

    def restore(self, k: Tensor, v: Tensor, mask: Tensor | None, first_kept: Sequence[int]) -> None:
        self.kv_cache.restore(k, v, mask, first_kept)
        self._mask = mask if self._checks_mask else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None,
        scale: float, softcap: float | None, feature_map: FeatureMap | None,
    ) -> Tensor:  # fmt: skip
        """`mask` covers the past and the new tokens."""
        past = self.kv_cache.tokens
        if self._checks_mask and mask is not None and past:
            known = torch.ones_like(mask[:, :past])
            if self._mask is not None and len(self._mask) == len(mask):
                known[:, : self._mask.shape[1]] = self._mask
            if not torch.equal(known, mask[:, :past]):
                raise ValueError("the attention mask of tokens that are already in the cache must not change")
        new_mask = None if mask is None else mask[:, past:]
        out = self.kv_cache.attend(q, k, v, new_mask, scale, softcap, feature_map)
        if self._checks_mask and mask is not None:
            self._mask = mask.clone()
        return out

    def get_seq_length(self) -> int:
        return self.kv_cache.tokens

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.kv_cache.tensors())

    def reset(self) -> None:
        self.kv_cache, self._mask = KVCache(self.kv_cache.routes, self.kv_cache.growth), None

    def forget(self, count: int) -> None:
        self.kv_cache.forget(count)
        if self._mask is not None:
            self._mask = self._mask[:, : self.kv_cache.tokens]

    def batch_select_indices(self, indices: Tensor) -> None:
        self._rearrange(lambda x: x[torch.as_tensor(indices, device=x.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._rearrange(lambda x: x.repeat_interleave(repeats, 0))

    def _rearrange(self, change: Callable[[Tensor], Tensor]) -> None:
        self.kv_cache.rearrange_batch(change)
        self._mask = None if self._mask is None else change(self._mask)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def claim_layer(cache: Cache, index: int, routes: tuple[Route, ...], growth: Growth | None) -> PlannedLayer:
    """The cache's layer `index`, for one call. An empty layer of transformers' own is replaced."""
    while len(cache.layers) <= index and cache.layer_class_to_replicate is not None:
        cache.layers.append(cache.layer_class_to_replicate())
    if len(cache.layers) <= index:
        raise ValueError(f"the cache has {len(cache.layers)} layers, fewer than the model")
    if index == 0:
        cache.layers[:] = [x.planned() if isinstance(x, ConvertedLayer) else x for x in cache.layers]
    layer = cache.layers[index]
    if not (isinstance(layer, PlannedLayer) and layer.serves(routes, growth)):
        if cache.offloading or type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer, PlannedLayer):
            kind = "an offloaded cache" if cache.offloading else type(cache).__name__
            raise ValueError(f"{kind} is not supported: a converted model needs the default DynamicCache")
        assert isinstance(layer, CacheLayerMixin)
        if layer.get_seq_length() > 0:
            raise ValueError("this cache was filled under another attention plan; start with an empty one")
        # One layer's check serves for all, and each would make a GPU wait.
        cache.layers[index] = layer = PlannedLayer(routes, growth, checks_mask=index == 0)
    layer.claimed = True
    return layer


def cache_bytes(cache: Cache) -> int:
    """The bytes that a cache holds, spare room included."""
    layers: list[Any] = list(cache.layers)
    parts = [[x] if isinstance(x, ConvertedLayer) else [x.keys, x.values] for x in layers]
    return sum(part.nbytes for of_layer in parts for part in of_layer if part is not None)
