"""transformers cache layers that keep only what a layer's heads need."""

import copy
import dataclasses
import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import cache_utils
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from twinyoke.attention.gaps import RowCaches, has_gaps, outside_gaps
from twinyoke.attention.kv_cache import KVCache
from twinyoke.headplan.growth import Growth
from twinyoke.headplan.kinds import Window
from twinyoke.headplan.kinds.head import MAX_TOKENS
from twinyoke.headplan.routes import Route
from twinyoke.kernels.gpu.target import is_capturing

PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, getattr(cache_utils, "DummyLayer", DynamicLayer))
"""transformers' own, which ours replace. The last, in later releases, is for a block that borrows its
keys."""
CHANGED_MASK = (
    "the attention mask of tokens that are already in the cache must not change: pass it with every call"
)


class LayerHeads(NamedTuple):
    """How a layer attends, and so what its cache holds."""

    routes: tuple[Route, ...]
    growth: Growth | None
    local_window: int | None

    @property
    def by_position(self) -> tuple[bool, ...]:
        """Which heads have the layer's own window. It counts padding too, as the original's does."""
        return tuple(
            bool(self.local_window) and x.kind == Window(self.local_window or 1) for x in self.routes
        )

    @property
    def counts_real_tokens(self) -> bool:
        """Whether padding between tokens must be kept from using up some head's window."""
        pairs = zip(self.routes, self.by_position, strict=True)
        return any(not own and x.kind.reach(True, MAX_TOKENS).behind < MAX_TOKENS for x, own in pairs)


class ConvertedLayer(CacheLayerMixin):
    """One tensor cannot hold heads of different lengths, so `update` only passes the new tokens through."""

    is_sliding = False
    supports_early_init = False

    def __init__(self, index: int, is_first: bool) -> None:
        """The base class's would set `keys` and `values`. The first layer acts for all, where one must."""
        self.index, self.is_first, self.is_initialized, self.claimed = index, is_first, True, False

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """Spare room included."""

    @abstractmethod
    def forget(self, count: int) -> None:
        """Take back the last `count` tokens. The first layer raises if any layer cannot."""

    @abstractmethod
    def planned(self, past: "Past") -> Any:
        """The same tokens, in the form that the model's own `forward` continues. A new layer joins `past`."""

    @abstractmethod
    def keys_and_values(self) -> tuple[Tensor, Tensor] | None:
        """Copies of them for every token, or None if some are gone."""

    def _part(self, index: int) -> Tensor | None:
        if not self.get_seq_length():
            return None
        if (both := self.keys_and_values()) is None:
            raise ValueError(
                f"layer {self.index} of this cache has no keys and values to give, because its windows or "
                "linear heads do not keep every token. To copy the cache, use copy.deepcopy"
            )
        return both[index]

    def _refuse_change(self, _: Any) -> None:
        raise ValueError("a converted model's cache cannot be given other keys and values: make a new one")

    keys = property(lambda self: self._part(0), _refuse_change)
    values = property(lambda self: self._part(1), _refuse_change)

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


@dataclasses.dataclass
class Past:
    """What the layers of one cache share, so that a change can be checked for all of them, or undone."""

    caches: dict[int, KVCache | RowCaches] = dataclasses.field(default_factory=dict)
    mask: Tensor | None = None
    """The padding mask of the cached tokens, or None if they are all real."""
    has_padding_after_a_token: bool = False
    has_gaps: bool = False
    tokens_before_call: int = 0

    def fork(self) -> "Past":
        return dataclasses.replace(self, caches={index: x.fork() for index, x in self.caches.items()})

    def take_mask(self, mask: Tensor | None, tokens: int) -> None:
        """`mask` covers `tokens` cached tokens and the new ones. None stands for one without padding."""
        if tokens and (mask is not None or self.mask is not None):
            given = None if mask is None else mask[:, :tokens]
            known = torch.ones_like(self.mask if given is None else given)  # type: ignore[arg-type]
            given = known.clone() if given is None else given
            if self.mask is not None and len(self.mask) == len(known):
                known[:, : self.mask.shape[1]] = self.mask
            if not torch.equal(known, given):
                raise ValueError(CHANGED_MASK)
        self.set_mask(mask)

    def set_mask(self, mask: Tensor | None) -> None:
        self.mask = None if mask is None else mask.clone()
        self.has_padding_after_a_token = (
            mask is not None and not is_capturing() and not outside_gaps(mask).all()
        )
        self.has_gaps = mask is not None and self.has_padding_after_a_token and bool(has_gaps(mask))


class PlannedLayer(ConvertedLayer):
    """The attention function gives the new tokens to `attend`."""

    def __init__(self, index: int, is_first: bool, heads: LayerHeads, past: Past) -> None:
        super().__init__(index, is_first)
        self.heads, self.past = heads, past
        past.caches[index] = KVCache(heads.routes, heads.growth)
        self.is_croppable = self.kv_cache.can_forget

    @property
    def kv_cache(self) -> KVCache | RowCaches:
        return self.past.caches[self.index]

    def planned(self, past: Past) -> "PlannedLayer":
        return self

    def restore(self, k: Tensor, v: Tensor, mask: Tensor | None, first_kept: Sequence[int]) -> None:
        """As `KVCache.restore`."""
        if self.is_first:
            self.past.set_mask(mask)
        self._restore(k, v, mask, first_kept)

    def _restore(self, k: Tensor, v: Tensor, mask: Tensor | None, first_kept: Sequence[int]) -> None:
        heads, empty = self.heads, KVCache(self.heads.routes, self.heads.growth)
        if mask is not None and heads.counts_real_tokens and not outside_gaps(mask).all():
            self.past.caches[self.index] = RowCaches.restored(
                empty, k, v, mask, first_kept, heads.by_position
            )
        else:
            empty.restore(k, v, mask, first_kept)
            self.past.caches[self.index] = empty

    def _allow_for_gaps(self, mask: Tensor | None) -> None:
        """A batch that is padded on the right is seldom continued, so it stays together until it is."""
        if (
            isinstance(cache := self.kv_cache, KVCache)
            and cache.keeps_all
            and (both := cache.keys_and_values())
        ):
            self._restore(*both, None if mask is None else mask[:, : cache.tokens], [0] * both[0].shape[1])
        cache, past = self.kv_cache, self.past
        if isinstance(cache, KVCache) and past.has_padding_after_a_token and self.heads.counts_real_tokens:
            assert mask is not None
            if cache.can_forget and not cache.tokens and not past.has_gaps:
                cache.keeps_all = True
            else:
                past.caches[self.index] = RowCaches.split(cache, len(mask), self.heads.by_position)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *settings: Any) -> Tensor:
        """As `KVCache.attend`, but `mask` covers the past and the new tokens."""
        if self.is_first:  # One layer's check serves for all, and each would make a GPU wait.
            self.past.take_mask(mask, self.kv_cache.tokens)
        self._allow_for_gaps(mask)
        cache = self.kv_cache
        if isinstance(cache, KVCache) and mask is not None:
            mask = mask[:, cache.tokens :]
        return cache.attend(q, k, v, mask, *settings)

    def get_seq_length(self) -> int:
        return self.kv_cache.tokens

    def keys_and_values(self) -> tuple[Tensor, Tensor] | None:
        return self.kv_cache.keys_and_values()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.kv_cache.tensors())

    def reset(self) -> None:
        self.past.caches[self.index] = KVCache(self.heads.routes, self.heads.growth)
        if self.is_first:
            self.past.set_mask(None)

    def forget(self, count: int) -> None:
        if count >= self.kv_cache.tokens:
            self.reset()
            return
        for cache in self.past.caches.values() if self.is_first else ():
            cache.check_forget(count)
        self.kv_cache.forget(count)
        if self.is_first and self.past.mask is not None:
            self.past.mask = self.past.mask[:, : self.kv_cache.tokens]

    def batch_select_indices(self, indices: Tensor) -> None:
        self._rearrange(lambda x: x[torch.as_tensor(indices, device=x.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._rearrange(lambda x: x.repeat_interleave(repeats, 0))

    def _rearrange(self, change: Callable[[Tensor], Tensor]) -> None:
        self.kv_cache.rearrange_batch(change)
        if self.is_first and self.past.mask is not None:
            self.past.mask = change(self.past.mask)


def _past_of(layers: Iterable[Any]) -> Past | None:
    return next((layer.past for layer in layers if isinstance(layer, PlannedLayer)), None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def leave_pages(cache: Cache) -> None:
    """Put a captured model's cache into the form that the model's own `forward` continues."""
    past = _past_of(cache.layers) or Past()
    cache.layers[:] = [x.planned(past) if isinstance(x, ConvertedLayer) else x for x in cache.layers]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def claim_layer(cache: Cache, index: int, is_first: bool, heads: LayerHeads, mask: Any) -> PlannedLayer:
    """The cache's layer `index`, for one call. A layer of transformers' own is replaced."""
    if is_first:
        leave_pages(cache)
    # In transformers 5.17, a cache has no layers for the last blocks if they borrow their keys.
    while len(cache.layers) <= index and type(cache) is cache_utils.DynamicCache:
        cache.layers.append(DynamicLayer())
    if len(cache.layers) <= index:
        raise ValueError(f"the cache has {len(cache.layers)} layers, fewer than the model")
    past = _past_of(cache.layers) or Past()
    layer = cache.layers[index]
    if not (isinstance(layer, PlannedLayer) and layer.heads == heads):
        if cache.offloading or type(layer) not in (*PLAIN_LAYERS, PlannedLayer):
            kind = "an offloaded cache" if cache.offloading else type(cache).__name__
            raise ValueError(f"{kind} is not supported: a converted model needs the default DynamicCache")
        cache.layers[index] = layer = _taken_over(layer, index, is_first, heads, past, mask)
    if is_first:
        past.tokens_before_call = layer.get_seq_length()
    elif layer.get_seq_length() != past.tokens_before_call:
        raise ValueError(
            "this cache's layers differ in length, as after a call that failed: start with a new one"
        )
    layer.claimed = True
    return layer


def _taken_over(
    layer: Any, index: int, is_first: bool, heads: LayerHeads, past: Past, mask: Any
) -> PlannedLayer:
    """Softmax heads can continue from plain tensors that hold every token."""
    tokens = layer.get_seq_length() if isinstance(layer, CacheLayerMixin) else 0
    is_plain = not isinstance(layer, PlannedLayer) and tokens and layer.keys.shape[2] == tokens
    if tokens and (not is_plain or any(route.kind.has_state for route in heads.routes)):
        raise ValueError("this cache was filled under another attention plan; start with an empty one")
    planned = PlannedLayer(index, is_first, heads, past)
    if tokens:
        if layer.keys.shape[1] != heads.routes[-1].kv_head + 1:
            raise ValueError("this cache was filled by a model with another number of key/value heads")
        fits = mask is not None and mask.ndim == 2 and len(mask) == len(layer.keys) and mask.shape[1] > tokens
        planned.restore(
            layer.keys, layer.values, mask[:, :tokens] if fits else None, [0] * layer.keys.shape[1]
        )
    return planned


def _copy_if_state(layer: Any) -> Any:
    """transformers changes the states of a hybrid's layers in place."""
    if not isinstance(layer, LinearAttentionLayer):
        return layer
    twin = copy.copy(layer)
    vars(twin).update(tree_map_only(Tensor, Tensor.clone, vars(layer)))
    return twin


@contextmanager
def whole_or_not_at_all(arguments: Iterable[Any]) -> Iterator[None]:
    """If the call inside fails, a cache among its arguments is left as it was."""
    cache = next((value for value in arguments if isinstance(value, Cache)), None)
    layers = [_copy_if_state(layer) for layer in cache.layers] if cache is not None else []
    past = _past_of(layers)
    before = past and past.fork()
    try:
        yield
    except BaseException:
        if cache is not None:
            cache.layers[:] = layers
        for layer in (layer for layer in layers if isinstance(layer, ConvertedLayer)):
            layer.claimed = False
        if past:
            vars(past).update(vars(before))
        raise


def cache_argument(model: Any) -> str:
    """What its `forward` calls the cache. transformers has renamed it within the releases that we support."""
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"


def cache_bytes(cache: Cache) -> int:
    """The bytes that a cache holds, spare room included."""
    names = ("keys", "values", "conv_states", "recurrent_states")
    parts = [
        x if isinstance(x, ConvertedLayer) else [vars(x).get(name) for name in names] for x in cache.layers
    ]
    return sum(part.nbytes for part in tree_leaves(parts) if part is not None)
