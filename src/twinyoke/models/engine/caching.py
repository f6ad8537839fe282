"""A paged cache as the layers of a transformers cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache, LinearAttentionLayer

from twinyoke.kernels.cpu.step.delta import GatedDelta

from ..cache import PLAIN_LAYERS, ConvertedLayer, Past, PlannedLayer
from .graph import CannotCapture
from .pages import CacheLayout, PagedCache


class PagedLayer(ConvertedLayer):
    """All layers share one `PagedCache`. transformers changes each in turn, so only the first acts."""

    def __init__(self, pages: PagedCache, index: int) -> None:
        """`index` is the number of a block, which may have attention or a state."""
        super().__init__(index, index == 0)
        self.pages, self.is_croppable = pages, not pages.layout.states
        places = [layer.place for layer in pages.layout.layers]
        self._layer = places.index(index) if index in places else None

    def get_seq_length(self) -> int:
        return self.pages.tokens

    @property
    def nbytes(self) -> int:
        return 0 if self.index else self.pages.nbytes

    def forget(self, count: int) -> None:
        if not self.index:
            self.pages.forget(count)

    def reset(self) -> None:
        self.forget(self.pages.tokens)

    def batch_select_indices(self, indices: Tensor) -> None:
        if not self.index:
            self.pages.select(
                torch.arange(len(self.pages), device="cpu")[torch.as_tensor(indices).cpu()].numpy()
            )

    def batch_repeat_interleave(self, repeats: int) -> None:
        if not self.index:
            self.pages.select(np.arange(len(self.pages)).repeat(repeats))

    def keys_and_values(self) -> tuple[Tensor, Tensor] | None:
        if self._layer is None:
            return None
        keys, values, first_kept = self.pages.read(self._layer)
        return None if any(first_kept) else (torch.from_numpy(keys), torch.from_numpy(values))

    def planned(self, past: Past) -> PlannedLayer | LinearAttentionLayer:
        pages = self.pages
        if self._layer is None:
            return self._stock_state()
        result = PlannedLayer(self.index, self._layer == 0, pages.layout.layers[self._layer].heads, past)
        if pages.tokens:
            keys, values, first_kept = pages.read(self._layer)
            mask = torch.from_numpy(pages.mask[:, : pages.tokens] != 0) if pages.is_padded else None
            result.restore(torch.from_numpy(keys), torch.from_numpy(values), mask, first_kept)
        return result

    def _stock_state(self) -> LinearAttentionLayer:
        layer, pages = LinearAttentionLayer(), self.pages
        for shape in (x for x in pages.layout.states if x.place == self.index and pages.tokens):
            state, kernel = torch.from_numpy(pages.states.read(shape)), shape.kernel
            if isinstance(kernel, GatedDelta):
                layer.update_recurrent_state(state.unflatten(1, (-1, kernel.key_size, kernel.value_size)))
            else:
                layer.update_conv_state(state.unflatten(1, (kernel.taps, -1)).mT)
        # Later releases of transformers count the tokens here too.
        vars(layer).get("cumulative_length_linear", torch.zeros(())).fill_(pages.tokens)
        return layer


def pages_for(cache: Any, layout: CacheLayout, batch: int) -> PagedCache:
    """The pages that `cache` holds, or new ones if it is empty or None."""
    if cache is None:
        return PagedCache(layout, batch)
    if type(cache) is not DynamicCache or cache.offloading:
        raise CannotCapture(f"its cache is a {type(cache).__name__}")
    layers, wanted = cache.layers, layout.blocks
    if len(layers) == wanted and type(first := layers[0]) is PagedLayer and first.pages.tokens:
        pages: PagedCache = first.pages
        if pages.layout is not layout:
            if any(
                getattr(pages.layout, name) != getattr(layout, name)
                for name in ("layers", "states", "target")
            ):
                raise CannotCapture("its cache was filled under another plan or in other number formats")
            pages.layout = layout
        if len(pages) != batch:
            raise CannotCapture("its cache holds another number of sequences")
        return pages
    if any(type(x) not in (*PLAIN_LAYERS, LinearAttentionLayer, PlannedLayer, PagedLayer) for x in layers):
        raise CannotCapture("its cache has layers of an unknown kind")
    if any(x.get_seq_length() for x in layers if isinstance(x, CacheLayerMixin)):
        raise CannotCapture("its cache was filled by a call that was not captured")
    if any(getattr(x, "record_past", False) for x in layers if type(x) is LinearAttentionLayer):
        raise CannotCapture(
            "its cache is to take back tokens from a hybrid's state, as for assisted generation"
        )
    owners = [layer.place for number, layer in enumerate(layout.layers) if layer.owner == number]
    if len(layers) <= owners[-1] and cache.layer_class_to_replicate is None:
        raise CannotCapture("its cache has too few layers")
    return PagedCache(layout, batch)


def attach(pages: PagedCache, cache: Any) -> Any:
    """`cache`, or a new one if it is None, holding `pages`."""
    cache = DynamicCache() if cache is None else cache
    if not cache.layers or getattr(cache.layers[0], "pages", None) is not pages:
        cache.layers[:] = [PagedLayer(pages, index) for index in range(pages.layout.blocks)]
    return cache
