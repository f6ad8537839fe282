"""Run a converted language model on sequences that each have a cache of their own: captured, or not."""

import copy
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache

from twinyoke.headplan.kinds.head import MAX_TOKENS
from twinyoke.kernels.cpu.step.pages import PAGE

from ..cache import cache_argument, cache_bytes
from ..engine.caching import attach
from ..engine.dispatch import dispatcher_of
from ..engine.graph import CannotCapture
from ..engine.ledger import Ledger
from ..engine.pages import PagedCache
from ..engine.running import Engine, Part
from ..families import layers_of, state_places, token_limit
from ..wrappers import text_config


class Feed(NamedTuple):
    """More tokens for one sequence."""

    cache: Any
    tokens: NDArray[np.int64]
    wants_logits: bool
    """Of the last token."""


class Steps(Protocol):
    numbers: str
    """The number formats that run, in words."""
    can_cut: bool
    """Whether `cut` can take tokens back."""
    takes_several: bool
    """Whether `run` takes more than one sequence."""

    @property
    def used(self) -> int:
        """The bytes of all its caches that are alive."""

    def new(self) -> Any: ...

    def copy(self, cache: Any) -> Any: ...

    def cut(self, cache: Any, count: int) -> None: ...

    def run(self, feeds: Sequence[Feed]) -> list[Tensor]:
        """The logits that are wanted. There are at most `CHUNK` tokens. After an error the caches are as
        before."""

    def bytes_to_run(self, feed: Feed) -> int: ...

    def bytes_to_copy(self, cache: Any) -> int: ...

    def bytes_for(self, tokens: int) -> int:
        """The most that a running sequence of that length takes."""

    def for_transformers(self, cache: Any) -> Any:
        """What continues `cache` in place."""


def reusable_tokens(config: Any) -> int:
    """Past some length, LongRoPE and dynamic RoPE change every earlier key too, so no prefix would hold."""
    config, limit = text_config(config), token_limit(config)
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [x for x in rope.values() if isinstance(x, dict)] or [rope]:
        if settings.get("rope_type") == "longrope":
            limit = min(
                limit,
                settings.get("original_max_position_embeddings") or config.original_max_position_embeddings,
            )
        elif settings.get("rope_type") == "dynamic":
            limit = min(limit, config.max_position_embeddings)
    return limit


def engine_of(model: Any) -> Engine | None:
    """If there is none, the user is told why."""
    if (dispatcher := dispatcher_of(model)) is None or not hasattr(model, "generate"):
        raise ValueError("reusing prefixes needs a converted language model: call convert or apply first")
    if model.training:
        raise ValueError("the model is in training mode: call model.eval()")
    try:
        engine = dispatcher.engine(model, is_brief=False)
    except CannotCapture as reason:
        dispatcher.decline(str(reason))
        return None
    assert isinstance(engine, Engine)
    dispatcher.announce(engine)
    return engine


def steps_for(model: Any, engine: Engine | None) -> Steps:
    return _Captured(engine) if engine else _Uncaptured(model)


class _Captured:
    """Copies share their pages, and all the sequences of a step share one launch."""

    takes_several = True

    def __init__(self, engine: Engine) -> None:
        self._engine, self._ledger = engine, Ledger()
        self.numbers, self.can_cut = engine.numbers, not engine.layout.states

    @property
    def used(self) -> int:
        return self._ledger.used

    def new(self) -> PagedCache:
        return PagedCache(self._engine.layout, 1, self._ledger)

    def copy(self, cache: PagedCache) -> PagedCache:
        return cache.fork()

    def cut(self, cache: PagedCache, count: int) -> None:
        cache.forget(count)

    def run(self, feeds: Sequence[Feed]) -> list[Tensor]:
        parts = [
            Part(
                cache,
                0,
                tokens,
                np.arange(cache.tokens, cache.tokens + len(tokens)),
                len(tokens) - wants_logits,
            )
            for cache, tokens, wants_logits in feeds
        ]
        if not all(self._engine.accepts({"input_ids": x.tokens, "position_ids": x.positions}) for x in parts):
            raise ValueError("there are tokens or positions that the model has no embedding for")
        return list(self._engine.run_together(parts))

    def bytes_to_run(self, feed: Feed) -> int:
        return int(feed.cache.bytes_to_add(len(feed.tokens)))

    def bytes_to_copy(self, cache: PagedCache) -> int:
        return 0

    def bytes_for(self, tokens: int) -> int:
        layout = self._engine.layout
        states = 4 * sum(shape.kernel.state_floats for shape in layout.states)
        return (-(-tokens // PAGE) + 1) * sum(layout.block_bytes.values()) + 2 * states

    def for_transformers(self, cache: PagedCache) -> Any:
        return attach(cache, None)


class _Uncaptured:
    """The model's own code takes one sequence at a time, and a copy has its own memory."""

    takes_several = False

    def __init__(self, model: Any) -> None:
        self._model, layers = model, layers_of(model)
        self._alive: weakref.WeakSet[Any] = weakref.WeakSet()
        self.numbers = f"all in {str(model.dtype).removeprefix('torch.')}, uncaptured"
        kinds = [route.kind for layer in layers for route in layer.attention.twinyoke.heads.routes]
        keeps_all = all(not x.has_state and x.reach(True, MAX_TOKENS).behind == MAX_TOKENS for x in kinds)
        self.can_cut = keeps_all and not state_places(model.config)
        self._token_bytes = 2 * model.dtype.itemsize * sum(x.kv_heads * x.head_size for x in layers)
        self._fixed_bytes = 0
        self.run([Feed(cache := self.new(), np.zeros(1, np.int64), False)])
        self._fixed_bytes = cache_bytes(cache)
        """States, and a buffer's least spare room."""

    @property
    def used(self) -> int:
        return sum(vars(cache).get("twinyoke_bytes", 0) for cache in self._alive)

    def _counted(self, cache: Any) -> Any:
        self._alive.add(cache)
        vars(cache)["twinyoke_bytes"] = cache_bytes(cache)
        return cache

    def new(self) -> Any:
        return DynamicCache(config=self._model.config)

    def copy(self, cache: Any) -> Any:
        return self._counted(copy.deepcopy(cache))

    def cut(self, cache: Any, count: int) -> None:
        cache.crop(-count)

    @torch.no_grad()
    def run(self, feeds: Sequence[Feed]) -> list[Tensor]:
        (feed,), model = feeds, self._model
        tokens = torch.from_numpy(feed.tokens)[None].to(model.device)
        output = model(tokens, use_cache=True, logits_to_keep=1, **{cache_argument(model): feed.cache})
        self._counted(feed.cache)
        return [output.logits[0, -1].float().cpu()] * feed.wants_logits

    def bytes_to_run(self, feed: Feed) -> int:
        after = self.bytes_for(int(feed.cache.get_seq_length()) + len(feed.tokens))
        return max(0, after - self.bytes_to_copy(feed.cache))

    def bytes_to_copy(self, cache: Any) -> int:
        return cache_bytes(cache)

    def bytes_for(self, tokens: int) -> int:
        return int(self._fixed_bytes + (tokens + tokens // 32) * self._token_bytes)

    def for_transformers(self, cache: Any) -> Any:
        return cache
