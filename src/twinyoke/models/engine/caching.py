"""A paged cache as the layers of a transformers cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..cache import ConvertedLayer, Past, PlannedLayer
from .graph import CannotCapture
from .pages import CacheLayout, PagedCache


class PagedLayer(ConvertedLayer):
    """All layers share one `PagedCache`. transformers changes each in turn, so only the first acts."""

    is_croppable = True

    def __init__(self, pages: PagedCache, index: int) -> None:
        super().__init__(index)
        self.pages = pages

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
        keys, values, first_kept = self.pages.read(self.index)
        return None if any(first_kept) else (torch.from_numpy(keys), torch.from_numpy(values))

    def planned(self, past: Past) -> PlannedLayer:
        pages = self.pages
        result = PlannedLayer(self.index, pages.layout.layers[self.index].heads, past)
        if pages.tokens:
            keys, values, first_kept = pages.read(self.index)
            mask = torch.from_numpy(pages.mask[:, : pages.tokens] != 0) if pages.is_padded else None
            result.restore(torch.from_numpy(keys), torch.from_numpy(values), mask, first_kept)
        return result


def pages_for(cache: Any, layout: CacheLayout, batch: int) -> PagedCache:
    """The pages that `cache` holds, or new ones if it is empty or None."""
    if cache is None:
        return PagedCache(layout, batch)
    if type(cache) is not DynamicCache or cache.offloading:
        raise CannotCapture(f"its cache is a {type(cache).__name__}")
    layers, wanted = cache.layers, len(layout.layers)
    if len(layers) == wanted and type(first := layers[0]) is PagedLayer and first.pages.tokens:
        pages: PagedCache = first.pages
        if pages.layout is not layout:
            if (pages.layout.layers, pages.layout.target) != (layout.layers, layout.target):
                raise CannotCapture("its cache was filled under another plan or in other number formats")
            pages.layout = layout
        if len(pages) != batch:
            raise CannotCapture("its cache holds another number of sequences")
        return pages
    if any(
        type(x) not in (DynamicLayer, DynamicSlidingWindowLayer, PlannedLayer, PagedLayer) for x in layers
    ):
        raise CannotCapture("its cache has layers of an unknown kind")
    if any(cache.get_seq_length(index) for index in range(len(layers))):
        raise CannotCapture("its cache was filled by a call that was not captured")
    if len(layers) < wanted and cache.layer_class_to_replicate is None:
        raise CannotCapture("its cache has too few layers")
    return PagedCache(layout, batch)


def attach(pages: PagedCache, cache: Any) -> Any:
    """`cache`, or a new one if it is None, holding `pages`."""
    cache = DynamicCache() if cache is None else cache
    if not cache.layers or getattr(cache.layers[0], "pages", None) is not pages:
        cache.layers[:] = [PagedLayer(pages, index) for index in range(len(pages.layout.layers))]
    return cache
