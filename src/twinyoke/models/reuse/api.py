"""`PrefixCache`: `generate` that reads no prefix twice."""

import threading
from typing import Any

import torch
from torch import Tensor

from ..cache import cache_argument
from ..engine.base import CHUNK
from ..engine.guard import sample_of
from ..mapped import unread
from ..saving import plan_of
from ..wrappers import unwrapped
from .prefixes import Prefixes, Reader
from .steps import engine_of, reusable_tokens, steps_for

DEFAULT_MEMORY = 2 << 30
_OWN = ("cache", "past_key_values", "use_cache", "cache_implementation", "assistant_model")
_ASSISTED = ("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")


class PrefixCache:
    """Keeps what a converted model has read, in up to `memory` bytes, and drops the least recently used
    first."""

    def __init__(self, model: Any, memory: int = DEFAULT_MEMORY) -> None:
        if not isinstance(memory, int) or memory <= 0:
            raise ValueError(f"memory must be a positive number of bytes, not {memory!r}")
        self._model, self._memory, self._lock = unwrapped(model), memory, threading.Lock()
        self._version: Any = None
        self.cached_tokens = 0
        """How many tokens of the last prompt were not computed again."""
        self._current()

    def _current(self) -> Prefixes:
        """What was kept is dropped if the model has changed."""
        model, engine = self._model, engine_of(self._model)
        with unread():
            weights = list(model.parameters())
            writes = [0 if x.is_inference() else x._version for x in weights]
            version = (
                engine,
                plan_of(model),
                model.dtype,
                model.device,
                writes,
                sample_of(x for x in weights if x.is_cpu),
            )
        if version != self._version:
            self._prefixes, self._version = Prefixes(steps_for(model, engine), self._memory), version
        return self._prefixes

    @torch.no_grad()
    def generate(self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Any:
        """As `model.generate`, for one sequence without padding. It resumes from the longest known prefix."""
        if input_ids.ndim != 2 or len(input_ids) != 1 or not input_ids.numel():
            raise ValueError(f"input_ids must be [1, tokens], not {list(input_ids.shape)}")
        if attention_mask is not None and not attention_mask.all():
            raise ValueError("a PrefixCache takes a sequence without padding")
        settings = (options.get("generation_config") or self._model.generation_config).to_dict() | options
        if others := [name for name, x in options.items() if name in _OWN or isinstance(x, Tensor)]:
            raise ValueError(
                f"a PrefixCache knows a prompt by its tokens alone, so it cannot take {others[0]}"
            )
        if name := next(filter(settings.get, _ASSISTED), None):
            raise ValueError(f"assisted generation reads its whole prompt again, so it cannot take {name}")
        if input_ids.shape[1] > (limit := reusable_tokens(self._model.config)):
            raise ValueError(
                f"the prompt has {input_ids.shape[1]} tokens, and this model's prefixes hold up to {limit}"
            )
        rows = max(settings.get("num_beams") or 1, settings.get("num_return_sequences") or 1)
        with self._lock:
            prefixes, tokens = self._current(), input_ids[0].tolist()
            reader = self._read(prefixes, tokens)
            cache = prefixes.steps.for_transformers(reader.cache)
            if rows > 1 and reader.done:
                cache.reorder_cache(torch.zeros(rows, dtype=torch.long))
            given = {"use_cache": True} | ({cache_argument(self._model): cache} if reader.done else {})
            output = self._model.generate(
                input_ids, attention_mask=torch.ones_like(input_ids), **given, **options
            )
            reader.tokens = getattr(output, "sequences", output)[0].tolist()
            reader.done = len(reader.tokens) - 1
            # A call that was not captured leaves the pages behind.
            is_current = cache is reader.cache or getattr(cache.layers[0], "pages", None) is reader.cache
            if rows == 1 and is_current and cache.get_seq_length() == reader.done <= limit:
                prefixes.keep(reader)
            del reader, cache, given
            prefixes.make_room(0)
        return output

    def _read(self, prefixes: Prefixes, tokens: list[int]) -> Reader:
        """All but the last token."""
        reader = prefixes.resume(tokens) if prefixes.most_tokens(len(tokens)) == len(tokens) else None
        if reader is None:
            raise ValueError(
                f"{len(tokens)} tokens need {prefixes.steps.bytes_for(len(tokens)):,} bytes, "
                f"and the PrefixCache has {self._memory:,}"
            )
        self.cached_tokens = reader.done
        while left := len(tokens) - 1 - reader.done:
            feed = reader.feed(min(CHUNK, left))
            prefixes.make_room(prefixes.steps.bytes_to_run(feed))
            prefixes.steps.run([feed])
            prefixes.advance(reader, feed)
        prefixes.keep(reader)
        return reader
