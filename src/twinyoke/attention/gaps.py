"""Windows that count real tokens, where padding lies between them.

A kernel's window counts positions. So gaps, the padding that follows a real token, are taken out first.
Padding on the left stays: it uses up no window, and it counts towards `Growth`'s positions.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .kv_cache import KVCache
from .problem import empty_output


def outside_gaps(mask: Tensor) -> Tensor:
    """Of a [batch, tokens] mask: the real tokens, and the padding before the first."""
    return mask | (mask.cumsum(1) == 0)


def has_gaps(mask: Tensor) -> Tensor:
    """Whether some row has padding between real tokens."""
    return (mask & ((~outside_gaps(mask)).cumsum(1) > 0)).any()


def attend_without_gaps(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Tensor
) -> Tensor:
    """`attend(q, k, v, mask)` for whole sequences, with the padding in their gaps moved to the end."""
    is_moved = ~outside_gaps(mask)
    order = is_moved.int().argsort(dim=1, stable=True)

    def reordered(x: Tensor, places: Tensor) -> Tensor:
        return x.gather(2, places[:, None, :, None].expand_as(x))

    out = attend(*(reordered(x, order) for x in (q, k, v)), mask.gather(1, order))
    # The padding has seen later tokens, so it gets zeros.
    return reordered(out, order.argsort(dim=1)).masked_fill(is_moved[:, None, :, None], 0)


def pick_heads(from_first: Sequence[bool], first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([(first if flag else second)[:, head] for head, flag in enumerate(from_first)], 1)


class RowCaches:
    """A `KVCache` for each row of a batch, given only the tokens outside gaps. The others get zeros.

    Heads that are flagged in `by_position` count padding too. If there are any, `whole` is given every token.
    """

    def __init__(
        self, rows: list[KVCache], given: Tensor, whole: KVCache | None, by_position: Sequence[bool]
    ) -> None:
        self._whole, self._by_position = whole if any(by_position) else None, by_position
        self._rows, self._given = rows, given
        """[batch, tokens] on the CPU: which tokens each row's cache was given."""
        self.routes, self.growth, self.can_forget = rows[0].routes, rows[0].growth, rows[0].can_forget

    @staticmethod
    def split(cache: KVCache, batch: int, by_position: Sequence[bool]) -> "RowCaches":
        rows = [cache.fork() for _ in range(batch)]
        for number, row in enumerate(rows):
            row.rearrange_batch(lambda x, number=number: x[number : number + 1].clone())  # type: ignore[misc]
        return RowCaches(
            rows, torch.ones(batch, cache.tokens, dtype=torch.bool, device="cpu"), cache, by_position
        )

    @staticmethod
    def restored(
        empty: KVCache,
        k: Tensor,
        v: Tensor,
        mask: Tensor,
        first_kept: Sequence[int],
        by_position: Sequence[bool],
    ) -> "RowCaches":
        """As `KVCache.restore`."""
        given, rows = outside_gaps(mask), [empty.fork() for _ in mask]
        for row, keys, values, real, kept in zip(rows, k, v, mask, given, strict=True):
            firsts = [int(kept[:first].sum()) for first in first_kept]
            row.restore(keys[None, :, kept], values[None, :, kept], real[None, kept], firsts)
        if any(by_position):
            empty.restore(k, v, mask, first_kept)
        return RowCaches(rows, given.cpu(), empty, by_position)

    @property
    def tokens(self) -> int:
        return self._given.shape[1]

    def fork(self) -> "RowCaches":
        return RowCaches(
            [row.fork() for row in self._rows],
            self._given,
            self._whole and self._whole.fork(),
            self._by_position,
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *settings: Any) -> Tensor:
        """Unlike `KVCache.attend`'s, this `mask` covers the past too."""
        if len(q) != len(self._rows):
            raise ValueError(f"the cache was filled with a batch of {len(self._rows)}, not of {len(q)}")
        real = (
            torch.ones(len(q), self.tokens + q.shape[2], dtype=torch.bool, device="cpu")
            if mask is None
            else mask.cpu()
        )
        given, out = outside_gaps(real)[:, self.tokens :], empty_output(q, v).zero_()
        for number, row in enumerate(self._rows):
            if len(places := given[number].nonzero()[:, 0]):
                row_mask = real[number, None, self.tokens + places]
                places = places.to(q.device)
                queries, keys, values = (x[number, None, :, places] for x in (q, k, v))
                key_mask = None if row_mask.all() else row_mask.to(q.device)
                out[number][:, places] = row.attend(queries, keys, values, key_mask, *settings)[0]
        if self._whole:
            new_mask = None if mask is None else mask[:, self.tokens :]
            out = pick_heads(self._by_position, self._whole.attend(q, k, v, new_mask, *settings), out)
        self._given = torch.cat([self._given, given], 1)
        return out

    def _given_among_last(self, tokens: int) -> list[int]:
        return self._given[:, max(0, self.tokens - tokens) :].sum(1).tolist()

    def check_forget(self, tokens: int) -> None:
        for row, count in zip(self._rows, self._given_among_last(tokens), strict=True):
            row.check_forget(count)
        if self._whole:
            self._whole.check_forget(tokens)

    def forget(self, tokens: int) -> None:
        self.check_forget(tokens)
        for row, count in zip(self._rows, self._given_among_last(tokens), strict=True):
            row.forget(count)
        if self._whole:
            self._whole.forget(tokens)
        self._given = self._given[:, : max(0, self.tokens - tokens)]

    def rearrange_batch(self, change: Callable[[Tensor], Tensor]) -> None:
        numbers = change(torch.arange(len(self._rows), device="cpu"))
        rows = [self._rows[number].fork() for number in numbers.tolist()]
        for place, row in enumerate(rows):
            if numbers[place] in numbers[:place]:  # A copy must not write to the same memory.
                row.rearrange_batch(torch.clone)
        self._rows, self._given = rows, self._given[numbers]
        if self._whole:
            self._whole.rearrange_batch(change)

    def keys_and_values(self) -> tuple[Tensor, Tensor] | None:
        """As `KVCache`'s, with zeros for the padding that was taken out."""
        parts = [part for row in self._rows if (part := row.keys_and_values())]
        if len(parts) < len(self._rows):
            return None
        k, v = (x.new_zeros(len(parts), x.shape[1], self.tokens, x.shape[3]) for x in parts[0])
        for number, ((keys, values), given) in enumerate(zip(parts, self._given, strict=True)):
            k[number][:, given], v[number][:, given] = keys[0], values[0]
        return k, v

    def tensors(self) -> list[Tensor]:
        return [x for cache in (*self._rows, self._whole) if cache for x in cache.tensors()]
