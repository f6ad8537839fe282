"""Causal attention over a stream of tokens, remembering only what each key/value head needs."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from twinyoke.headplan.growth import Growth
from twinyoke.headplan.kinds import Head, Linear
from twinyoke.headplan.kinds.head import MAX_TOKENS
from twinyoke.headplan.routes import Route, by_kernel

from . import learned
from .api import attend_checked
from .dispatch import needs_gradients, solve
from .learned import FeatureMap
from .problem import Problem, empty_lse, empty_output
from .runs import attend_runs, join_runs
from .sink_logits import check_kinds, with_sinks

ROLLBACK = 32
"""Tokens kept beyond a window, so that speculative decoding can take as many back."""


def too_far_back(tokens: int) -> ValueError:
    return ValueError(
        f"cannot take back {tokens} tokens: Window heads keep only {ROLLBACK} beyond their window"
    )


def _spare(tokens: int) -> int:
    """Room left after `tokens`, so that most decode steps copy nothing but their own token."""
    return max(32, tokens // 32)


class _Store:
    """Keys and values of the heads that need the same tokens: their sinks, then the most recent ones.

    Attending to this shortened sequence gives the same result as attending to the whole: the first
    unmasked tokens are still first, and distances within the window are unchanged.
    """

    def __init__(
        self, routes: list[Route], behind: int, sinks: int, growth: Growth | None, k: Tensor, v: Tensor
    ) -> None:
        kv_heads = sorted({route.kv_head for route in routes})
        self._readers = [(route.head, kv_heads.index(route.kv_head)) for route in routes]
        self.routes: tuple[Route, ...] = ()
        self.learned_routes: tuple[Route, ...] = ()
        consecutive = kv_heads[-1] - kv_heads[0] + 1 == len(kv_heads)
        self.kv_heads: slice | Tensor = slice(kv_heads[0], kv_heads[-1] + 1)
        if not consecutive:  # Made on the device, since an upload would wait for it.
            self.kv_heads = torch.stack([k.new_full((), head, dtype=torch.long) for head in kv_heads])
        self._behind, self.sinks, self._growth = behind, sinks, growth
        self.k, self.v = (x.new_empty(x.shape[0], len(kv_heads), 0, x.shape[3]) for x in (k, v))
        self.mask: Tensor | None = None
        """[batch, length], or None while every token is real."""
        self.length = 0
        self.has_gap = False
        self.tails: dict[Linear, Tensor] = {}
        """The state of its learned heads."""

    def use(self, kinds: Sequence[Head]) -> None:
        """Take the kinds of its heads from `kinds`, which has one for each head of the layer."""
        routes = [Route(head, kv_head, kinds[head]) for head, kv_head in self._readers]
        self.routes = by_kernel([learned.windowed(route) for route in routes]).softmax
        self.learned_routes = learned.learned_routes(routes)
        if not self.learned_routes:
            self.tails = {}

    def reads(self, route: Route) -> bool:
        return any(head == route.head for head, _ in self._readers)

    def behind(self, position: int) -> int:
        """How many keys before `position` must be kept, besides the sinks."""
        return self._growth.keys_behind(self._behind, position) if self._growth else self._behind

    def append(self, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
        start, end = self.length, self.length + k.shape[2]
        # Writing in place would spoil what autograd saved, and is not allowed on an inference tensor.
        frozen = self.k.requires_grad or self.v.requires_grad or needs_gradients(k, v)
        if end > self.k.shape[2] or frozen or self.k.is_inference() > torch.is_inference_mode_enabled():
            self._move(self.k[:, :, :start], self.v[:, :, :start], end)
        self.k[:, :, start:end] = k[:, self.kv_heads]
        self.v[:, :, start:end] = v[:, self.kv_heads]
        if mask is not None or self.mask is not None:
            past = k.new_ones(len(k), start, dtype=torch.bool) if self.mask is None else self.mask
            new = k.new_ones(len(k), end - start, dtype=torch.bool) if mask is None else mask
            self.mask = torch.cat([past, new], 1)
        self.length = end

    def trim(self, position: int) -> None:
        """Drop the tokens between the sinks and the window, once the spare room is used up."""
        recent = self.behind(position) + ROLLBACK
        kept = self.sinks + recent
        if self.length >= kept + _spare(kept):
            self.keep_only(recent)

    def keep_only(self, recent: int) -> None:
        """Keep the sinks, and that many of the last tokens."""
        kept = self.sinks + recent
        old = self.length - recent
        positions = torch.arange(old - self.sinks, self.length, device=self.k.device).repeat(len(self.k), 1)
        if self.mask is None:
            positions[:, : self.sinks] -= old - self.sinks
        else:  # Real tokens first. Where a row has too few, masked ones fill the places.
            real_first = (~self.mask[:, :old]).int().argsort(dim=1, stable=True)
            positions[:, : self.sinks] = real_first[:, : self.sinks]
            self.mask = self.mask.gather(1, positions)
        rows = torch.arange(len(self.k), device=self.k.device)[:, None]
        k, v = (x[rows, :, positions].transpose(1, 2) for x in (self.k, self.v))
        self._move(k, v, kept)
        self.length, self.has_gap = kept, True

    def _move(self, k: Tensor, v: Tensor, needed: int) -> None:
        self.k, self.v = (x.new_empty(*x.shape[:2], needed + _spare(needed), x.shape[3]) for x in (k, v))
        self.k[:, :, : k.shape[2]] = k
        self.v[:, :, : v.shape[2]] = v


def _form_of(k: Tensor, v: Tensor) -> tuple[object, ...]:
    return *k.shape[:2], k.shape[3], v.shape[3], k.dtype, k.device


class KVCache:
    """One layer's past. Feeding it tokens in any portions gives what `attend` gives for all at once.

    With `growth`, each query has the kinds that its position gives it.
    """

    def __init__(self, routes: tuple[Route, ...], growth: Growth | None = None) -> None:
        self.routes, self.growth = routes, growth
        self._kinds = tuple(route.kind for route in routes)
        self.can_forget = not any(kind.has_state for kind in self._kinds)
        self.tokens = 0
        self.keeps_all = False
        """Whether tokens that have left every window are kept all the same."""
        self._stores: list[_Store] = []
        self._states: dict[Linear, Tensor] = {}
        self._form: tuple[object, ...] = ()
        self._use(self._kinds, 0)

    def _use(self, kinds: Sequence[Head], position: int) -> None:
        """Switch to the kinds of the query at `position`. They serve from `_start` to `_stop - 1`."""
        self._start, self._stop = self.growth.step_at(position) if self.growth else (0, MAX_TOKENS)
        routes = [route._replace(kind=kind) for route, kind in zip(self.routes, kinds, strict=True)]
        self._windowed = tuple(map(learned.windowed, routes))
        self._linear_routes = tuple(route for route in self._windowed if route.kind.kernel == "linear")
        self._has_learned = bool(learned.learned_routes(routes))
        if not self._linear_routes:
            self._states = {}
        for store in self._stores:
            store.use(kinds)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None,
        scale: float, softcap: float | None, feature_map: FeatureMap | None = None,
        sink_logits: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Attend from new tokens to themselves and the past. The arguments hold only new tokens."""
        check_kinds(() if sink_logits is None else self._kinds)
        form = _form_of(k, v)
        if self.tokens == 0:
            self._form, self._stores, self._states = form, self._new_stores(k, v), {}
            self._use(self._kinds, 0)
        elif form != self._form:
            raise ValueError(
                "the cache was filled with (batch, heads, key size, value size, dtype, device) = "
                f"{self._form}, but the new tokens have {form}"
            )
        past, end = self.tokens, self.tokens + k.shape[2]
        if end > MAX_TOKENS:
            raise ValueError(f"a cache takes at most {MAX_TOKENS} tokens")
        if self.growth is None or (self._start <= past and end <= self._stop):
            return self._attend_run(q, k, v, mask, scale, softcap, feature_map, sink_logits)

        runs = self.growth.runs(self._kinds, past, end)
        if past == 0:  # One launch serves every head of a run, and no later query reads a state.
            out = attend_runs(attend_checked, q, k, v, runs, scale, mask, softcap, feature_map, sink_logits)
            for store in self._stores:
                store.append(k, v, mask)
                self._trim(store, end)
            self.tokens = end
            return out
        outputs = []
        for start, stop, kinds in runs:
            self._use(kinds, max(start, stop - 1))
            part = slice(start - past, stop - past)
            inputs = q[:, :, part], k[:, :, part], v[:, :, part], None if mask is None else mask[:, part]
            outputs.append(self._attend_run(*inputs, scale, softcap, feature_map, sink_logits))
        return join_runs(outputs)

    def _attend_run(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None,
        scale: float, softcap: float | None, feature_map: FeatureMap | None, sink_logits: Tensor | None,
    ) -> Tensor:  # fmt: skip
        """Attend from new tokens over which no head's kind changes."""
        out, lse = empty_output(q, v), empty_lse(q) if self._has_learned or sink_logits is not None else None
        # With no past, the new tokens are all there is, and one launch serves every head.
        if fresh := self._linear_routes if self.tokens else self._windowed:
            solve(problem := Problem(q, k, v, out, fresh, True, scale, mask, softcap, self._states, lse))
            out, lse = problem.out, problem.lse
        for store in self._stores:
            store.append(k, v, mask)
            keys, values = store.k.narrow(2, 0, store.length), store.v.narrow(2, 0, store.length)
            problem = Problem(q, keys, values, out, store.routes, True, scale, store.mask, softcap, lse=lse)
            if self.tokens and store.routes:
                solve(problem)
                out, lse = problem.out, problem.lse
            if store.learned_routes:
                assert feature_map
                problem.routes, problem.states = store.learned_routes, store.tails
                out = learned.add_tails(problem, feature_map, k.shape[2])
            self._trim(store, self.tokens + k.shape[2])
        self.tokens += k.shape[2]
        return out if sink_logits is None or lse is None else with_sinks(out, lse, sink_logits)

    def _trim(self, store: _Store, position: int) -> None:
        if not self.keeps_all:
            store.trim(position)

    def restore(self, k: Tensor, v: Tensor, mask: Tensor | None, first_kept: Sequence[int]) -> None:
        """Start from the keys and values of all past tokens. No head may have a state.

        For each key/value head, those before `first_kept` are only placeholders, except for its sinks.
        """
        self._form, self._stores = _form_of(k, v), self._new_stores(k, v)
        self.tokens = k.shape[2]
        self._use(self._kinds, 0)
        for store in self._stores:
            store.append(k, v, mask)
            if (
                first := max(first_kept[route.kv_head] for route in self.routes if store.reads(route))
            ) > store.sinks:
                store.keep_only(self.tokens - first)

    def _new_stores(self, k: Tensor, v: Tensor) -> list[_Store]:
        readers = list(self.routes)
        if growth := self.growth:  # A head with a state turns exact, and then reads the keys themselves.
            readers += [route._replace(kind=growth.kind_at(route.kind, growth.after)) for route in readers]
        needs: dict[int, tuple[int, int]] = {}
        stored_heads = set()
        for head, kv_head, kind in readers:
            if (need := kind.cache_need()) is not None:
                behind, sinks = need
                most_behind, most_sinks = needs.get(kv_head, (0, 0))
                behind = max(behind, most_behind)
                needs[kv_head] = (behind, max(sinks, most_sinks) if behind < MAX_TOKENS else 0)
                stored_heads.add(head)
        sharing: dict[tuple[int, int], list[Route]] = {}
        for route in self.routes:
            if route.head in stored_heads:
                sharing.setdefault(needs[route.kv_head], []).append(route)
        return [_Store(routes, *need, growth, k, v) for need, routes in sharing.items()]

    def fork(self) -> "KVCache":
        """A copy that shares the buffers, of which only one of the two may go on to fill the spare room."""
        twin = copy.copy(self)
        twin._stores, twin._states = [copy.copy(store) for store in self._stores], dict(self._states)
        for store in twin._stores:
            store.tails = dict(store.tails)
        return twin

    def keys_and_values(self) -> tuple[Tensor, Tensor] | None:
        """Copies of them, as [batch, key/value heads, tokens, dim]; or None unless all are kept."""
        stores = self._stores
        if any(x.has_gap for x in stores) or sum(x.k.shape[1] for x in stores) != self._form[1]:
            return None
        shape = (len(stores[0].k), self.routes[-1].kv_head + 1, self.tokens)
        k, v = (x.new_empty(*shape, x.shape[3]) for x in (stores[0].k, stores[0].v))
        for store in stores:
            k[:, store.kv_heads], v[:, store.kv_heads] = (x[:, :, : self.tokens] for x in (store.k, store.v))
        return k, v

    def check_forget(self, tokens: int) -> None:
        if 0 < tokens < self.tokens:
            left = self.tokens - tokens
            if not (self.can_forget or (self.growth and left >= self.growth.after)):
                raise ValueError("tokens cannot be taken back out of a Linear head's state, or a tail's")
            if any(s.has_gap and s.length - s.sinks - tokens < s.behind(left) for s in self._stores):
                raise too_far_back(tokens)

    def forget(self, tokens: int) -> None:
        """Take back the last `tokens` tokens, or raise and change nothing."""
        tokens = min(tokens, self.tokens)
        self.check_forget(tokens)
        for store in self._stores:
            store.length = max(0, store.length - tokens)
            store.mask = None if store.mask is None else store.mask[:, : store.length]
        self.tokens -= tokens

    def rearrange_batch(self, change: Callable[[Tensor], Tensor]) -> None:
        """Apply `change`, which picks or repeats batch rows, to all that is remembered."""
        for store in self._stores:
            store.k, store.v = change(store.k), change(store.v)
            store.mask = None if store.mask is None else change(store.mask)
            store.tails = {kind: change(state) for kind, state in store.tails.items()}
        self._states = {kind: change(state) for kind, state in self._states.items()}
        if tensors := self.tensors():
            self._form = (len(tensors[0]), *self._form[1:])

    def tensors(self) -> list[Tensor]:
        stored = [x for store in self._stores for x in (store.k, store.v, store.mask, *store.tails.values())]
        return [x for x in (*stored, *self._states.values()) if x is not None]
