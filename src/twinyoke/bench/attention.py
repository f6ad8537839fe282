"""`attend` against SDPA, and against compiled flex_attention."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from twinyoke.attention import Full, Linear, Window, attend
from twinyoke.attention.reference import attend_reference
from twinyoke.headplan.kinds import Head

from .setting import Setting, relative_error
from .timing import Contender, Race

_HEADS, _DIM, _WINDOW = 16, 64, 128
_MIX: list[Head] = [*[Window(_WINDOW)] * 3, *[Linear(features=64)] * 13]
_CHECKED_ROWS = 4

_Error = Callable[[Tensor], float]


def races(setting: Setting) -> Iterator[Race]:
    tokens = setting.sizes.tokens
    q, k, v = setting.random(3, 1, _HEADS, tokens, _DIM)

    def race(work: str, heads: Head | Sequence[Head], error: _Error, peers: list[Contender]) -> Race:
        ours = Contender("twinyoke", partial(attend, q, k, v, heads), error)
        return Race(f"{work}, {tokens} tokens", ours, peers, setting.tolerance)

    causal, full = partial(F.scaled_dot_product_attention, q, k, v, is_causal=True), _error(q, k, v, Full())
    yield race("causal attention", Full(), full, [Contender("SDPA", causal, full)])

    windowed = _error(q, k, v, Window(_WINDOW))
    peers = [Contender("SDPA in blocks", _sdpa_in_blocks(q, k, v), windowed)]
    if setting.torch_compile:
        peers.append(Contender("flex_attention", _flex(q, k, v), windowed))
    yield race(f"window of {_WINDOW}", Window(_WINDOW), windowed, peers)

    mixed = _error(q, k, v, _MIX)
    yield race("3 window + 13 linear heads", _MIX, mixed, [Contender("full SDPA", causal, full)])

    last = q[:, :, -1:]
    error = partial(relative_error, expected=attend_reference(last.cpu(), k.cpu(), v.cpu(), Full()))
    yield Race(
        f"one query, {tokens} keys",
        Contender("twinyoke", partial(attend, last, k, v, Full()), error),
        [Contender("SDPA", partial(F.scaled_dot_product_attention, last, k, v), error)],
        setting.tolerance,
    )


def _error(q: Tensor, k: Tensor, v: Tensor, heads: Head | Sequence[Head]) -> _Error:
    """Of a few rows in two places, as the whole reference would take longer than the race."""
    spans = [slice(stop - _CHECKED_ROWS, stop) for stop in (q.shape[2] // 4, q.shape[2])]
    q, k, v = q.cpu(), k.cpu(), v.cpu()
    rows = [attend_reference(q[:, :, own], k[:, :, : own.stop], v[:, :, : own.stop], heads) for own in spans]
    return lambda out: relative_error(torch.cat([out[:, :, own] for own in spans], 2), torch.cat(rows, 2))


def _in_window(i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) & (i - j < _WINDOW)


def _sdpa_in_blocks(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    """Each block of queries gets only the keys near it, which is far faster than one large mask."""
    positions, blocks = torch.arange(q.shape[2], device=q.device), []
    for start in range(0, q.shape[2], _WINDOW):
        rows, keys = slice(start, start + _WINDOW), slice(max(0, start - _WINDOW), start + _WINDOW)
        mask = _in_window(positions[rows, None], positions[keys])
        blocks.append((q[:, :, rows], k[:, :, keys], v[:, :, keys], mask))
    return lambda: torch.cat([F.scaled_dot_product_attention(*block) for block in blocks], 2)


def _flex(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], object]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    tokens = q.shape[2]
    mask = create_block_mask(lambda batch, head, i, j: _in_window(i, j), None, None, tokens, tokens, q.device)
    return partial(torch.compile(flex_attention, dynamic=False), q, k, v, block_mask=mask)
